"""Code that no early batch runs, and that nothing names."""

import inspect
import operator
import os
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import ImageFile
from torch.utils.data import DataLoader

from autotune import wrap
from tests.datasets import Numbers
from tests.guess.forcing import forced, workers
from tests.guess.reading import Reading

SCRIPT = """
import operator, torch

FILL, log = 0, []

def repair(index):
    log.append(index)
    return FILL

def closing_over():
    kept = log
    def read(index):
        kept.append(index)
        return FILL
    return read

read_function = lambda index: repair(index)
read_closure = closing_over()

class Plugin: pass
class Gif(Plugin):
    def read_plugin(index): return repair(index)

class Base:
    def read_inherited(self, index): return repair(index)

class Formats(Base):
    def __init__(self, call): self.call = call
    def __len__(self): return 60
    def __getitem__(self, index): return self.call(self, index) if index % 10 == 9 else index
    def read_method(self, index, *, scale=1): return scale * repair(index)
    def read_generator(self, index): yield repair(index)
    @staticmethod
    def read_static(index): return repair(index)
    @torch.no_grad()
    def read_decorated(self, index): return repair(index)
    def evaluate(self): return STEP

def name(end): return "READ_".lower() + end.lower()
"""
CALLS = [
    "getattr(own, name('METHOD'))(index)",
    "getattr(own, name('STATIC'))(index)",
    "getattr(own, name('INHERITED'))(index)",
    "getattr(own, name('DECORATED'))(index)",
    "next(getattr(own, name('GENERATOR'))(index))",
    "operator.methodcaller(name('METHOD'), index)(own)",
    "globals()[name('FUNCTION')](index)",
    "globals().get(name('CLOSURE'))(index)",
    "log.append(index) or globals()['fill'.upper()]",
    "log.append(index) or eval('fill'.upper())",
    "eval(name('FUNCTION'))(index)",
    "getattr(Plugin.__subclasses__()[0], name('PLUGIN'))(index)",
    "eval(name('FUNCTION') + '(at)', globals(), {'at': index})",
    "globals().get('class', globals()[name('FUNCTION')])(index)",
]


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    """Write a module of the user's, without importing it."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda source: (tmp_path / "formats.py").write_text(source)
    sys.modules.pop("formats", None)


@pytest.mark.parametrize("call", CALLS)
def test_code_that_a_computed_name_leads_to_sees_the_loops_change_and_leaves_its_writes(module_of, call):
    module_of(f"{SCRIPT}\ndataset = Formats(lambda own, index: {call})")
    formats, seen = __import__("formats"), []
    with forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(formats.dataset, None)):
            seen.append(sample)
            formats.FILL, formats.STEP = -(len(seen) > 38), len(seen)
    assert (seen[9::10], formats.log) == ([0, 0, 0, -1, -1, -1], [9, 19, 29, 39, 49, 59])
    assert outcome.guessed > 40


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_stand_ins_for_the_users_workers_learn_of_such_code_once(module_of, method):
    module_of(f"{SCRIPT}\ndef call(own, index): return getattr(own, name('SIZE'))()\nFormats.read_size = lambda _: -1")
    formats = __import__("formats")
    loader = DataLoader(formats.Formats(formats.call), 2, num_workers=1, multiprocessing_context=method)
    with forced(workers(2)) as outcome:
        assert torch.cat(list(wrap(loader))).tolist() == [-1 if one % 10 == 9 else one for one in range(60)]
    assert (outcome.kinds, outcome.guessed > 0) == ([], True)


def test_stand_ins_may_return_a_named_tuple(module_of):
    module_of("import collections\nPair = collections.namedtuple('Pair', 'x y')\ndef read(_, at): return Pair(at, 1)")
    loader = DataLoader(Reading(__import__("formats").read), None, num_workers=1)
    with forced(workers(2)) as outcome:
        assert [pair.x for pair in wrap(loader)] == list(range(40))
    assert (outcome.kinds, outcome.guessed > 20) == ([], True)


def test_a_function_that_a_computed_name_finds_in_another_module_is_watched(module_of):
    module_of(SCRIPT)
    formats, seen = __import__("formats"), []
    dataset = Reading(lambda own, index: index % 10 == 9 and getattr(formats, own.name)(index), name="read_function")
    with forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(dataset, None)):
            seen.append(sample)
            formats.FILL = -(len(seen) > 28)
    assert (seen[9::10], formats.log, outcome.guessed > 25) == ([0, 0, -1, -1], [9, 19, 29, 39], True)


def test_a_function_that_no_batch_has_run_keeps_its_signature(module_of):
    module_of(SCRIPT)
    dataset = __import__("formats").Formats(None)
    method = operator.attrgetter("_".join(["read", "method"]).upper().lower())
    with forced(workers(2)) as outcome:
        reading = Reading(lambda own, index: index > 20 and str(inspect.signature(method(own.inner))), inner=dataset)
        assert list(wrap(DataLoader(reading, None)))[21:] == 19 * ["(index, *, scale=1)"]
    assert outcome.guessed > 30


@pytest.mark.parametrize("is_imported_by_the_loop", [False, True])
def test_a_module_that_a_late_batch_imports_runs_once_and_is_watched(module_of, is_imported_by_the_loop, capsys):
    def read(_, index):
        if index < 15 or index % 10 != 9:
            return index
        import formats

        return formats.repair(index)

    module_of(f"print('imported')\n{SCRIPT}")
    seen = []
    with forced(workers(2)) as outcome:
        for sample in wrap(DataLoader(Reading(read, 60), None)):
            seen.append(sample)
            if len(seen) == 39 or (is_imported_by_the_loop and len(seen) == 19):
                __import__("formats").FILL -= 1
    first = -is_imported_by_the_loop
    assert seen[19::10] == [first, first, first - 1, first - 1, first - 1]
    assert (sys.modules["formats"].log, capsys.readouterr().out) == ([19, 29, 39, 49, 59], "imported\n")
    assert outcome.guessed > 40


def be_lenient():
    ImageFile.LOAD_TRUNCATED_IMAGES = True


SETTINGS = {
    "a library's flag": (be_lenient, lambda: ImageFile.LOAD_TRUNCATED_IMAGES),
    "the environment": (lambda: os.environ.update(LENIENT="1"), lambda: os.environ["LENIENT"] == "1"),
    "NumPy's errors": (lambda: np.seterr(divide="ignore"), lambda: np.geterr()["divide"] == "ignore"),
    "a warning filter": (lambda: warnings.simplefilter("once"), lambda: warnings.filters[0][0] == "once"),
}


class Setting(Numbers):
    def __init__(self, turn_on, is_on):
        super().__init__(40)
        self.turn_on, self.is_on = turn_on, is_on

    def __getitem__(self, index):
        if index == 20:
            self.turn_on()
        return self.is_on()


@pytest.mark.parametrize(("turn_on", "is_on"), SETTINGS.values(), ids=SETTINGS)
def test_a_setting_that_one_batch_turns_on_holds_for_the_later_ones_and_the_loop(turn_on, is_on, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    monkeypatch.setenv("LENIENT", "0")
    with np.errstate(divide="warn"), forced(workers(2)) as outcome:
        assert list(wrap(DataLoader(Setting(turn_on, is_on), None))) == 20 * [False] + 20 * [True]
        assert is_on()
    assert outcome.guessed > 25
