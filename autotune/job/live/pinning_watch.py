"""When a loader may pin: not if the loop edits its batches, nor under the Windows and WSL rule.

There, pinned memory can push a full card's tensors into system RAM, which slows the steps.
"""

import math
from typing import Any

from autotune.findings.finding import Finding
from autotune.guess.batch_edits import BatchEdits
from autotune.guess.evidence import Evidence
from autotune.loading import pinning
from autotune.tuning.reading import Reading
from autotune.tuning.settings import LEAST_FREE_VRAM_SHARE
from autotune.units import MB

_LEAST_PINNED_BYTES = 1 * MB
_SUDDEN_SLOWDOWN = 3
# Pinning is to blame if the steps get this much faster without it.
_RECOVERY = 1.5


class PinningWatch:
    """Says whether one loader may pin. `choice` is the value of `--pin-memory`."""

    def __init__(self, choice: str, *, is_pinned_already: bool) -> None:
        self.may_pin = choice != "never"
        self._is_watching = choice == "auto"
        self._is_pinned_already = is_pinned_already
        self._edits = BatchEdits()
        self._least_step = math.inf
        self._slow_step: float | None = None  # while an unpinned trial runs

    def may_add(self, evidence: Evidence) -> bool:
        return self._is_candidate(evidence) and self._edits.allow_pinning and not self._objection()

    def _is_candidate(self, evidence: Evidence) -> bool:
        is_large = evidence.batch_bytes >= _LEAST_PINNED_BYTES
        return is_large and self.may_pin and pinning.training_cuda_device() is not None

    def note(self, batch: Any, evidence: Evidence) -> None:
        """Keep an eye on a batch that is delivered, if pinning may be added."""
        if not self._is_pinned_already and "pinning" not in evidence.holds and self._is_candidate(evidence):
            self._edits.note(batch)

    def finds_first_edit(self) -> bool:
        """Look at the batches that were noted."""
        if self._edits.were_seen:
            return False
        self._edits.look()
        return self._edits.were_seen

    def _objection(self) -> Finding | None:
        """Return what speaks against pinning now."""
        if not (self._is_watching and pinning.vram_can_spill()):
            return None
        share = pinning.free_vram_share()
        if share is not None and share < LEAST_FREE_VRAM_SHARE:
            return Finding("vram_is_full", share=share)
        return None

    def judge(self, reading: Reading) -> Finding | None:
        """Take in a reading, which may change `may_pin`. Return the cause, if pinning has now ended for good."""
        step = max(reading.step, 1e-3)
        if self._slow_step is not None:
            return self._end_trial(self._slow_step, step)
        self._least_step = min(self._least_step, step)
        is_pinning = self.may_pin and reading.settings.pin_memory and pinning.can_pin()
        if not (is_pinning and self._is_watching and pinning.vram_can_spill()):
            return None
        finding = self._objection()
        if not finding and step > _SUDDEN_SLOWDOWN * self._least_step:
            self._slow_step = step
        self.may_pin = not (finding or self._slow_step)
        return finding

    def _end_trial(self, pinned_step: float, step: float) -> Finding | None:
        self._slow_step = None
        if pinned_step > _RECOVERY * step:
            return Finding("steps_slowed", ratio=pinned_step / step)
        self.may_pin, self._least_step = True, step
        return None
