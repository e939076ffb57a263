"""What the training step does that a GPU could do faster. Nothing is changed, and nothing of torch is replaced."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from autotune.findings.finding import Finding
from autotune.loading import pinning
from autotune.profiler.blame import where
from autotune.units import MB

# A copy that does not block can be over before we ask, but hardly so often in a row, or if it is this large.
_LEAST_COPIES, _LEAST_COPIED_BYTES = 3, 1 * MB
# Calls and returns cost a few microseconds each.
_MOST_STEPS, _MOST_EVENTS = 6, 150_000
_FIRST_WITH_FLOAT16, _FIRST_WITH_TF32 = 7, 8  # compute capabilities
# Activations are only a part of the peak, so with this much free the batch could double.
_ROOMY_VRAM_SHARE = 0.5
_PRODUCTS = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward")
_CONVOLUTION = "ConvolutionBackward"


class StepWatch:
    """In the thread that trains, call `begin` when a batch is handed over and `end` when the next is asked for.

    Until `is_done`, a few steps later, Python reports each call up to the backward pass to us.
    """

    def __init__(self) -> None:
        self.is_done = self._saw_backward = False
        self._steps_left, self._events_left = _MOST_STEPS, _MOST_EVENTS
        self._device: int | None = None
        self._hook: Any = None
        self._allocated: int | None = None  # while a pinned tensor's `to` runs
        self._copies: dict[str, list[bool]] = {}  # by place: whether each was over on return
        self._precision: Finding | None = None

    def begin(self) -> None:
        if self.is_done:
            return
        self._device = pinning.training_cuda_device()
        is_in_doubt = any(all(overs) and len(overs) < _LEAST_COPIES for overs in self._copies.values())
        has_more_to_see = (is_in_doubt or not self._saw_backward) and min(self._steps_left, self._events_left) > 0
        # A profiler of the user's keeps its place.
        self.is_done = not has_more_to_see or self._device is None or sys.getprofile() not in (None, self._hook)
        if not self.is_done:
            self._steps_left -= 1
            # Inside a compiled step, the hook would itself be compiled.
            dynamo = sys.modules.get("torch._dynamo")
            self._hook = self._hook or (dynamo.disable(self._notice) if dynamo else self._notice)
            sys.setprofile(self._hook)

    def end(self) -> None:
        if self._hook is not None and sys.getprofile() is self._hook:
            sys.setprofile(None)

    def findings(self) -> list[Finding]:
        """None of them was measured. Without CUDA there are none."""
        found = [self._precision] if self._precision else []
        places = [place for place, overs in self._copies.items() if all(overs) and len(overs) >= _LEAST_COPIES]
        found += [Finding("copy_blocks", place=place) for place in places[:1]]
        with contextlib.suppress(RuntimeError):  # the job may have ended in a CUDA error
            if (free := pinning.free_vram_share()) is not None and free >= _ROOMY_VRAM_SHARE:
                found.append(Finding("vram_has_room", share=1 - free))
        return found

    def _notice(self, frame: FrameType, event: str, called: Any) -> None:
        try:
            self._events_left -= 1
            if event in ("c_call", "c_return") and getattr(called, "__name__", "") in ("to", "cuda"):
                self._notice_copy(frame, called.__self__, is_over=event == "c_return")
            elif event == "call" and frame.f_code.co_name == "backward" and frame.f_globals is vars(torch.autograd):
                self.end()
                self._saw_backward = True
                self._precision = self._precision or self._look_at_graph(frame.f_locals["tensors"])
        except Exception:  # it would surface in the step
            self._events_left = 0
        if self._events_left <= 0:
            self.end()

    def _notice_copy(self, frame: FrameType, source: Any, *, is_over: bool) -> None:
        """A blocking copy returns with the stream idle, however its arguments were passed."""
        if not is_over:
            is_large = type(source) is torch.Tensor and source.is_cpu and source.nbytes >= _LEAST_COPIED_BYTES
            is_watched = is_large and source.is_pinned() and not torch.cuda.is_current_stream_capturing()
            if is_watched:
                self._allocated = torch.cuda.memory_allocated(self._device)
            else:
                self._allocated = None
        elif self._allocated is not None:
            is_idle = torch.cuda.current_stream(self._device).query()
            if torch.cuda.memory_allocated(self._device) > self._allocated:
                self._copies.setdefault(where(frame, frame.f_lineno), []).append(is_idle)

    def _look_at_graph(self, losses: Any) -> Finding | None:
        """By the products that really ran, so any way of mixing precision counts. A compiled part hides its own."""
        kinds = set()
        for node in _nodes([losses] if isinstance(losses, torch.Tensor) else losses):
            is_product = (name := node.name()).startswith((*_PRODUCTS, _CONVOLUTION))
            if "Compiled" in name or any(_is_reduced(one.dtype) for one in node._input_metadata):
                return None
            if is_product and node._input_metadata[0].dtype is torch.float32:
                kinds.add("conv" if name.startswith(_CONVOLUTION) else "matmul")
        capability = torch.cuda.get_device_capability(self._device)[0]
        if not kinds or capability < _FIRST_WITH_FLOAT16 or torch.version.hip:
            return None
        if capability >= _FIRST_WITH_TF32 and not any(map(_uses_tf32, kinds)):
            return Finding("float32_without_tf32")
        return Finding("float32_without_autocast")


def _is_reduced(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def _nodes(losses: Any) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn for loss in losses], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def _uses_tf32(kind: str) -> bool:
    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):  # since torch 2.9, which refuses the older question once this was set
        return bool((backends.cudnn.conv if kind == "conv" else backends.cuda.matmul).fp32_precision == "tf32")
    return bool((backends.cudnn if kind == "conv" else backends.cuda.matmul).allow_tf32)
