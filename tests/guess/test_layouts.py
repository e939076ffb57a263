"""What a copy could change though its values are equal: the layout of a slice, and the order of a set."""

import decimal
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset

import autotune
from autotune.dataset.raw import extent
from autotune.handover.packing import copied
from tests.guess.streams import compared, loader_of, work

pytestmark = pytest.mark.usefixtures("simulated_clock")

SLICES = {
    "crop of a turned array": lambda x: x.transpose(2, 0, 1)[:, 4:52, 4:52],
    "thin crop": lambda x: x.transpose(2, 0, 1)[:, 4:9, 4:30],
    "turned array": lambda x: x.transpose(2, 0, 1),
    "crop of a tensor": lambda x: torch.from_numpy(x).permute(2, 0, 1)[:, 4:52, 4:52],
    "column of a tensor": lambda x: torch.from_numpy(x)[:, :, 1],
    "expanded column": lambda x: torch.from_numpy(x)[:, :1, 0].expand(-1, 40),
}
slices = pytest.mark.parametrize("cut", SLICES.values(), ids=SLICES)


def picture(item):
    work()
    return np.random.default_rng(item).random((64, 64, 3), dtype="f4")


def used(part):
    tensor = torch.as_tensor(part)
    return tensor.sum().item(), (tensor + torch.randn_like(tensor)).contiguous(), tensor.is_contiguous()


def tags(item):
    return {(item + 3) * step**3 % 5003 for step in range(30)}


class Samples(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.read(index)


@slices
def test_a_stream_sums_and_noises_a_slice_as_it_would_have(cut):
    def decode(item):
        work()
        return cut(picture(item))

    def make():
        return DataLoader(loader_of(lambda _: map(decode, range(60)))().dataset, None, collate_fn=lambda one: one)

    assert compared(make, lambda loader: list(map(used, loader))).guessed > 30


@slices
def test_the_loop_sums_and_noises_a_slice_as_it_would_have(cut):
    def make():
        return DataLoader(Samples(lambda item: cut(picture(item))), None, collate_fn=lambda one: one)

    assert compared(make, lambda loader: list(map(used, loader))).guessed > 10


@given(st.tuples(*[st.slices(size) for size in (6, 7, 8)]), st.permutations(range(3)), st.booleans())
def test_a_copied_slice_has_its_values_and_its_order_in_little_memory(where, order, is_repeated):
    part = np.arange(6 * 7 * 8.0).reshape(6, 7, 8)[where].transpose(order)
    if is_repeated:
        part = np.broadcast_to(part, (2, *part.shape))
    copy = copied(part)
    assert np.array_equal(copy, part)
    if part.size:
        assert copy.ravel("K").tolist() == part.ravel("K").tolist()
        assert (copy.flags.c_contiguous, copy.flags.f_contiguous) == (part.flags.c_contiguous, part.flags.f_contiguous)
        assert len(extent(copy)) <= 4 * part.nbytes
        assert copied(copy).strides == copy.strides


@pytest.mark.parametrize("wrap", [set, frozenset, lambda one: {"tags": one}], ids=["set", "frozenset", "within"])
def test_a_stream_reads_a_set_in_its_order(wrap):
    def decode(item):
        work()
        return wrap(tags(item))

    compared(loader_of(lambda _: (repr(decode(item)) for item in range(60))))


def test_a_stream_whose_sets_keep_their_order_is_guessed():
    def decode(item):
        work()
        return {item % 3, 5}

    assert compared(loader_of(lambda _: (repr(decode(item)) for item in range(60)))).guessed > 30


@pytest.mark.parametrize("kind", ["dict", "functools"])
def test_a_set_that_loading_remembers_keeps_its_order(kind):
    def make():
        known, remembered = {}, functools.cache(tags)
        if kind == "functools":
            return DataLoader(Samples(lambda item: repr(remembered(item))), 2)
        return DataLoader(Samples(lambda item: repr(known.get(item) or known.setdefault(item, tags(item)))), 2)

    compared(make, lambda loader: [list(loader), list(loader), [loader.dataset[item] for item in range(40)]])


@pytest.mark.parametrize("kept", ["function", "samples"])
def test_a_cached_set_keeps_its_order(kept):
    read = autotune.cached(tags) if kept == "function" else autotune.cached(Samples(tags), ram_gb=0.01).__getitem__
    with pytest.warns(UserWarning, match="set would have another order"):
        assert [list(read(item % 9)) for item in range(27)] == [list(tags(item % 9)) for item in range(27)]


def test_a_stream_follows_the_precision_of_decimal():
    def divide(item):
        work()
        return str(decimal.Decimal(item) / 7)

    def loop(loader):
        with decimal.localcontext() as context:
            return [(batch, setattr(context, "prec", 5 + at // 12)) for at, batch in enumerate(loader)]

    assert compared(loader_of(lambda _: map(divide, range(120))), loop).guessed > 10
