"""What a pandas table holds, apart from the caches that it fills as it is read."""

import sys
from collections.abc import Sequence
from typing import Any

from autotune.dataset.raw import bytes_at, is_array

# A longer Arrow column is compared by its buffers, which is quick, but a copy's may be laid out otherwise.
_MOST_ROWS_AS_OBJECTS = 4096


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(type(value), pandas.DataFrame | pandas.Series)


def referents(table: Any) -> list[Any]:
    """Return the objects of which an edit changes or replaces one."""
    columns = [block.values for block in table._mgr.blocks]
    beneath = [one._ndarray for one in columns if hasattr(one, "_ndarray")]
    return [*table._mgr.axes, *_notes(table), *beneath, *columns]


def _notes(table: Any) -> list[Any]:
    """Return its `attrs`, its name and the attributes that the script gave it."""
    own = [one for name, one in vars(table).items() if name in ("_attrs", "_name") or not name.startswith("_")]
    return [one for one in own if not type(one).__module__.startswith("pandas")]


def by_row(referent: Any) -> Any:
    """A block has a row for each column, and a sample's index must lead to its objects."""
    if is_array(referent) and referent.dtype == object:
        return referent.T
    return referent


def keys_of(value: Any, count: int) -> Sequence[int | str]:
    """Return a key for each of its referents. A table's blocks go by their first columns, if that tells them apart."""
    if not (is_table(value) and value.ndim == 2):
        return range(count)
    columns, names = value._mgr.axes[0], []
    for block in value._mgr.blocks:
        places = block.mgr_locs.as_array
        names.append(", ".join(str(columns[at]) for at in places[:3]) + ", ..." * (len(places) > 3))
    if len(set(names)) < len(names):
        return range(count)
    return [*range(count - len(names)), *names]


def content(table: Any) -> list[Any]:
    """Return its labels and values, as scalars and NumPy arrays."""
    held = _notes(table)
    for axis in table._mgr.axes:
        if isinstance(axis, sys.modules["pandas"].RangeIndex):
            held += [axis.start, axis.stop, axis.step]
        else:
            held += _arrays(axis._values)
    for block in table._mgr.blocks:
        held += _arrays(block.values)
    return held


def _arrays(values: Any) -> list[Any]:
    numpy = sys.modules["numpy"]
    if is_array(values):
        return [values]
    if hasattr(values, "codes"):  # categorical
        return [values.codes, *_arrays(values.categories._values)]
    if hasattr(values, "_ndarray"):  # times, and strings that are Python's
        return [values._ndarray]
    if hasattr(values, "_mask"):  # nullable numbers
        return [values._data, values._mask]
    if hasattr(values, "_pa_array") and len(values) > _MOST_ROWS_AS_OBJECTS:
        buffers = [one for chunk in values._pa_array.chunks for one in chunk.buffers() if one]
        return [numpy.frombuffer(bytes_at(one.address, one.size, one), numpy.uint8) for one in buffers]
    return [numpy.asarray(values)]
