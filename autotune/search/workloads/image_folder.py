"""Finding the images in a folder, however it is laid out."""

import os
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import AutotuneError

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
# What macOS archives and Synology drives leave beside the real files, with the same suffixes.
_LITTER = (".", "__MACOSX", "@eaDir")


def check_image_folder(folder: Path) -> None:
    if next(_walk(folder), None) is None:
        raise AutotuneError(
            f"Found no images in {folder} or below it. Name a readable folder that holds {', '.join(_SUFFIXES)} files."
        )


def labelled_images(folder: Path) -> list[tuple[str, int]]:
    """Return each image with the number of its top subfolder. A `train` split stands for the whole."""
    if next(_walk(folder / "train"), None) and any((folder / split).is_dir() for split in ("val", "valid", "test")):
        folder /= "train"
    classes: dict[str, int] = {}
    start = len(os.path.join(folder, ""))
    return [
        (path, classes.setdefault(os.path.dirname(path)[start:].partition(os.sep)[0], len(classes)))
        for path in _walk(folder)
    ]


def _walk(folder: Path) -> Iterator[str]:
    seen = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that loops
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(_LITTER))
        for name in sorted(files):
            if name.lower().endswith(_SUFFIXES) and not name.startswith(_LITTER):
                yield os.path.join(parent, name)
