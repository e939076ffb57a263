from autotune.guess.evidence import Evidence
from autotune.guess.feed import CheckedFeed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.loading.state import LoaderState
from autotune.tuning.settings import Settings


class Everywhere(set):
    def __contains__(self, _place):
        return True


def trusted():
    """For a test of something else than the checks: the first batch may already come from a worker."""
    return Evidence(batches=2, rehearsed={False, True}, rehearsed_places=Everywhere())


def epoch(loader, settings=None, state=None, schedule=(), evidence=None):
    """`schedule` has the settings to change to, by batch."""
    own, number = Settings.of_loader(loader), 0
    plan, state = Plan(settings or own, own), state or LoaderState()
    feed = CheckedFeed(Recipe.of_loader(loader), plan, state, evidence or trusted(), lambda call, *given: call(*given))
    feed.start_epoch()
    try:
        while True:
            if number in schedule:
                feed.retune(schedule[number])
            yield feed.take()
            number += 1
    except StopIteration:
        return
    finally:
        feed.close()
