import pytest
from torch.utils.data import DataLoader

from autotune.loading.recipe import Recipe
from autotune.search.checks.checker import Checker
from autotune.search.trial.pristine import Pristine
from autotune.tuning.settings import Settings


@pytest.fixture
def check():
    """The veto, if any, on `settings` for a dataset whose user loads with `own`."""

    def run(dataset, settings, own=None, start_method=None, **loader_options):
        recipe = Recipe.of_loader(DataLoader(dataset, **{"batch_size": 4, **loader_options}))
        checker = Checker(recipe, start_method, Pristine(recipe.fetching).restored, lambda: None)
        return checker.check(settings, own or Settings()).veto

    return run
