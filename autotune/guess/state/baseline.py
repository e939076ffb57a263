"""What loading can read, as it was at one moment, and what has changed since."""

import decimal
import operator
import os
import sys
import warnings
from collections import OrderedDict
from collections.abc import Collection
from itertools import repeat
from typing import Any

import torch

from autotune.dataset.contents import MISSING
from autotune.guess.state import parts
from autotune.guess.state.memory import Checksum, Copy, InheritedPages, Pages, can_watch_pages, shared_mappings
from autotune.guess.state.parts import Change, Part
from autotune.guess.state.reach import Reach
from autotune.units import MB

# Comparing this much takes about as long as asking the kernel for its pages.
_LEAST_PAGED_BYTES = 2 * MB
# Where there are no pages to go by. Comparing more before each batch would take longer than most steps.
MOST_COPIED_BYTES = 256 * MB


class Baseline:
    """Small dicts, lists and namespaces are compared all at once, at the speed of C. A difference is looked into."""

    def __init__(
        self,
        reach: Reach,
        most_copied_bytes: int,
        *,
        is_for_forks: bool = False,
        is_in_a_worker: bool = False,
        way: type[Copy | Checksum] = Copy,
        ignored: Collection[Part] = (),
    ) -> None:
        """With `is_for_forks`, a forked worker must live from now on. Then, and in one, large arrays need no copy."""
        self._is_for_forks, self._is_in_a_worker = is_for_forks, is_in_a_worker
        self.reach = reach
        self.shared: list[Part] = []  # with other processes
        self.mapped_files: set[str] = set()  # behind those
        self._parts = [part for part in reach.parts.values() if part not in ignored]
        self.unwatched = self._choose_ways(most_copied_bytes, way)  # an array that is too large
        self._alone: list[Part] = []
        self._restless: set[Part] = set()
        for part in self._parts:
            part.mark()
        self._regroup()

    def _choose_ways(self, most_bytes: int, way: type[Copy | Checksum]) -> str | None:
        numbers = [part for part in self._parts if isinstance(part, parts.Numbers)]
        sized = sorted(((part.span, part) for part in numbers), key=lambda one: len(one[0]))
        mappings = shared_mappings() if sized else []
        written = {one.name for one in mappings if one.is_writable}
        unwatched = None
        for span, part in sized:
            shared = next((one for one in mappings if span.start in one.span), None)
            if shared:
                self.shared.append(part)
                self.mapped_files.add(shared.name)
            # A file's stamp shows a change. And a checksum is for what this process alone has.
            if shared and (shared.name not in written or way is Checksum):
                part.way = None
            elif not shared and (pages := self._pages_for(part)):
                part.way = pages
            elif len(span) <= most_bytes:
                part.way, most_bytes = way, most_bytes - len(span)
            else:
                part.way, unwatched = None, part.path
        return unwatched

    def _pages_for(self, part: parts.Numbers) -> type[Pages] | None:
        if len(part.span) < _LEAST_PAGED_BYTES or _is_pinned(part.holder):
            return None
        if self._is_for_forks and can_watch_pages():
            return Pages
        if self._is_in_a_worker and can_watch_pages() and not InheritedPages(part.span).has_changed():
            return InheritedPages
        return None

    def weight_under_autocast(self) -> str | None:
        """Return one of which autocast may hold an older cast. Nothing can read that cache, so no check could."""
        if not (torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()):
            return None
        tensors = (part for part in self._parts if isinstance(part.holder, torch.Tensor))
        return next((part.path for part in tensors if part.holder.requires_grad), None)

    def ignore(self, ignored: Collection[Part]) -> None:
        self._parts = [part for part in self._parts if part not in ignored]
        self._regroup()

    def accept(self, changed: set[Part]) -> None:
        """Take the present state of these for the baseline."""
        for part in changed:
            part.mark()
        if not changed <= self._restless:
            self._restless |= changed
            self._regroup()

    def _regroup(self) -> None:
        self._alone = []
        self._grouped: list[Part] = []
        self._dicts, self._lists, self._sized = _Slots(), _Slots(), _Slots()
        for part in self._parts:
            if part not in self._restless and self._join(part):
                self._grouped.append(part)
            else:
                self._alone.append(part)

    def _join(self, part: Part) -> bool:
        if isinstance(part, parts.Namespace):
            self._dicts.add(part.namespace, part.copy)
            if part.wanted != ():
                self._sized.add(part.namespace, {None: part.size})
            return True
        if type(part.holder) in (OrderedDict, set) and not part.holder:  # each of torch's modules has a dozen
            self._sized.add(part.holder, {None: 0})
            return True
        if not isinstance(part, parts.Entries | parts.Items) or len(part.copy) > parts.LARGE:
            return False
        if type(part.holder) is dict:
            self._dicts.add(part.holder, part.copy)
        elif type(part.holder) is list:
            self._lists.add(part.holder, dict(enumerate(part.copy)))
        else:
            return False
        self._sized.add(part.holder, {None: len(part.copy)})
        return True

    def changes(self) -> list[Change]:
        """Any thread may call this."""
        if self._group_is_same():
            looked_into = self._alone
        else:
            looked_into = self._alone + self._grouped
        return [change for part in looked_into for change in part.changes()]

    def changed_attributes(self) -> list[Change]:
        return [change for part in self._parts if isinstance(part, parts.Namespace) for change in part.changes()]

    def _group_is_same(self) -> bool:
        dicts, lists = self._dicts, self._lists
        return (
            list(map(len, self._sized.holders)) == self._sized.values
            and all(map(operator.is_, map(dict.get, dicts.holders, dicts.keys, repeat(MISSING)), dicts.values))
            and all(map(operator.is_, map(operator.getitem, lists.holders, lists.keys), lists.values))
        )


class _Slots:
    """Many containers' keys and values, side by side."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def add(self, holder: Any, content: dict[Any, Any]) -> None:
        self.holders += [holder] * len(content)
        self.keys += content
        self.values += content.values()


def _is_pinned(numbers: Any) -> bool:
    """A fork does not share such pages."""
    return isinstance(numbers, torch.Tensor) and torch.cuda.is_initialized() and numbers.is_pinned()


def surroundings() -> dict[str, Any]:
    """Return what any code can read without naming it, by what to call it."""
    numpy = sys.modules.get("numpy")
    return {
        **process_surroundings(),
        "NumPy's handling of errors": numpy and numpy.geterr(),
        "decimal's precision": (decimal.getcontext().prec, decimal.getcontext().rounding),
        "torch's grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "torch's autocast": torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    }


def process_surroundings() -> dict[str, Any]:
    """Return the same, without the modes that each call of a stream's stage brings along."""
    return {
        "torch's precision": (torch.backends.mkldnn.enabled, torch.are_deterministic_algorithms_enabled()),
        "the environment": dict(os.environ._data),  # type: ignore[attr-defined]
        "sys.argv": list(sys.argv),
        "the working folder": os.getcwd(),
        "the warning filters": list(warnings.filters),
        "torch's default type": torch.get_default_dtype(),
        "torch's modes": torch._C._len_torch_function_stack(),
    }
