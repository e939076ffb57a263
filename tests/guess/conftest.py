from tests.guess.streams import simulated_clock  # noqa: F401
from tests.live.fixtures import clock, new_job  # noqa: F401
