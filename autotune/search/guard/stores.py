"""Databases and mapped arrays are often opened for writing only to be read. The user's are opened read-only."""

import functools
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.imports import when_imported
from autotune.patches import precede
from autotune.search.guard.calls import CREATE_ONLY, Call
from autotune.search.guard.judge import Judge
from autotune.search.guard.savers import path_in

_HDF5_WRITERS = {
    "Group": ("create_dataset", "create_group", "move", "__setitem__", "__delitem__"),
    "Dataset": ("resize", "write_direct", "__setitem__"),
    "AttributeManager": ("create", "modify", "__delitem__"),
}


def watch(judge: Judge) -> None:
    when_imported("_sqlite3", functools.partial(_wrap_sqlite, judge))
    when_imported("h5py", functools.partial(_wrap_hdf5, judge))
    when_imported("lmdb", functools.partial(_wrap_lmdb, judge))
    when_imported("numpy", functools.partial(_wrap_memmap, judge))


def _wrap_sqlite(judge: Judge, sqlite: Any) -> None:
    original = sqlite.connect
    # Creating and dropping show up as changes to the schema table.
    changes = {sqlite.SQLITE_INSERT, sqlite.SQLITE_UPDATE, sqlite.SQLITE_DELETE, sqlite.SQLITE_ALTER_TABLE}

    @functools.wraps(original)
    def connect(database: Any, *arguments: Any, **options: Any) -> Any:
        path = _database_path(os.fsdecode(database))
        if path is None or judge.is_free(path):
            return original(database, *arguments, **options)
        if judge.is_users(path):
            database = Path(path).as_uri() + "?mode=ro"
            if _uses_write_ahead_log(path) and not os.path.exists(path + "-wal"):
                database += "&immutable=1"  # or even a reader makes files beside it
            options["uri"] = True
        elif not os.path.exists(path) and "mode=ro" not in os.fsdecode(database):
            judge.check(Call("open", path))
            for companion in (path + "-journal", path + "-wal", path + "-shm"):
                judge.check(Call("open", companion, flags=CREATE_ONLY))

        def authorize(action: int, table: str | None, _column: Any, schema: str | None, _trigger: Any) -> int:
            # Reading a virtual table is announced as an update of the schema table.
            reading = action == sqlite.SQLITE_UPDATE and table == "sqlite_master"
            if action in changes and schema != "temp" and not reading:
                if judge.is_users(path):
                    judge.stop(f"change {path}")
                judge.check(Call("open", path))
            return int(sqlite.SQLITE_OK)

        connection = original(database, *arguments, **options)
        connection.set_authorizer(authorize)
        return connection

    sqlite.connect = connect


def _database_path(name: str) -> str | None:
    if name.startswith("file:"):
        from urllib.parse import urlsplit
        from urllib.request import url2pathname  # slow to import, and rarely needed

        if "mode=memory" in name:
            return None
        name = url2pathname(urlsplit(name).path)
    if name in ("", ":memory:"):
        return None
    return path_in(name)


def _uses_write_ahead_log(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(19)[18:] == b"\x02"  # the header's write version
    except OSError:
        return False


def _wrap_hdf5(judge: Judge, h5py: ModuleType) -> None:
    original = h5py.File.__init__

    @functools.wraps(original)
    def open_file(self: Any, name: Any, mode: str = "r", *arguments: Any, **options: Any) -> None:
        if mode != "r" and options.get("backing_store", True) and (path := path_in(name)):
            if mode in ("a", "r+") and judge.is_users(path):
                mode = "r"
            elif mode != "r+" or os.path.exists(path):
                judge.check(Call("open", path))
        original(self, name, mode, *arguments, **options)

    def check_change(node: Any, *_: Any, **__: Any) -> None:
        identifier = node._id if isinstance(node, h5py.AttributeManager) else node.id
        if (path := path_in(h5py.h5f.get_name(identifier))) and os.path.exists(path):
            judge.check(Call("open", path))

    h5py.File.__init__ = open_file
    for class_name, methods in _HDF5_WRITERS.items():
        for method in methods:
            precede(getattr(h5py, class_name), method, check_change)


def _wrap_lmdb(judge: Judge, lmdb: Any) -> None:
    original = lmdb.open

    def open_environment(path: Any, *arguments: Any, **options: Any) -> Any:
        if place := path_in(path):
            in_folder = options.get("subdir", True)
            data, lock = place, place + "-lock"
            if in_folder:
                data, lock = os.path.join(place, "data.mdb"), os.path.join(place, "lock.mdb")
            if judge.is_users(data):
                options.update(readonly=True, lock=False)
            elif not options.get("readonly"):
                if in_folder:
                    judge.check(Call("mkdir", place))
                judge.check(Call("open", data))
                judge.check(Call("open", lock))
        return original(path, *arguments, **options)

    lmdb.open = open_environment


def _wrap_memmap(judge: Judge, numpy: ModuleType) -> None:
    original = numpy.memmap.__new__

    @functools.wraps(original)
    def new(cls: type, filename: Any, dtype: Any = numpy.uint8, mode: str = "r+", *rest: Any, **options: Any) -> Any:
        if mode in ("r+", "readwrite") and (path := path_in(filename)) and judge.is_users(path):
            mode = "c"  # copy on write: changes stay in memory
        return original(cls, filename, dtype, mode, *rest, **options)

    numpy.memmap.__new__ = staticmethod(new)
