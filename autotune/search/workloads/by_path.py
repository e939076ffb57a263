"""Importing a file whose own name cannot be used, such as `train.v2.py` or `queue.py`.

The file is imported as a child of this module, with its path spelled in its name. A spawned worker that unpickles the
dataset imports the parent first, as for any package, and so gets the finder too.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

__path__: list[str] = []


def module_name_for(path: str) -> str:
    return f"{__name__}.{os.fsencode(path).hex()}"


class UncachedLoader(SourceFileLoader):
    """A loader that leaves no __pycache__, and cannot mistake a file that was just edited for its cached version."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    """The importer of this module's children, which reads each one's path from its name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, spelled = name.rpartition(".")
        if parent != __name__:
            return None
        try:
            file = os.fsdecode(bytes.fromhex(spelled))
        except ValueError:  # a relative import in such a file
            return None
        return spec_from_file_location(name, file, loader=UncachedLoader(name, file))


sys.meta_path.append(_Finder())
