from tests.live.fixtures import new_job  # noqa: F401
