from tests.cache.fixtures import no_checks_and_no_clock, own_place  # noqa: F401
