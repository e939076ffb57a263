"""What a stack shows of the work beneath the user's line. `causes` makes sense of it later, in the trainer."""

import sys
from itertools import islice
from types import FrameType
from typing import NamedTuple

from autotune.profiler.authors import Author, author_of
from autotune.profiler.blame import Stack, module_of, package_of, without_plumbing
from autotune.profiler.hdf5 import Layout

_INFLATERS = ("gzip", "bz2", "lzma", "_compression", "compression")
# By how a function's full name begins. The first kind that any frame has wins: a resize is what decodes a lazy image.
_KINDS = {
    "runs_a_program": ("subprocess.",),
    "waits_for_network": ("socket.", "ssl.", "http.client.", "fsspec.asyn."),
    "decodes_video": ("torchvision.io.video", "torchcodec.decoders._video", "decord.", "imageio.plugins.pyav."),
    "resamples_audio": (
        *("scipy.signal._signaltools.resample", "librosa.core.audio.resample", "soxr.", "resampy."),
        "torchaudio.functional.functional._apply_sinc_resample",
    ),
    "decodes_audio": ("soundfile.",),
    "parses_tables": ("pandas.io.parsers.", "pandas.io.json."),
    "searches_a_table": ("pandas.core.series._cmp_method", "pandas.core.frame._getitem_bool_array"),
    "takes_pandas_rows": ("pandas.core.indexing.__getitem__", "pandas.core.frame.iterrows"),
    "tokenises": ("transformers.tokenization_utils", "tiktoken.", "sentencepiece."),
    "decodes_pictures": ("PIL.ImageFile.load", "torchvision.io.image."),
    "resizes_pictures": ("PIL.Image.resize",),
}


class Site(NamedTuple):
    """The expression of the user's that is being evaluated."""

    file: str
    line: int
    end: tuple[int, int] | None  # its last line and column, which Python 3.10 does not tell


class Work(NamedTuple):
    """What one look found. Native code has no frames, so there only the site tells."""

    site: Site | None = None
    library: str = ""  # the one that the user's line calls
    kind: str = ""
    column: str = ""  # of a Hugging Face table, while it is decoded
    layout: Layout | None = None
    is_ours: bool = False  # the innermost frame, as when the cache serves a call or passes it on


def work_in(stack: Stack) -> Work:
    authors = (author_of(frame.f_code.co_filename) for frame, _ in reversed(stack))
    is_ours = next((one for one in authors if one is not Author.PYTHON), None) is Author.AUTOTUNE
    return _work_in(without_plumbing(stack))._replace(is_ours=is_ours)


def _work_in(stack: Stack) -> Work:
    site, beneath = None, [frame for frame, _ in stack]
    for at, (frame, line) in enumerate(stack):
        if author_of(frame.f_code.co_filename) is Author.USER:
            site, beneath = _site(frame, line), [frame for frame, _ in stack[at + 1 :]]
    if not beneath:
        return Work(site)
    if site is None:  # the outermost only passes samples on
        return Work(None, package_of(beneath[-1]), _kind(beneath))
    return Work(site, package_of(beneath[0]), _kind(beneath), _column(beneath))


def _site(frame: FrameType, line: int) -> Site:
    code = frame.f_code
    if sys.version_info >= (3, 11):
        first, last, _, column = next(islice(code.co_positions(), max(0, frame.f_lasti) // 2, None))
        if first and last and column:
            return Site(code.co_filename, first, (last, column))
    return Site(code.co_filename, line, None)


def _kind(frames: list[FrameType]) -> str:
    names = [f"{module_of(frame)}.{frame.f_code.co_name}" for frame in frames]
    if package_of(frames[-1]) in _INFLATERS or names[-1] == "zipfile._read1":
        if any(name.endswith(".seek") for name in names):
            return "inflates_to_seek"
        return "inflates"
    return next((kind for kind, starts in _KINDS.items() if any(name.startswith(starts) for name in names)), "")


def _column(frames: list[FrameType]) -> str:
    for frame in reversed(frames):
        is_decoding = module_of(frame) == "datasets.features.features"
        if is_decoding and type(name := frame.f_locals.get("column_name")) is str:
            return name
    return ""
