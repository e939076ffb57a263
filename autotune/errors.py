"""The one error that users are meant to see."""


class AutotuneError(Exception):
    """Something could not be done. The message names the cause and the remedy."""
