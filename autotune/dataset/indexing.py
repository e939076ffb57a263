"""Reading off a `__getitem__` that does nothing but index what the dataset holds."""

import dis
import functools
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

# Code made of these has no call, branch, global or assignment to anything but its locals, so stand-ins see all it does.
_HARMLESS = {
    *("RESUME", "NOP", "EXTENDED_ARG", "RETURN_VALUE", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_ATTR"),
    *("BINARY_SUBSCR", "BINARY_OP", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"),
    *("ROT_TWO", "ROT_THREE", "SWAP"),
}
_ON_LOCALS = ("LOAD_FAST", "STORE_FAST")


class Step(NamedTuple):
    """From a holder to one of its attributes, or to its entry under a constant key."""

    key: str | int
    is_attribute: bool


Path = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Row:
    """What `path` leads to from the dataset, at the sample's index."""

    path: Path


class Index:
    """The sample's index. The class stands for it."""


@functools.lru_cache(maxsize=64)
def sample_of(code: types.CodeType) -> Any:
    """Return the sample that this `__getitem__` builds of `Row`s and `Index`, or None if it does anything else."""
    if not all(one.opname in _HARMLESS or one.opname.startswith(_ON_LOCALS) for one in dis.get_instructions(code)):
        return None
    reached: list[Path] = []
    rows: list[Row] = []

    def stand_in(path: Path) -> Any:
        class Holder:
            """Stands in for the dataset, and notes the way to each array."""

            def __getattribute__(self, name: str) -> Any:
                return stand_in((*path, Step(name, is_attribute=True)))

            def __getitem__(self, key: Any) -> Any:
                if key is index:
                    rows.append(Row(path))
                    return _Leaf(rows[-1])
                if type(key) not in (str, int):
                    raise TypeError(key)
                return stand_in((*path, Step(key, is_attribute=False)))

        reached.append(path)
        return Holder()

    index = _Leaf(Index)
    try:
        used: list[Any] = []
        sample = _unwrapped(types.FunctionType(code, {})(stand_in(()), index), used)
    except (TypeError, AttributeError, LookupError, ValueError, NameError, ArithmeticError):
        return None
    # What it reads and then drops might raise, or be a property with an effect.
    leads_to_a_row = {row.path[:length] for row in rows for length in range(len(row.path) + 1)}
    if not (rows and set(rows) <= set(used) and set(reached) <= leads_to_a_row):
        return None
    return sample


class _Leaf:
    """Stands in for a row or the index, and allows nothing to be done with it."""

    def __init__(self, meaning: Any) -> None:
        self.meaning = meaning

    def __getattribute__(self, name: str) -> Any:
        raise AttributeError(name)


def _unwrapped(value: Any, used: list[Any]) -> Any:
    if type(value) is _Leaf:
        used.append(object.__getattribute__(value, "meaning"))
        return used[-1]
    if type(value) in (tuple, list) and value:
        return [_unwrapped(item, used) for item in value]
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {key: _unwrapped(item, used) for key, item in value.items()}
    raise TypeError("no row")
