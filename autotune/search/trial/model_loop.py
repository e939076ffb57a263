"""The training loop for `--model` and `tune`."""

import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from autotune import patches
from autotune.errors import AutotuneError
from autotune.job import stateful
from autotune.job.support import base_loader, why_unchangeable
from autotune.search.mailbox import Briefing, Ending
from autotune.search.trial import watchdog
from autotune.search.trial.link import end_launch
from autotune.search.trial.meter import Meter, MeteredIterator
from autotune.search.workloads.build import build_workload, checked_pair


def main() -> None:
    watchdog.ensure_running()
    warnings.filterwarnings("ignore", message="This DataLoader will create")
    briefing = watchdog.launch_mailbox().get("briefing")
    try:
        _train(*_build(briefing), briefing)
    except AutotuneError as error:
        end_launch(Ending("refused", str(error)))
    except Exception:
        traceback.print_exc()
        end_launch(Ending("failed", traceback.format_exc()))


def _build(briefing: Briefing) -> tuple[DataLoader[Any], Callable[[Any], Any]]:
    if briefing.pickled_build is None:
        assert briefing.model is not None
        return build_workload(briefing.model, briefing.data)
    sys.path[:] = [*briefing.import_path, *sys.path]
    return checked_pair(pickle.loads(briefing.pickled_build)())


def _train(loader: DataLoader[Any], step: Callable[[Any], Any], briefing: Briefing) -> None:
    base = base_loader(loader)
    if not stateful.is_torchdatas(base) and (reason := why_unchangeable(base)):
        raise AutotuneError(f"This loader cannot be tuned: {reason}")
    meter = Meter(base, briefing, is_training=lambda: True)

    def metered(go_on: Any, asking: DataLoader[Any]) -> Any:
        if asking is base and not meter.supply.pulse.is_loading:
            return MeteredIterator(base, meter)
        return go_on(asking)

    # Beneath a subclass's own methods, so that those still run.
    patches.around_new_iterator(metered)
    stateful.around_new_iterator(metered)
    vars(base)["_iterator"] = None
    while True:
        delivered = meter.supply.epochs.delivered
        for batch in loader:
            step(batch)
        if meter.supply.epochs.delivered == 0:
            raise AutotuneError("The loader is empty. Check the dataset, and that drop_last leaves a whole batch.")
        if meter.supply.epochs.delivered == delivered and meter.supply.epochs.batches is None:
            raise AutotuneError("The loader gave nothing in its second epoch. Make its __iter__ start afresh.")
