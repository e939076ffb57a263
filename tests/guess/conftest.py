from tests.live.fixtures import clock, new_job  # noqa: F401
