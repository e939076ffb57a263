"""Results on disk, one JSON file for each part and workload."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.files import write_atomically

Saved = dict[str, Any]


@dataclass(frozen=True)
class Store:
    folder: Path
    fresh: bool = False

    def path(self, part: str, name: str, suffix: str = ".json") -> Path:
        return self.folder / part / f"{name}{suffix}"

    def load(self, part: str, name: str) -> Saved | None:
        path = self.path(part, name)
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise AutotuneError(f"Cannot read {path} ({error}). Delete it, and run `{part}` again.") from None

    def load_all(self, part: str, names: Iterable[str]) -> dict[str, Saved]:
        return {name: saved for name in names if (saved := self.load(part, name))}

    def need(self, part: str, name: str) -> Saved:
        if (saved := self.load(part, name)) is None:
            raise AutotuneError(f"There is no `{part}` result for {name}. Run that part first.")
        return saved

    def forget(self, part: str, name: str) -> None:
        self.path(part, name).unlink(missing_ok=True)

    def keep(self, part: str, name: str, measure: Callable[[], Saved], inputs: Any = None) -> Saved:
        """The saved result if it came from the same inputs, else a new one."""
        saved = None if self.fresh else self.load(part, name)
        if saved is not None and saved["inputs"] == json.loads(json.dumps(inputs)):
            return saved
        self.forget(part, name)  # a failure must not leave the old figure to be reported
        print(f"{part} {name} ... ", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        result = {**measure(), "inputs": inputs}
        print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr)
        write_atomically(self.path(part, name), json.dumps(result, indent=1).encode())
        return result
