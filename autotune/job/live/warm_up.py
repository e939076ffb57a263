"""How many batches after a change say more about the change than about the setting."""

from autotune.guess.evidence import Evidence
from autotune.tuning.reading import Reading
from autotune.tuning.settings import Settings
from autotune.units import MB

_LARGE_BATCH_BYTES = 4 * MB
# One to rehearse in, and one that starts them.
EPOCHS_BEFORE_WORKERS_STAY = 2
# Where page faults took this share of loading, a worker that begins to keep its heap needs some batches to fill it.
_MANY_REFAULTS, _BATCHES_TO_FILL_A_HEAP = 0.1, 2


def warm_up_batches(before: Reading, settings: Settings, evidence: Evidence) -> int:
    """Count a rehearsal, and the batches that fill a new worker's heap and buffers."""
    earlier, batches = before.settings, 0
    begins_to_keep_its_heap = earlier.uses_torchs_hand_over and not settings.stock
    if begins_to_keep_its_heap and before.refault_cpu > _MANY_REFAULTS * before.load_cpu:
        batches += _BATCHES_TO_FILL_A_HEAP * settings.processes
    if settings.processes <= earlier.processes:
        return batches
    if not evidence.rehearsed:
        batches += 1
    if evidence.batch_bytes >= _LARGE_BATCH_BYTES:
        batches += settings.batches_ahead
    return batches
