"""What can be seen of a package's native object, such as a tokenizer, which the loop may set up anew."""

import contextlib
import ctypes
import pickle
import time
import types
import zlib
from typing import Any

from autotune.dataset.contents import SCALARS
from autotune.guess.state.parts import Change, Part
from autotune.probe.turns import next_turn

# A pickle that takes longer than this is made again only as often as this share of the time allows.
_CHEAP_SECONDS, _SHARE_OF_TIME = 0.001, 0.01
# These show at once that it has grown, as a tokenizer does with new tokens.
_SIZES = ("__len__", "get_vocab_size")


class Native(Part):
    """Its own bytes and its plain properties are compared on each look, and its pickle as often as that is cheap."""

    goes_by_its_pickle = True  # or, for now, by the rest alone
    _goes_by_properties_alone = False

    @property
    def is_a_value(self) -> bool:
        """Whether it can be pickled, unlike a handle, whose properties move as it is read."""
        return "__getstate__" in vars(type(self.holder)) or "__reduce__" in vars(type(self.holder))

    @property
    def has_parameters(self) -> bool:
        return bool(_getters(type(self.holder)))

    def watch_properties_alone(self) -> None:
        """In a worker, where use may change its bytes, and a pickle after each batch would take too long."""
        self._goes_by_properties_alone = True
        self.mark()

    def mark(self) -> None:
        self._names = [name for name in _properties(type(self.holder)) if self._is_plain_and_steady(name)]
        self._due = 0.0
        self._pickled = self._pickle()
        self._surface = self._read_surface()

    def changes(self) -> list[Change]:
        if self._read_surface() != self._surface:
            return [Change(self)]
        is_due = self.goes_by_its_pickle and self._pickled is not None and time.perf_counter() >= self._due
        if is_due and self._pickle() != self._pickled:
            return [Change(self)]
        return []

    def _is_plain_and_steady(self, name: str) -> bool:
        began, value = time.thread_time(), _get(self.holder, name)
        held = [value]
        if type(value) is dict:
            held = list(value.values())
        elif type(value) is tuple:
            held = list(value)
        is_plain = all(type(one) in SCALARS for one in held)
        return is_plain and time.thread_time() - began < _CHEAP_SECONDS and value == _get(self.holder, name)

    def _read_surface(self) -> tuple[bytes, list[Any]]:
        properties = [_get(self.holder, one) for one in self._names]
        if self._goes_by_properties_alone:
            return b"", properties
        size = type(self.holder).__basicsize__ - object.__basicsize__
        return ctypes.string_at(id(self.holder) + object.__basicsize__, size), properties

    def _pickle(self) -> int | None:
        """Only by its own methods for that. Pickle's older ways can crash on a native type."""
        began, checksum = time.thread_time(), None
        if self.is_a_value and not self._goes_by_properties_alone:
            with contextlib.suppress(Exception):  # whatever its own pickling raises
                checksum = zlib.crc32(pickle.dumps(self.holder, protocol=5))
        if (seconds := time.thread_time() - began) > _CHEAP_SECONDS:
            self._due = next_turn(seconds / _SHARE_OF_TIME)
        return checksum


def _properties(kind: type) -> list[str]:
    descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
    names = [name for name, one in vars(kind).items() if isinstance(one, descriptors) and not name.startswith("_")]
    return names + [name for name in _SIZES if hasattr(kind, name)] + _getters(kind)


def _getters(kind: type) -> list[str]:
    """OpenCV gives each of an algorithm's parameters a pair of methods. Other libraries' may do more than read."""
    if kind.__module__.partition(".")[0] != "cv2":
        return []
    return [name for name in dir(kind) if name.startswith("get") and name[3:] and hasattr(kind, f"set{name[3:]}")]


def _get(holder: Any, name: str) -> Any:
    try:
        if name in _SIZES or isinstance(getattr(type(holder), name), types.MethodDescriptorType):
            return getattr(holder, name)()
        return getattr(holder, name)
    except Exception as error:  # each library has its own error for a closed handle
        return type(error)
