"""Keeping what Pillow decodes.

An image that has been decoded, or made from such a one by a pure method, is sealed: it lacks only the attribute that
holds its pixels, and gets that when anything first asks for it. Until then nothing can have edited it, so it is known
by its file and those methods. Only pixels that are asked for are kept: of a chain that ends in a resize, the large
picture is not stored, nor decoded again.
"""

import contextlib
import copy
import dis
import io
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from autotune.cache.files import identity, may_change_unseen
from autotune.cache.guest import falling_back, on_import
from autotune.cache.parts import Parts, current, forget_output, serving
from autotune.cache.values import is_data, key_of, numpy_kinds
from autotune.dataset.contents import MISSING, Opaque
from autotune.patches import surround, surround_in_place

_SEAL, _OPENED, _LATE_INFO = "_autotune_seal", "_autotune_opened", "_autotune_late_info"
_LINKS = ("convert", "copy", "transpose", "resize")
_ROTATIONS = (2, 3, 4)  # of Image.Transpose
_DISCARDS = dis.opmap["POP_TOP"]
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
    on_import("PIL.Image", _patch_images)
    on_import("PIL.ImageFile", lambda module: surround(module.ImageFile, "__init__", _open))
    for module, name in _PLUGINS.items():
        on_import(f"PIL.{module}", partial(_patch_format, name))


def key_of_sealed(image: Any) -> bytes | None:
    """Return the key of all that it holds, or None for anything but a sealed image."""
    if not _is_sealed(image):
        return None
    return key_of(vars(image)[_SEAL].key, image.mode, image.size, image.info, image.palette)


def _is_sealed(image: Any) -> bool:
    held = getattr(image, "__dict__", {})
    is_due_to_load = held.get("tile") or getattr(held.get("palette"), "dirty", False)
    return _SEAL in held and _pixels_name() not in held and not is_due_to_load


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
        self.is_last = False  # what follows a resize is cheap, and often random
        self.readers: weakref.WeakSet[_Seal] = weakref.WeakSet()  # conversions that are still to be made from it

    def peek(self) -> Any:
        """Return an image with the pixels, to be read only."""
        if self._picture is None:
            with contextlib.suppress(Exception):  # any use of the image leads here, outside all patches
                if (kept := self._parts.get(self._pixels_key)) is not MISSING:
                    self._picture, self._is_stored = self._parts.checked(kept, self._make), True
        if self._picture is None:
            with serving(None):
                self._picture = self._make()
        return self._picture

    def open(self) -> Any:
        """Return the pixels, which the caller may edit."""
        for reader in list(self.readers):
            reader.peek()
        picture = self.peek()
        if not self._is_stored:
            forget_output()
            with contextlib.suppress(Exception):
                self._parts.keep(self._pixels_key, picture)
            self._is_stored = True
        return picture.im


def _patch_images(pillow: Any) -> None:
    pillow.Image.__getattr__ = _missing_attribute
    surround(pillow.Image, "load", falling_back(_load))
    for name in _LINKS:
        surround_in_place(pillow.Image, name, falling_back(_link))


def _patch_format(name: str, plugin: Any) -> None:
    kind = getattr(plugin, name)
    _loaders[kind] = kind.load
    surround(kind, "load", falling_back(_load))


def _pixels_name() -> str:
    return "_im" if hasattr(sys.modules["PIL.Image"].Image, "im") else "im"  # a property since Pillow 11


def _missing_attribute(image: Any, name: str) -> Any:
    held = vars(image)
    if name == _pixels_name() and (seal := held.get(_SEAL)):
        held.setdefault(name, seal.open())
        held.pop(_SEAL, None)
    return object.__getattribute__(image, name)


def _load(original: Any, image: Any, /, *arguments: Any, **options: Any) -> Any:
    _seal_if_unread(image)
    if _is_sealed(image) and not (arguments or options) and _discards_result(sys._getframe(3)):
        return None
    return original(image, *arguments, **options)


def _discards_result(caller: Any) -> bool:
    """Whether its call is a statement of its own. `load` returns a way to the pixels, which few want."""
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    return bool(following.lstrip(b"\0")[:1] == bytes([_DISCARDS]))  # the zeros are the call's inline cache


def _open(original: Any, image: Any, /, *arguments: Any, **options: Any) -> None:
    """What was read ahead with the header must be of the same file as the rest."""
    original(image, *arguments, **options)
    if current() is not None:
        with contextlib.suppress(Exception):
            vars(image)[_OPENED] = identity(image.fp)


@contextlib.contextmanager
def sealed_early(images: list[Any]) -> Iterator[None]:
    """For steps that will load them. Padding copies `info` first, so what loading adds to that waits for its turn."""
    for image in images:
        before = dict(image.info)
        _seal_if_unread(image)
        if news := _news(before, image.info):
            vars(image)[_LATE_INFO] = news
            image.info.clear()
            image.info.update(before)
    try:
        yield
    finally:
        for image in images:
            _add_late_info(image)


def _add_late_info(image: Any) -> None:
    if news := vars(image).pop(_LATE_INFO, None):
        image.info.update(news)


def _seal_if_unread(image: Any) -> None:
    """Leave a file's image as loading it would, errors included, except that it is sealed."""
    _add_late_info(image)
    parts = current()
    if parts is None or type(image) not in _loaders or vars(image).get(_pixels_name(), MISSING) is not None:
        return
    if not (key := _key_of_unread(image)):
        return
    file, held = image.fp, vars(image)
    record = parts.get(key)
    parts.has_new_source = record is MISSING
    if record is not MISSING:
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
    before, info, path = dict(held), dict(image.info), getattr(file, "name", None)
    if parts.store.is_full or (path is not None and may_change_unseen(file)):
        parts.survey.misses += 1
        held[_OPENED] = False  # or each later use of it would count, and cost, a miss
        return
    with serving(None):
        _loaders[type(image)](image)
    changes = {
        name: value
        for name, value in held.items()
        if name != _pixels_name() and (before.get(name, MISSING) is not value or name in _EDITED_IN_PLACE)
    }
    if path is None or identity(path if file.closed else file) == held[_OPENED]:
        parts.note(key, (changes, _news(info, image.info), file.closed))
        _seal_made(image, parts, key)


def _key_of_unread(image: Any) -> bytes | None:
    file = image.fp
    if vars(image).get(_OPENED) is False:
        return None
    source: object
    try:
        if type(file) is io.BytesIO:
            source = file.getvalue()
        elif (source := identity(file)) != vars(image).get(_OPENED):
            return None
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


def _link(original: Any, image: Any, /, *arguments: Any, **options: Any) -> Any:
    """Return what the method does, sealed in its turn."""
    if (parts := current()) is None or not _is_link(original.__name__, image, arguments, options):
        return original(image, *arguments, **options)
    _seal_if_unread(image)
    source_key, name = key_of_sealed(image), original.__name__
    if not source_key or vars(image)[_SEAL].is_last or not (key := key_of(source_key, name, arguments, options)):
        return original(image, *arguments, **options)
    source, pillow = _shell_of(image), sys.modules["PIL.Image"]
    given, named = copy.deepcopy((arguments, options))

    def apply() -> Any:
        with serving(None):
            return original(unsealed_twin(source), *given, **named)

    is_copy = name == "copy" or (name == "convert" and arguments == (image.mode,))
    if is_copy and not (options or image.palette):  # which cannot fail
        made = pillow.new(image.mode, (0, 0))
        vars(made).update(_size=image.size, info=_shell_of(image).info)
    elif (record := parts.get(key)) is not MISSING:
        attributes, names, news = record
        made, info = object.__new__(pillow.Image), {**_shell_of(image).info, **news}
        vars(made).update(attributes, info={name: info[name] for name in names})
    elif not parts.may_come_again(key, is_usual=parts.usual.note((name, image.size), key_of(arguments, options))):
        with serving(None):
            return original(image, *arguments, **options)
    else:
        made = apply()
        attributes = {name: value for name, value in vars(made).items() if name not in ("info", _pixels_name())}
        parts.note(key, (attributes, list(made.info), _news(image.info, made.info)))
        _seal_made(made, parts, key).is_last = name == "resize"
        return made
    _seal(made, seal := _Seal(parts, key, lambda: _bare(apply())))
    seal.is_last = name == "resize"
    vars(image)[_SEAL].readers.add(seal)
    return made


def _is_link(name: str, image: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if name == "transpose":  # but for turning a photograph upright, it is augmentation
        return "exif" in image.info and len(arguments) == 1 and arguments[0] in _ROTATIONS
    if image.mode in ("P", "PA") and "transparency" in image.info:  # it would change that palette
        return False
    return is_data((arguments, options), numpy_kinds())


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


def _seal_made(image: Any, parts: Parts, key: bytes) -> _Seal:
    picture = _bare(image)
    _seal(image, seal := _Seal(parts, key, lambda: picture, picture))
    return seal


def _seal(image: Any, seal: _Seal) -> None:
    vars(image)[_SEAL] = seal
    vars(image).pop(_pixels_name(), None)
