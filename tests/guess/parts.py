"""The parts that jobs are built from: where state lives, what loading does, and what it draws from."""

import functools
import logging
import multiprocessing
import os
import queue
import random
import sys
import tempfile
import types
import warnings
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch.utils.data import Dataset

sys.path.append(str(Path(__file__).with_name("site-packages")))
import installed_lab

SIZE, MANY = 48, 30_000
LEVEL = 0
LOG = logging.getLogger("loading")


def _closure():
    level = 0

    def read():
        return level

    def write(new):
        nonlocal level
        level = new

    read.__qualname__ = "read_closure"
    return read, write


read_closure, write_closure = _closure()


@functools.cache
def remembered_level(path):
    return int(Path(path).read_text())


def replace_file(path, content):
    Path(f"{path}.new").write_bytes(content)
    os.replace(f"{path}.new", path)


class Home:
    """A place for a level that loading reads. The loop may set it, for all samples or for one."""

    def __init__(self, folder):
        self.path = str(folder / "level")
        self.make()
        self.set(0, range(SIZE))

    def make(self):
        pass


class Attribute(Home):
    def get(self, index):
        return self.level

    def set(self, level, _):
        self.level = level


class ComputedName(Home):
    def get(self, index):
        return getattr(self.options, "level_" + "ab"[index % 2])

    def make(self):
        self.options = types.SimpleNamespace(level_a=0)

    def set(self, level, _):
        self.options.level_b = level


class Global(Home):
    def get(self, index):
        return LEVEL

    def set(self, level, _):
        globals()["LEVEL"] = level


class ClassAttribute(Home):
    def get(self, index):
        return self.level

    def set(self, level, _):
        type(self).level = level


class Closure(Home):
    def get(self, index):
        return read_closure()

    def set(self, level, _):
        write_closure(level)


class Package(Home):
    def get(self, index):
        return installed_lab.level()

    def set(self, level, _):
        installed_lab.LEVEL = level


class Environment(Home):
    def get(self, index):
        return int(os.environ["A_LEVEL"])

    def set(self, level, _):
        os.environ["A_LEVEL"] = str(level)


class NativeObject(Home):
    def make(self):
        self.tokenizer = Tokenizer(WordLevel({"a": 0}, "a"))
        self.tokenizer.pre_tokenizer = Whitespace()

    def get(self, index):
        return len(self.tokenizer.encode("a a a a a a"))

    def set(self, level, _):
        self.tokenizer.enable_truncation(1 + level)


class ErrorHandling(Home):
    def get(self, index):
        return ["ignore", "raise"].index(np.geterr()["under"])

    def set(self, level, _):
        np.seterr(under=["ignore", "raise"][level % 2])


class File(Home):
    def get(self, index):
        return int(Path(self.path).read_text())

    def set(self, level, _):
        replace_file(self.path, str(level).encode())


class Marker(Home):
    def get(self, index):
        return int(os.path.exists(self.path))

    def set(self, level, _):
        Path(self.path).touch() if level % 2 else Path(self.path).unlink(missing_ok=True)


class NativeFile(Home):
    def get(self, index):
        return int(cv2.imread(self.path, 0)[0, 0])

    def set(self, level, _):
        replace_file(self.path, cv2.imencode(".png", np.full((2, 2), level, np.uint8))[1].tobytes())


class CachedFile(File):
    def get(self, index):
        return remembered_level(self.path) + self.offset

    def set(self, level, indices):
        self.offset = 0
        super().set(level, indices)
        remembered_level.cache_clear()


class ClearedCache(Home):
    """The cache holds the only copy of the level."""

    def get(self, index):
        return remembered_level(self.path)

    def set(self, level, _):
        remembered_level.cache_clear()
        replace_file(self.path, str(level).encode())
        remembered_level(self.path)


class Rows(Home):
    def get(self, index):
        return int(self.rows[index])

    def set(self, level, indices):
        for index in indices:
            self.rows[index] = level


class Array(Rows):
    def make(self):
        self.rows = np.zeros(SIZE)


class LargeArray(Rows):
    def make(self):
        self.rows = np.ones(1_000_000)[500_000:]


class Tensor(Rows):
    def make(self):
        self.rows = torch.zeros(SIZE)


class LongList(Rows):
    def make(self):
        self.rows = [0] * MANY


class LargeDict(Rows):
    def make(self):
        self.rows = dict.fromkeys(range(MANY), 0)


class SharedArray(Rows):
    def make(self):
        self.rows = multiprocessing.RawArray("i", SIZE)


class Mapped(Rows):
    def make(self):
        self.rows = np.memmap(self.path, int, "w+", shape=SIZE)


class Records(Home):
    count = SIZE

    def make(self):
        self.records = [{"levels": [0]} for _ in range(self.count)]

    def get(self, index):
        return self.records[index]["levels"][0]

    def set(self, level, indices):
        for index in indices:
            self.records[index]["levels"][0] = level


class ManyRecords(Records):
    count = MANY


class Table(Home):
    def make(self):
        self.table = pd.DataFrame({"level": np.zeros(SIZE, int), "name": "a"})

    def get(self, index):
        return int(self.table.iloc[index]["level"])

    def set(self, level, indices):
        self.table.loc[list(indices), "level"] = level


HOMES = [
    *(Attribute, ComputedName, Global, ClassAttribute, Closure, Package, Environment, File, Marker, NativeFile),
    *(CachedFile, ClearedCache, Array, LargeArray, Tensor, LongList, LargeDict, SharedArray, Mapped, Records),
    *(ManyRecords, Table, NativeObject, ErrorHandling),
]


class Deed:
    """Something that loading does. `do` returns a part of the sample, and `left` what the loop can see of it."""

    def __init__(self, folder):
        self.path = str(folder / "written")
        self.state = self.make()

    def make(self):
        return None

    def do(self, index):
        return 0

    def left(self):
        return repr(self.state)


class Counts(Deed):
    def make(self):
        return 0

    def do(self, index):
        self.state += 1
        return self.state


class Assigns(Deed):
    def do(self, index):
        self.state = {"last": index}
        return self.state["last"]


class FallsBack(Deed):
    def do(self, index):
        if index % 7 == 6:
            return self.state or 0
        self.state = index
        return index


class Appends(Deed):
    def make(self):
        return []

    def do(self, index):
        self.state.append(index)
        return 0


class NotesInAPackage(Deed):
    def make(self):
        installed_lab.NOTED.clear()

    def do(self, index):
        installed_lab.note(index)
        return 0

    def left(self):
        return list(installed_lab.NOTED)


class CountsByKey(Deed):
    def make(self):
        return Counter()

    def do(self, index):
        self.state[index] += 1
        return 0


class CountsInAnArray(Deed):
    def make(self):
        return np.zeros(SIZE, int)

    def do(self, index):
        self.state[index] += 1
        return 0


class CountsInManyRecords(Deed):
    def make(self):
        return [{"visits": 0} for _ in range(MANY)]

    def do(self, index):
        self.state[index]["visits"] += 1
        return 0

    def left(self):
        return repr(self.state[:SIZE])


class CountsInSharedMemory(Deed):
    def make(self):
        return multiprocessing.Value("i")

    def do(self, index):
        with self.state.get_lock():
            self.state.value += 1
        return 0

    def left(self):
        return self.state.value


class AddsNothingAtFirst(Deed):
    def make(self):
        return [0]

    def do(self, index):
        self.state[0] += index > 20
        return 0


class Groups(Deed):
    def make(self):
        return {}

    def do(self, index):
        self.state.setdefault(index % 5, []).append(index)
        return 0


class Memoizes(Deed):
    def make(self):
        return {}

    def do(self, index):
        if index // 3 not in self.state:
            self.state[index // 3] = np.full(2, index // 3)
        return int(self.state[index // 3][0])


class NumbersWords(Deed):
    def make(self):
        return {}

    def do(self, index):
        return self.state.setdefault(index, len(self.state))


class SkipsRepeats(Deed):
    def make(self):
        return set()

    def do(self, index):
        if index % 11 in self.state:
            return 1
        self.state.add(index % 11)
        return 0


class TakesFromAQueue(Deed):
    def make(self):
        items = queue.Queue()
        items.queue.extend(range(10 * SIZE))
        return items

    def do(self, index):
        return self.state.get()

    def left(self):
        return self.state.qsize()


class ReadsOn(Deed):
    def make(self):
        return iter(range(10 * SIZE))

    def do(self, index):
        return next(self.state)

    def left(self):
        return self.state.__length_hint__()


class Prints(Deed):
    def do(self, index):
        print("sample", index)
        return 0


class Logs(Deed):
    def do(self, index):
        LOG.warning("sample %d", index)
        return 0


class Warns(Deed):
    def do(self, index):
        warnings.warn(f"sample {index}", stacklevel=1)
        return 0


class AppendsToAFile(Deed):
    def do(self, index):
        try:
            with open(self.path, "a") as file:
                print(index, file=file)
        except OSError:
            pass
        return 0


class WritesToAnOpenFile(Deed):
    def make(self):
        return open(self.path, "w")

    def do(self, index):
        self.state.write(f"{index}\n")
        return 0

    def left(self):
        self.state.flush()


class WritesNatively(Deed):
    def do(self, index):
        cv2.imwrite(f"{self.path}{index}.png", np.zeros((1, 1), np.uint8))
        return 0


class UsesATemporaryFile(Deed):
    def do(self, index):
        with tempfile.NamedTemporaryFile("w+") as file:
            print(index, file=file, flush=True)
            return int(Path(file.name).read_text())


class Fails(Deed):
    def do(self, index):
        if index == 41:
            raise KeyError(index)
        return 0


DEEDS = [
    *(Deed, Deed, Deed, Counts, Assigns, FallsBack, Appends, NotesInAPackage, CountsByKey, CountsInAnArray),
    *(CountsInManyRecords, CountsInSharedMemory, Groups, Memoizes, NumbersWords, SkipsRepeats, TakesFromAQueue),
    *(
        AddsNothingAtFirst,
        ReadsOn,
        Prints,
        Logs,
        Warns,
        AppendsToAFile,
        WritesToAnOpenFile,
        WritesNatively,
        UsesATemporaryFile,
        Fails,
    ),
]


def draw(source, own):
    if source == "python":
        return random.random()
    if source == "numpy":
        return np.random.rand()
    if source == "torch":
        return torch.rand(1, dtype=float).item()
    return own.random() if source == "own" else float(cv2.randu(np.zeros(1), 0, 1)[0])


SOURCES = [None, None, None, "python", "numpy", "torch", "own", "opencv"]


class Samples(Dataset):
    def __init__(self, home, deed, doers, source, drawers):
        self.home, self.deed, self.doers, self.source, self.drawers = home, deed, doers, source, drawers
        self.generator = np.random.default_rng(0) if source == "own" else None
        self.notes = [{"seen": 0} for _ in range(SIZE)]

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        done = self.deed.do(index) if index in self.doers else 0
        drawn = draw(self.source, self.generator) if index in self.drawers else 0.0
        return index, self.home.get(index), done, drawn


class WithNotes(Samples):
    """Its samples hold its own objects."""

    def __getitem__(self, index):
        return *super().__getitem__(index), self.notes[index]


class Curriculum:
    """A batch sampler that keeps its position, and that the loop steers."""

    offset = position = 0

    def __iter__(self):
        for self.position in range(0, SIZE, 2):
            yield [(self.position + self.offset) % SIZE, (self.position + self.offset + 1) % SIZE]
