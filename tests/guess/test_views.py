"""Tensors and arrays that share memory in the plain run share it in a guess, and others do not."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset

import autotune
from autotune.handover.packing import copied
from tests.guess.streams import compared, loader_of, work

pytestmark = pytest.mark.usefixtures("simulated_clock")

VIEWS = {
    "shifted arrays": lambda x: (x[:-1], x[1:]),
    "reversed array": lambda x: (x, x[::-2]),
    "array and tensor": lambda x: (x, torch.from_numpy(x)),
    "tensors of two storages": lambda x: (torch.from_numpy(x[:-1]), torch.from_numpy(x[1:])),
    "read-only view": lambda x: (x, np.broadcast_to(x, (2, 8))),
}
views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def edited(pair):
    first, second = pair
    first += 5
    is_writable = isinstance(second, torch.Tensor) or second.flags.writeable
    return second.tolist(), is_writable


class Pairs(Dataset):
    def __init__(self, view, work=work):
        self.view, self.work = view, work

    def __len__(self):
        return 30

    def __getitem__(self, index):
        self.work()
        return self.view(np.arange(8.0) + index)


@views
def test_a_stream_edits_one_view_and_reads_the_other(view):
    pairs = Pairs(view)
    assert compared(loader_of(lambda _: (repr(edited(pairs[item])) for item in range(80)))).guessed > 50


@views
@pytest.mark.parametrize("own_workers", [0, 1])
def test_the_loop_edits_one_view_and_reads_the_other(view, own_workers):
    def make():
        return DataLoader(Pairs(view), None, num_workers=own_workers, collate_fn=tuple)

    assert compared(make, lambda loader: list(map(edited, loader))).guessed > 10


@views
@pytest.mark.filterwarnings("error:autotune")
def test_a_cached_sample_keeps_its_views(view):
    plain, cached = Pairs(view, work=int), autotune.cached(Pairs(view, work=int), ram_gb=0.01)
    assert [edited(cached[item % 30]) for item in range(90)] == [edited(plain[item % 30]) for item in range(90)]


@views
@pytest.mark.filterwarnings("ignore:autotune.cached does not keep")
def test_a_cached_function_keeps_its_views(view):
    @autotune.cached
    def load(item):
        return view(np.arange(8.0) + item)

    assert [edited(load(1)) for _ in range(3)] == [edited(view(np.arange(8.0) + 1))] * 3


@given(st.lists(st.tuples(st.slices(40), st.sampled_from(["u1", "i2", "f8"]), st.booleans()), max_size=5))
def test_an_edit_of_any_copied_part_reaches_what_it_would_have(layouts):
    memory, parts = np.arange(320).astype("u1"), []
    for where, kind, is_tensor in layouts:
        parts.append(memory.view(kind)[where])
        if is_tensor and parts[-1].size and parts[-1].strides[0] > 0:
            parts[-1] = torch.from_numpy(parts[-1])
    copies = copied(parts)
    for number, pair in enumerate(zip(parts, copies, strict=True)):
        for part in pair:
            part[...] = number
        assert [np.asarray(one).tobytes() for one in copies] == [np.asarray(one).tobytes() for one in parts]
