"""Noticing a loop that edits its batches in place, which rules out pinning that the user did not ask for.

A `non_blocking` copy has read pageable memory by the time it returns. It reads pinned memory later, edits and all.
"""

from collections import deque
from typing import Any

import torch

from autotune.dataset.raw import extent, is_dense
from autotune.guess.state.memory import Copy
from autotune.handover.batches import tensors_in

# Only their bytes show an edit through NumPy or `.data`. That costs a copy, so later batches go by torch's own count.
_COMPARED_BATCHES = 2
# A prefetcher of the user's hands a batch on this much later at most.
_COUNTED_BATCHES = 4


class _Version:
    """Torch's count of one tensor's edits. It does not keep the tensor's memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():  # a plain twin, so that none of a subclass's code runs
            self._twin = torch.Tensor.detach(tensor)
        self._twin.data = self._twin.new_empty(0)
        self._count = self._twin._version

    def has_changed(self) -> bool:
        return self._twin._version != self._count


class BatchEdits:
    """Call `note` with a batch that is delivered, and `look` when the loop comes for the next."""

    def __init__(self) -> None:
        self.were_seen = False
        self._noted = self._looked_at = 0
        self._copies: list[tuple[torch.Tensor, Copy]] = []
        self._versions: deque[list[_Version]] = deque(maxlen=_COUNTED_BATCHES)

    @property
    def allow_pinning(self) -> bool:
        return self._looked_at > 0 and not self.were_seen

    def note(self, batch: Any) -> None:
        tensors = [one for one in tensors_in(batch) if is_dense(one) and one.numel() and not one.is_quantized]
        self._noted += 1
        if self._noted <= _COMPARED_BATCHES:
            self._copies = [(one, Copy(extent(one))) for one in tensors]
        self._versions.append([_Version(one) for one in tensors if not one.is_inference()])

    def look(self) -> None:
        copies, self._copies = self._copies, []
        self._looked_at = self._noted
        self.were_seen |= any(one.has_changed() for versions in self._versions for one in versions)
        self.were_seen |= any(extent(tensor) != copy.span or copy.has_changed() for tensor, copy in copies)
