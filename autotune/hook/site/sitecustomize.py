"""Python imports this at start-up when its folder is on PYTHONPATH. Old Pythons must be able to parse it."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name, folders):  # type: ignore[no-untyped-def]
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _hook():  # type: ignore[no-untyped-def]
    is_search = "AUTOTUNE_LAUNCH" in os.environ
    try:
        if sys.version_info < (3, 10):  # noqa: UP036
            raise RuntimeError("it needs Python 3.10 or newer, and this is " + sys.version.split()[0])
        _load("autotune", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])  # type: ignore[no-untyped-call]
        importlib.import_module("autotune.hook.start").start()
    except Exception as error:
        sys.stderr.write("autotune: cannot load its hook in " + sys.executable + ": " + str(error) + "\n")
        if is_search:  # Python would carry on, with nothing to guard the user's files
            sys.stderr.flush()
            os._exit(1)


_hook()  # type: ignore[no-untyped-call]
# The interpreter's own sitecustomize, which this file hides.
_load("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != _HERE])  # type: ignore[no-untyped-call]
