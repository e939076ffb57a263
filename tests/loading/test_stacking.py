"""The default collate function, as a worker of ours runs it."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils import collate, worker

from autotune import wrap
from autotune.dataset.fetching import Fetching
from autotune.handover.buffers import Inbox, Outbox
from autotune.loading.worker import _stack
from tests.datasets import Numbers, assert_same
from tests.guess.forcing import forced, workers
from tests.live.fixtures import new_job  # noqa: F401

SHAPES = [(140_000,), (1, 400, 350), (3, 200, 240), (2, 3, 150, 160), (2, 1, 2, 200, 180), (5,), ()]


class HandOver:
    """Both ends of one worker's buffers, in this process."""

    def __init__(self):
        self.outbox, self.inbox = Outbox(), Inbox()

    def deliver(self, samples, collate_fn=default_collate):
        ours = partial(_stack, SimpleNamespace(is_pooled=True, outbox=self.outbox), collate.collate_tensor_fn)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(collate.default_collate_fn_map, torch.Tensor, ours)
            self.built = Fetching(samples, True, collate_fn, False).start()(range(len(samples)))
        parcel, block = self.outbox.send(self.built, 3)
        return self.inbox.open(parcel, block and (os.dup(block.descriptor) if block.descriptor else block.handle()))


@st.composite
def fields(draw):
    """One field of two samples."""
    shape = draw(st.sampled_from(SHAPES))
    order = draw(st.permutations(range(len(shape))) | st.just((0, *range(2, len(shape)), 1)[: len(shape)]))
    values = torch.rand([shape[one] for one in order]).mul(99).permute([order.index(one) for one in range(len(shape))])
    kinds = draw(st.sampled_from([[torch.uint8] * 2, [torch.float32] * 2, [torch.float16, torch.float32]]))
    return [(values + number).to(kind) for number, kind in enumerate(kinds)]


@settings(max_examples=60)
@given(st.lists(st.lists(fields(), min_size=1, max_size=3), min_size=1, max_size=2), st.booleans())
def test_batches_have_torchs_values_types_and_strides(kinds_of_batch, is_in_worker):
    hand_over, kept = HandOver(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "_worker_info", is_in_worker or None)
        for number, columns in enumerate(kinds_of_batch * 3):
            samples = list(zip(*columns, strict=True))
            batch, expected = hand_over.deliver(samples), default_collate(samples)
            assert [one.stride() for one in batch] == [one.stride() for one in expected]
            assert_same(batch, expected)
            kept += [(batch, expected)] * (number % 3 == 1)
            del batch, hand_over.built
    for batch, expected in kept:
        assert_same(batch, expected)


def is_built_in_place(hand_over, batch):
    batch.fill_(-1)
    return bool((hand_over.built == -1).all())


@pytest.mark.parametrize(("collate_fn", "in_place"), [(default_collate, True), (lambda x: default_collate(x), False)])
def test_only_a_result_that_the_users_code_never_sees_is_built_in_the_buffer(collate_fn, in_place):
    hand_over, samples = HandOver(), [torch.ones(100_000)] * 2
    hand_over.deliver(samples, collate_fn)
    assert is_built_in_place(hand_over, hand_over.deliver(samples, collate_fn)) == in_place


def test_a_buffer_that_the_worker_still_points_into_is_not_filled_again():
    hand_over, kept = HandOver(), []
    for number in range(6):
        hand_over.deliver([torch.full((100_000,), float(number))])
        kept.append(hand_over.built)
    assert [one.unique().tolist() for one in kept] == [[number] for number in range(6)]


class Wide(Numbers):
    def __getitem__(self, index):
        return {"pixels": torch.full((50_000,), float(index)), "label": index, "mask": torch.full((40_000,), index)}


def test_guesses_that_are_built_in_the_buffer_pass_their_checks():
    with forced(workers(2)) as outcome:
        for batch, expected in zip(wrap(DataLoader(Wide(60), 2)), DataLoader(Wide(60), 2), strict=True):
            assert_same(batch, expected)
            batch["pixels"].zero_()
    assert (outcome.findings, outcome.guessed > 20) == ([], True)
