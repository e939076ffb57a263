"""Putting together the stages that a plan asks for."""

from torch.utils.data._utils.pin_memory import pin_memory as pin_as_torch_does

from autotune.loading.cache import through_cache
from autotune.loading.device import OnDevice
from autotune.loading.pinning import HeadroomGate, can_pin, pin
from autotune.loading.plan import Plan
from autotune.loading.prefetcher import Ahead
from autotune.loading.processes import ProcessSource
from autotune.loading.recipe import Fetch, Recipe
from autotune.loading.source import InlineSource, Source
from autotune.loading.thread_pool import SpareCrew
from autotune.loading.threads import ThreadSource


def build_source(recipe: Recipe, plan: Plan, gate: HeadroomGate | None, spare: SpareCrew) -> Source:
    settings = plan.settings
    pins = settings.pin_memory and can_pin()
    torch_pins = pins and settings.stock and gate is None

    def start_fetching() -> Fetch:
        fetch = plan.instrument(through_cache(recipe.fetching, plan.cache))
        return (lambda ticket: pin_as_torch_does(fetch(ticket))) if torch_pins else fetch

    source: Source
    if settings.processes:
        source = ProcessSource(recipe, plan, torch_pins=torch_pins)
    elif settings.threads:
        source = ThreadSource(start_fetching, settings, recipe.timeout_seconds)
    else:
        source = InlineSource(start_fetching)

    load_in_caller = settings.batches_ahead == 0
    finish = (gate.pin if gate else pin) if pins and not torch_pins else None
    if finish or settings.collation_queue_size:
        size = max(settings.collation_queue_size, 1)
        # Workers must be forked before there is a thread.
        source = Ahead(source, size, finish, load_in_caller=load_in_caller, spare=None if settings.processes else spare)
    if plan.device is not None:
        source = OnDevice(source, plan.device, load_in_caller=load_in_caller)
    return source
