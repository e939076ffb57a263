import re
from argparse import Namespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from autotune import wrap
from autotune.dataset.fetching import Fetching
from autotune.dataset.gathering import Gatherer, gather
from tests.datasets import assert_same, seeded_epochs
from tests.live.fixtures import new_job  # noqa: F401

ROWS = 6
LOADS = []


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y
        self.fields, self.split = {"x": x, "both": (x, y)}, Namespace(y=y)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Lone(Pairs):
    def __getitem__(self, index):
        return self.x[index]


class Nested(Pairs):
    def __getitem__(self, i):
        """With locals, and one row twice."""
        x = self.fields["x"][i]
        return {"inputs": x, "labels": x, "rest": [self.fields["both"][1][i], (self.split.y[i], i)]}


def gathering(plain):
    return Gatherer(plain).fetch


def layout(batch):
    """Also the bits, and which tensors share memory."""
    leaves = torch.utils._pytree.tree_leaves(batch)
    described = [(one.stride(), one.requires_grad, one.untyped_storage().resizable()) for one in leaves]
    bits = [bytes(one.detach().contiguous().untyped_storage()) for one in leaves]
    return described, bits, len({one.data_ptr() for one in leaves})


def assert_like_torch(dataset, indices, fetch=None):
    plain = Fetching(dataset, True, default_collate, False).start()
    fetch = fetch or gathering(plain)
    try:
        expected = plain(indices)
    except Exception as error:
        with pytest.raises(type(error), match=f"^{re.escape(str(error))}$"):
            fetch(indices)
        return
    assert_same(batch := fetch(indices), expected)
    assert layout(batch) == layout(expected)


@st.composite
def columns(draw, is_usual=True):
    shape = (ROWS, *draw(st.lists(st.integers(is_usual, 3), max_size=3 if is_usual else 4)))
    order = draw(st.permutations(range(len(shape))))
    kinds = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"] + ["u2", "c8"] * (not is_usual)
    values = np.random.default_rng(0).uniform(0, 100, [shape[one] for one in order])
    values = values.astype(draw(st.sampled_from(kinds))).transpose(np.argsort(order))
    forms = [np.asarray, torch.from_numpy, lambda x: torch.from_numpy(x)[:1].expand(shape)]
    forms += [lambda x: x.reshape(ROWS, -1)[:, 0].tolist()] * is_usual
    if not is_usual:
        forms += [np.flip, lambda x: x.astype(">i4"), lambda x: torch.ones(shape, requires_grad=True)]
    return draw(st.sampled_from(forms))(values)


@st.composite
def datasets(draw, is_usual=True):
    x, y = draw(columns(is_usual)), draw(columns(is_usual))
    kinds = [Pairs, Lone, Nested] + [TensorDataset] * (torch.is_tensor(x) and torch.is_tensor(y))
    kinds += [lambda x, _: x] * (not isinstance(x, list))
    dataset = draw(st.sampled_from(kinds))(x, y)
    for form in draw(st.lists(st.sampled_from([list, np.array] + [torch.tensor] * (not is_usual)), max_size=2)):
        dataset = Subset(dataset, form(draw(st.permutations(range(ROWS)))))
    return dataset


@settings(max_examples=200)
@given(datasets(), st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=5))
def test_a_dataset_that_only_indexes_is_gathered_bit_for_bit(dataset, indices):
    assert_like_torch(dataset, indices, lambda ticket: gather(dataset, ticket))


@settings(max_examples=200)
@given(datasets(is_usual=False) | datasets(), st.lists(st.integers(-ROWS - 1, ROWS) | st.just(True), max_size=3))
def test_odd_columns_and_bad_indices_give_torchs_batch_or_error(dataset, indices):
    assert_like_torch(dataset, indices)


class Logs(Pairs):
    def __getitem__(self, index):
        LOADS.append(index)
        return self.x[index]


class Scales(Pairs):
    def __getitem__(self, index):
        return self.x[index] * 2


class Shifts(Pairs):
    def __getitem__(self, index):
        return self.x[index - 1]


class Slices(Pairs):
    def __getitem__(self, index):
        return self.x[index][0], self.x[index].T


class Computes(Pairs):
    @property
    def noisy(self):
        LOADS.append(0)
        return self.x

    def __getitem__(self, index):
        return self.noisy[index]


class ReadsAndDrops(Computes):
    def __getitem__(self, index):
        _ = self.noisy
        return self.x[index]


class Intercepts(Pairs):
    def __getattr__(self, name):
        LOADS.append(name)
        raise AttributeError(name)


class Batches(Pairs):
    def __getitems__(self, indices):
        return [self.y[index] for index in indices]


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * one for one in super().__getitem__(index)]


@pytest.mark.parametrize("kind", [Logs, Scales, Shifts, Slices, Computes, ReadsAndDrops, Intercepts, Batches, Doubled])
@pytest.mark.parametrize("wrapper", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(ROWS))])
def test_any_other_code_runs_exactly_as_often_as_in_the_plain_run(kind, wrapper):
    dataset, seen = wrapper(kind(torch.rand(ROWS, 2, 3), torch.arange(ROWS))), []
    plain = Fetching(dataset, True, default_collate, False).start()
    for way in (lambda fetch: fetch, gathering):
        LOADS.clear()
        seen.append((way(plain)([1, 2]), list(LOADS)))
    assert_same(*seen)


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset, patch: setattr(dataset, "x", -dataset.x),
        lambda dataset, patch: dataset.x.neg_(),
        lambda dataset, patch: dataset.x.requires_grad_(),
        lambda dataset, patch: delattr(dataset, "y"),
        lambda dataset, patch: setattr(dataset, "__class__", Scales),
        lambda dataset, patch: patch.setattr(Pairs, "__getitem__", Lone.__getitem__),
        lambda dataset, patch: patch.setattr(Pairs, "x", property(lambda self: self.y), raising=False),
        lambda dataset, patch: patch.setitem(default_collate_fn_map, tuple, lambda batch, **_: batch[0][0].clone()),
    ],
)
def test_what_the_loop_changes_shows_in_the_next_batch(change, monkeypatch):
    dataset = Pairs(torch.rand(ROWS, 2), torch.arange(ROWS))
    fetch = gathering(Fetching(dataset, True, default_collate, False).start())
    fetch([0, 1])
    change(dataset, monkeypatch)
    assert_like_torch(dataset, [2, 3], fetch)


def test_the_users_collate_function_and_unbatched_indices_are_left_to_torch():
    dataset = TensorDataset(torch.arange(ROWS))
    assert gathering(Fetching(dataset, True, len, False).start())([1, 2]) == 2
    plain = Fetching(Lone([[1, 2], [3, 4]], None), False, default_collate, False).start()
    assert_same(gathering(plain)(1), plain(1))


@pytest.mark.parametrize("watch", [False, True])
def test_a_job_gathers_unless_it_is_only_watched(new_job, monkeypatch, watch):  # noqa: F811
    def loader():
        return DataLoader(TensorDataset(torch.arange(400.0).view(200, 2), torch.arange(200)), 2, shuffle=True)

    gathered = []
    monkeypatch.setattr("autotune.dataset.gathering.gather", lambda *what: gathered.append(1) or gather(*what))
    monkeypatch.setattr("autotune.job.live.tuner.LiveTuner._conclude", lambda _: None)
    new_job(watch=watch)
    assert_same(seeded_epochs(wrap(loader())), seeded_epochs(loader()))
    assert len(gathered) == (0 if watch else 298)  # the first two batches are the plain run's
