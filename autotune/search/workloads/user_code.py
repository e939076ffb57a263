"""Running the FUNC of `FILE.py:FUNC` or `MODULE:FUNC`. This changes sys.path and sys.argv for good, as workers need."""

import inspect
import os
import sys
import traceback
from importlib import import_module, machinery
from pathlib import Path
from types import ModuleType

from autotune.errors import AutotuneError
from autotune.search.workloads.by_path import UncachedLoader, module_name_for
from autotune.search.workloads.spec import WorkloadSpec


def call_user_function(spec: WorkloadSpec) -> object:
    folder, importer = Path.cwd(), _import_module
    if spec.kind == "file":
        folder, importer = Path(spec.target).parent, _import_file
    _keep_free_of_bytecode(folder)
    # The user's argparse must not see our arguments.
    sys.argv = [spec.target]
    try:
        module = importer(spec.target)
        function = getattr(module, spec.function, None)
        if not callable(function):
            raise AutotuneError(_no_function(spec, module))
        return function()
    except AutotuneError:
        raise
    except (Exception, SystemExit) as error:
        raise AutotuneError(_failure(spec, folder, error)) from error


def _import_file(name: str) -> ModuleType:
    path = Path(name)
    stem, folder = path.stem, str(path.parent)
    loaded_from = getattr(sys.modules.get(stem), "__file__", None)
    taken = loaded_from != str(path) and (stem in sys.modules or stem in sys.stdlib_module_names)
    # First, as for `python FILE.py`, unless the file would then hide a module that spawned workers need.
    sys.path.insert(len(sys.path) if taken else 0, folder)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = not (taken or "." in stem) and machinery.PathFinder.find_spec(stem, [folder])
    if found and found.origin == str(path):  # a package of the same name beside the file would win over it
        return import_module(stem)
    return import_module(module_name_for(str(path)))


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return import_module(name)


def _keep_free_of_bytecode(folder: Path) -> None:
    # Only this folder in this process: libraries that were installed uncompiled still need their caches written.
    sys.path_importer_cache[str(folder)] = machinery.FileFinder(
        str(folder),
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # for spawned workers


def _no_function(spec: WorkloadSpec, module: ModuleType) -> str:
    own = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    place = getattr(module, "__file__", None) or spec.target
    message = f"{place} has no function `{spec.function}`. Name a top-level one that returns (loader, step)."
    if not own:
        return message
    return f"{message} It defines: {', '.join(own[:10])}."


def _failure(spec: WorkloadSpec, folder: Path, error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<") and Path(frame.filename).parent != Path(__file__).parent
    ]
    # The deepest line of their own, not of the library that it called. A virtual environment may lie in their folder.
    theirs = [
        frame
        for frame in frames
        if Path(frame.filename).is_relative_to(folder)
        and not {"site-packages", "importlib"} & set(Path(frame.filename).parts)
    ]
    outside = [frame for frame in frames if Path(frame.filename).parent.name != "importlib"]
    frame = next(iter(theirs[-1:] + outside), None)
    where = f" at {frame.filename}, line {frame.lineno}" if frame else ""
    remedy = "Correct that and search again."
    if isinstance(error, SystemExit):
        remedy = 'Put script code, such as argument parsing, under `if __name__ == "__main__":`.'
    elif isinstance(error, ImportError) and spec.kind == "file" and frame and (frame.line or "").startswith("from ."):
        remedy = f"A file with relative imports must be named as a module: --model PACKAGE.MODULE:{spec.function}."
    elif isinstance(error, TypeError) and not frame:
        remedy = f"`{spec.function}` must be callable with no arguments."
    return f"{spec.model} failed{where}:\n  {type(error).__name__}: {error}\n{remedy}"
