"""The modes of torch, NumPy and `decimal`, which belong to a thread, and which a stream may set around its stage."""

import contextlib
import decimal
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    """Those that a call is made under."""

    has_grad: bool
    is_inference: bool
    has_autocast: bool
    autocast_type: torch.dtype
    numpy_errors: dict[str, str] | None
    decimal_precision: tuple[int, str]  # with the way of rounding

    @classmethod
    def present(cls) -> "Modes":
        numpy = sys.modules.get("numpy")
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        context = decimal.getcontext()
        return cls(*grad, *autocast, numpy.geterr() if numpy else None, (context.prec, context.rounding))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if self != Modes.present():
                modes.enter_context(torch.inference_mode(self.is_inference))
                modes.enter_context(torch.set_grad_enabled(self.has_grad))
                modes.enter_context(torch.autocast("cpu", self.autocast_type, enabled=self.has_autocast))
                context = modes.enter_context(decimal.localcontext())
                context.prec, context.rounding = self.decimal_precision
                if self.numpy_errors:
                    modes.enter_context(sys.modules["numpy"].errstate(**self.numpy_errors))
            yield
