"""The cause of a line's cost, where the work is of a kind that has a known cure."""

import functools
import re
from typing import NamedTuple

from autotune.profiler.source import source_of
from autotune.profiler.work import Site, Work

# Native code, by what the source says is called.
_CALLS = {
    "seeks_in_video": r"cv2\.VideoCapture\.set|av\.open\.seek",
    "decodes_video": r"cv2\.VideoCapture\.(read|grab|retrieve)|av\.open\.(decode|demux)(\..+)?",
    "copies_into_tensor": r"torch\.(tensor|Tensor|FloatTensor|LongTensor)",
    "decodes_pictures": r"cv2\.(imread|imdecode)",
    "inflates": r"(zlib|gzip|bz2|lzma)\.decompress",
    "runs_a_program": r"os\.system",
    "tokenises": r"tokenizers\..*\.encode(_batch)?",
}
# These hand work to other threads or processes. In any other kind, a wait is for storage, and has another cure.
MAY_WAIT = frozenset(
    ("runs_a_program", "waits_for_network", "decodes_video", "seeks_in_video", "tokenises", "drops_columns")
)


class Cause(NamedTuple):
    """A kind of finding, with its details."""

    kind: str
    library: str
    detail: str = ""


@functools.cache
def cause_of(work: Work) -> Cause | None:
    if layout := work.layout:
        if layout.is_chunk_too_large and layout.is_compressed:
            return Cause("hdf5_chunks_too_large", "h5py", " x ".join(map(str, layout.chunk)))
        if layout.is_compressed:
            return Cause("hdf5_is_compressed", "h5py")
    if work.column and work.site:
        taken = source_of(work.site.file).keys_taken(work.site)
        if taken and work.column not in taken:
            return Cause("drops_columns", work.library, repr(sorted(taken)))
    if work.kind:
        return Cause(work.kind, work.library)
    if work.site and not work.library:
        return _native_cause(work.site)
    return None


def _native_cause(site: Site) -> Cause | None:
    source = source_of(site.file)
    callee = source.callee(site)
    kind = next((kind for kind, pattern in _CALLS.items() if re.fullmatch(pattern, callee)), None)
    if kind is None:
        return None
    library = callee.partition(".")[0]
    if library == "av" and "seek" in source.names_near(site):  # its seek leaves the decoding to the caller
        kind = "seeks_in_video"
    if kind == "copies_into_tensor" and source.is_given_a_list(site):
        kind = "copies_a_list"
    return Cause(kind, library)
