"""Having the libraries whose native code opens files say which."""

import functools
import os
from functools import partial
from typing import Any

from autotune.cache.files import announce_read
from autotune.cache.guest import on_import
from autotune.patches import precede

_OPENERS = [
    ("soundfile", "SoundFile", "__init__"),
    ("av", None, "open"),
    ("cv2", "VideoCapture", "__init__"),
    ("h5py", "File", "__init__"),
    ("safetensors.torch", None, "load_file"),
    ("torchvision.io", None, "read_file"),
]


@functools.cache
def patch_openers() -> None:
    def announce(*arguments: Any, **options: Any) -> None:
        paths = (one for one in (*arguments, *options.values()) if isinstance(one, str | os.PathLike))
        if (path := next(paths, None)) is not None:
            announce_read(path)

    def patch(kind: str | None, name: str, module: Any) -> None:
        precede(getattr(module, kind, None) if kind else module, name, announce)

    for module, kind, name in _OPENERS:
        on_import(module, partial(patch, kind, name))
