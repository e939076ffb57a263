"""Keeping what Pillow decodes.

An image that has been decoded, or converted after that, is sealed: it lacks only the attribute that holds its pixels,
and gets that when anything first asks for it. Until then nothing can have edited it, so it is known by its file. A
`Compose` whose first steps are cached never asks, and the large picture is then neither decoded nor stored.
"""

import copy
import io
import sys
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.cache.files import identity
from autotune.cache.parts import Parts, current, serving
from autotune.cache.values import key_of
from autotune.dataset.contents import MISSING, Opaque
from autotune.imports import when_imported
from autotune.patches import surround

_SEAL = "_autotune_seal"
# The formats whose loading is known to change nothing but the image's own attributes. Raw ones cost little anyway.
_PLUGINS = {
    "JpegImagePlugin": "JpegImageFile",
    "MpoImagePlugin": "MpoImageFile",
    "PngImagePlugin": "PngImageFile",
    "TiffImagePlugin": "TiffImageFile",
    "WebPImagePlugin": "WebPImageFile",
}
# What `draft` changes between opening and loading.
_DRAFTED = ("tile", "decoderconfig", "_size", "_mode", "mode")
# Loading a TIFF with these turns it, or reads more of its tags: the orientation, Exif, GPS and interoperability.
_TIFF_TAGS_THAT_LOADING_USES = {274, 34665, 34853, 40965}
# Pillow changes these in place.
_EDITED_IN_PLACE = ("palette", "private_chunks")

_loaders: dict[type, Any] = {}


def install() -> None:
    when_imported("PIL.Image", _patch_images)
    for module, name in _PLUGINS.items():
        when_imported(f"PIL.{module}", partial(_patch_format, name))


def key_of_sealed(image: Any) -> bytes | None:
    """Return the key of all that it holds, or None for anything but a sealed image."""
    seal = getattr(image, "__dict__", {}).get(_SEAL)
    if seal is None or _pixels_name() in vars(image):
        return None
    return key_of(seal.key, image.mode, image.size, image.info, image.palette)


def unsealed_twin(image: Any) -> Any:
    """Return the same image, for code that only reads it. `image` stays sealed."""
    twin = _shell_of(image)
    vars(twin)[_pixels_name()] = vars(twin).pop(_SEAL).peek().im
    return twin


class _Seal(Opaque):
    """What a sealed image has in place of its pixels: their key, and the way to make them."""

    def __init__(self, parts: Parts, key: bytes, make: Callable[[], Any], made: Any = None) -> None:
        self.key = key
        self._parts, self._make, self._picture = parts, make, made
        self._pixels_key = key[::-1]
        self._is_stored = False
        self.readers: weakref.WeakSet[_Seal] = weakref.WeakSet()  # conversions that are still to be made from it

    def peek(self) -> Any:
        """Return an image with the pixels, to be read only."""
        if self._picture is None:
            kept = self._parts.get(self._pixels_key)
            self._is_stored = kept is not MISSING
            with serving(None):
                if self._is_stored:
                    self._picture = self._parts.checked(kept, self._make)
                else:
                    self._picture = self._make()
        return self._picture

    def open(self) -> Any:
        """Return the pixels, which the caller may edit."""
        for reader in list(self.readers):
            reader.peek()
        picture = self.peek()
        if not self._is_stored:
            self._parts.keep(self._pixels_key, picture)
        return picture.im


def _patch_images(pillow: Any) -> None:
    pillow.Image.__getattr__ = _missing_attribute
    surround(pillow.Image, "convert", _convert)


def _patch_format(name: str, plugin: Any) -> None:
    kind = getattr(plugin, name)
    _loaders[kind] = kind.load
    surround(kind, "load", _load)


def _pixels_name() -> str:
    return "_im" if hasattr(sys.modules["PIL.Image"].Image, "im") else "im"  # a property since Pillow 11


def _missing_attribute(image: Any, name: str) -> Any:
    held = vars(image)
    if name == _pixels_name() and (seal := held.get(_SEAL)):
        held.setdefault(name, seal.open())
        held.pop(_SEAL, None)
    return object.__getattribute__(image, name)


def _load(original: Any, image: Any, /, *arguments: Any, **options: Any) -> Any:
    seal_if_unread(image)
    return original(image, *arguments, **options)


def seal_if_unread(image: Any) -> None:
    """Leave a file's image as loading it would, errors included, except that it is sealed."""
    parts = current()
    if parts is None or type(image) not in _loaders or vars(image).get(_pixels_name(), MISSING) is not None:
        return
    if not (key := _key_of_unread(image)):
        return
    file, held = image.fp, vars(image)
    if (record := parts.get(key)) is not MISSING:
        file.seek(0)
        # The file is about to be closed, and may then change.
        decode = partial(_decode, type(image), file.read(), {name: held[name] for name in _DRAFTED if name in held})
        changes, info, closes = record
        held.update(changes)
        image.info.update(info)
        if closes:
            file.close()
        _seal(image, _Seal(parts, key, decode))
        return
    before, info, began = dict(held), dict(image.info), time.perf_counter()
    with serving(None):
        _loaders[type(image)](image)
    changes = {
        name: value
        for name, value in held.items()
        if name != _pixels_name() and (before.get(name, MISSING) is not value or name in _EDITED_IN_PLACE)
    }
    parts.keep(key, (changes, _news(info, image.info), file.closed), seconds=time.perf_counter() - began)
    _seal_made(image, parts, key)


def _key_of_unread(image: Any) -> bytes | None:
    file = image.fp
    try:
        source = file.getvalue() if type(file) is io.BytesIO else identity(file)
        if source is None or (getattr(image, "is_animated", False) and image.format != "MPO"):
            return None
        if image.format == "TIFF" and (
            image.tile[0][0] == "raw" or _TIFF_TAGS_THAT_LOADING_USES & set(image.getexif())
        ):
            return None
    except Exception:  # loading it will raise what it should
        return None
    drafted = [vars(image).get(name) for name in _DRAFTED]
    tolerates_truncation = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    return key_of(source, image.tell(), drafted, image.palette, image._exclusive_fp, tolerates_truncation)


def _decode(kind: Any, data: bytes, drafted: dict[str, Any]) -> Any:
    image = kind(io.BytesIO(data))
    vars(image).update(drafted)
    image.load()
    return _bare(image)


def _convert(original: Any, image: Any, /, *arguments: Any, **options: Any) -> Any:
    seal_if_unread(image)
    parts = current()
    if parts is None or (image.mode in ("P", "PA") and "transparency" in image.info):  # it would change that palette
        return original(image, *arguments, **options)
    source_key = key_of_sealed(image)
    if not (key := source_key and key_of(source_key, arguments, options)):
        return original(image, *arguments, **options)
    source, pillow = _shell_of(image), sys.modules["PIL.Image"]

    def convert() -> Any:
        with serving(None):
            return original(unsealed_twin(source), *arguments, **options)

    if arguments == (image.mode,) and not (options or image.palette):  # only a copy, which cannot fail
        converted = pillow.new(image.mode, (0, 0))
        vars(converted).update(_size=image.size, info=_shell_of(image).info)
    elif (record := parts.get(key)) is not MISSING:
        attributes, names, news = record
        converted, info = object.__new__(pillow.Image), {**_shell_of(image).info, **news}
        vars(converted).update(attributes, info={name: info[name] for name in names})
    else:
        began, converted = time.perf_counter(), convert()
        attributes = {name: value for name, value in vars(converted).items() if name not in ("info", _pixels_name())}
        record = attributes, list(converted.info), _news(image.info, converted.info)
        parts.keep(key, record, seconds=time.perf_counter() - began)
        _seal_made(converted, parts, key)
        return converted
    _seal(converted, seal := _Seal(parts, key, lambda: _bare(convert())))
    vars(image)[_SEAL].readers.add(seal)
    return converted


def _shell_of(image: Any) -> Any:
    shell = object.__new__(type(image))
    info = image.info | {name: list(value) for name, value in image.info.items() if type(value) is list}
    vars(shell).update(vars(image), info=info, palette=copy.copy(image.palette))
    return shell


def _news(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """Return only what changed. A photo's Exif block and colour profile can be larger than its kept pixels."""
    return {name: value for name, value in new.items() if old.get(name, MISSING) is not value}


def _bare(image: Any) -> Any:
    """Return an image with its very pixels, and nothing else of it."""
    return sys.modules["PIL.Image"].Image()._new(image.im)


def _seal_made(image: Any, parts: Parts, key: bytes) -> None:
    picture = _bare(image)
    _seal(image, _Seal(parts, key, lambda: picture, picture))


def _seal(image: Any, seal: _Seal) -> None:
    vars(image)[_SEAL] = seal
    vars(image).pop(_pixels_name(), None)
