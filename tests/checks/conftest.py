import pytest
from torch.utils.data import DataLoader

from autotune.loading.recipe import Recipe
from autotune.search.checks.checker import Checker
from autotune.search.trial.pristine import Pristine
from autotune.tuning.settings import Settings


@pytest.fixture
def checker():
    """Return a function that gives the `check(settings, own)` of a dataset."""

    def make(dataset, start_method=None, **loader_options):
        recipe = Recipe.of_loader(DataLoader(dataset, **{"batch_size": 4, **loader_options}))
        return Checker(recipe, start_method, Pristine(recipe.fetching).restored, lambda: None).check

    return make


@pytest.fixture
def check(checker):
    """Return a function that gives the veto, if any, on `settings` for a dataset whose user loads with `own`."""
    return lambda dataset, settings, own=None, **options: checker(dataset, **options)(settings, own or Settings()).veto
