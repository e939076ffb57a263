from autotune.loading.feed import Feed
from autotune.loading.plan import Plan
from autotune.loading.recipe import Recipe
from autotune.model.settings import Settings


def epoch(loader, settings=None, state=None, schedule=()):
    """`schedule` has the settings to change to, by batch."""
    own, number = Settings.of_loader(loader), 0
    feed = Feed(Recipe.of_loader(loader), Plan(settings or own, own, "batch"), state)
    feed.start_epoch()
    try:
        while True:
            if number in schedule:
                feed.retune(schedule[number])
            yield feed.take()
            number += 1
    except StopIteration:
        return
