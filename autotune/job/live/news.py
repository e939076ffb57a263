"""What is said of one loader while the job runs."""

from autotune.job.watching import say
from autotune.tuning.savings import Savings
from autotune.tuning.settings import Settings
from autotune.units import format_duration

# A shorter job hears of its gain in the closing report.
_SECONDS_BEFORE_A_CLAIM = 30


class News:
    """Each line is said once."""

    def __init__(self, name: str, own: Settings) -> None:
        self._name, self._own = name, own
        self._has_claimed = False

    def of_change(self, settings: Settings) -> None:
        """A short trial is enough to choose by, but not to claim a gain."""
        if settings == self._own:
            say(f"{self._name} goes back to your settings, which are no slower")
        else:
            say(f"{self._name} now uses {settings.describe()}")

    def of_gain(self, savings: Savings) -> None:
        took = savings.tuned.wait + savings.tuned.step
        if savings.is_borne_out and took > _SECONDS_BEFORE_A_CLAIM and not self._has_claimed:
            self._has_claimed = True
            say(f"tuning {self._name} has saved about {format_duration(savings.seconds)} so far")

    def of_seeding(self) -> None:
        say(
            f"{self._name} draws random numbers, so each batch gets a seed of its own: a seeded run repeats whatever "
            "is tuned, but differs from the plain run (--exact keeps those draws)"
        )

    def of_rounding(self) -> None:
        say(f"{self._name} gives other last bits with native threads capped (--exact keeps the plain run's)")
