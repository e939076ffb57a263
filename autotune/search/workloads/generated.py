"""Stand-in data for a named model without `--data`, made once and kept in the user's cache folder."""

import io
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from autotune.errors import AutotuneError
from autotune.files import write_atomically

_IMAGES = 128
_CLASSES = 8
_WORDS = 200_000
_VOCABULARY = "the a of to and in that is for it with as on by model data worker batch step memory waits loads reads"


def generated_images() -> list[tuple[str, int]]:
    """Return the paths and labels of 640x480 JPEGs."""
    paths = _kept_files([f"photo-{number:03}.jpg" for number in range(_IMAGES)], _photo)
    return [(str(path), number % _CLASSES) for number, path in enumerate(paths)]


def generated_text() -> Path:
    return _kept_files(["words.txt"], _words)[0]


def _photo(number: int) -> bytes:
    # Smooth shapes under grain compress, and so decode, about as a photograph does. The tint gives the class away.
    generator = np.random.default_rng(number)
    tint = np.array([(number % _CLASSES >> bit) & 1 for bit in range(3)]) * 64
    coarse = (generator.integers(0, 160, (24, 32, 3)) + tint).astype(np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((640, 480), Image.Resampling.BILINEAR))
    content = io.BytesIO()
    Image.fromarray(smooth + generator.integers(0, 24, (480, 640, 1), dtype=np.uint8)).save(content, "JPEG", quality=90)
    return content.getvalue()


def _words(seed: int) -> bytes:
    return " ".join(random.Random(seed).choices(_VOCABULARY.split(), k=_WORDS)).encode()


def _kept_files(names: list[str], content: Callable[[int], bytes]) -> list[Path]:
    """Each file appears whole or not at all, so an interrupted launch or a cache cleaner costs only what is missing."""
    failure: Exception | None = None
    for folder in _folders():
        try:
            for number, name in enumerate(names):
                if not (folder / name).is_file():
                    write_atomically(folder / name, content(number))
        except (AutotuneError, OSError) as error:
            failure = error
        else:
            return [folder / name for name in names]
    raise AutotuneError(f"Found nowhere to keep generated data; give --data instead. {failure}")


def _folders() -> list[Path]:
    """Return the user's cache folder, then one for containers whose home is read-only."""
    default = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or default)
    roots = [Path(tempfile.gettempdir(), "autotune")]
    if hasattr(os, "getuid"):
        roots = [Path(tempfile.gettempdir(), f"autotune-{os.getuid()}")]
    if cache.is_absolute():
        roots.insert(0, cache / "autotune")
    return [root / "generated-1" for root in roots]
