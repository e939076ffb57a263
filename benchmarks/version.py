"""A name for the code that is measured. Results are saved under it, so that those of other code are never read."""

import hashlib
from importlib import metadata
from pathlib import Path

from benchmarks.plan import ROOT

_MEASURED = ("autotune", "benchmarks", "tests/scripts")
# Results, and the code that only prints them.
_LEFT_OUT = ("benchmarks/out", "benchmarks/reporting")


def code_version(root: Path = ROOT) -> str:
    digest = hashlib.sha256(metadata.version("torch").encode())
    for path in sorted(path.relative_to(root) for folder in _MEASURED for path in (root / folder).rglob("*.py")):
        if not any(map(path.is_relative_to, _LEFT_OUT)):
            digest.update(path.as_posix().encode() + hashlib.sha256((root / path).read_bytes()).digest())
    return digest.hexdigest()[:12]
