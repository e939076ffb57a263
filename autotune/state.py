"""Where autotune keeps what outlives a run."""

import os
from pathlib import Path


def state_folder() -> Path:
    """Return the folder, which may not exist yet."""
    if chosen := os.environ.get("XDG_STATE_HOME"):  # platformdirs ignores it on Windows
        return Path(chosen).absolute() / "autotune"
    import platformdirs  # a machine that cannot install it can still set the variable

    return platformdirs.user_state_path("autotune", appauthor=False)
