"""Real steps on the CPU. The card, its stream and its memory are simulated."""

import sys
import types

import pytest
import torch
from torch import nn

from autotune.job.live.step_watch import StepWatch
from autotune.loading import pinning

PINNED = torch.zeros(300_000)


@pytest.fixture
def card(monkeypatch):
    """A change of dtype stands in for a copy to the card."""
    card = types.SimpleNamespace(capability=8, free_share=0.1, is_idle=True, is_pinned=True, allocates=1, allocated=0)

    def memory_allocated(_):
        card.allocated += card.allocates
        return card.allocated

    monkeypatch.setattr(pinning, "training_cuda_device", lambda: 0)
    monkeypatch.setattr(pinning, "free_vram_share", lambda: card.free_share)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: card.is_pinned)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (card.capability, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _=None: types.SimpleNamespace(query=lambda: card.is_idle))
    monkeypatch.setattr(torch.cuda, "memory_allocated", memory_allocated)
    return card


def watched(step):
    watch = StepWatch()
    for _ in range(8):
        watch.begin()
        step()
        watch.end()
    assert (watch.is_done, sys.getprofile()) == (True, None)
    return watch.findings()


def kinds(step):
    return [finding.kind for finding in watched(step)]


def step_of(layer, dtype=torch.float32, autocast=False):
    def step():
        with torch.autocast("cpu", enabled=autocast):
            loss = layer(torch.ones(1, 2, 2, dtype=dtype)).float().sum()
        loss.backward()

    return step


@pytest.mark.parametrize(
    ("step", "capability", "expected"),
    [
        (step_of(nn.Linear(2, 2)), 8, ["float32_without_tf32"]),
        (step_of(nn.Linear(2, 2)), 7, ["float32_without_autocast"]),
        (step_of(nn.Linear(2, 2)), 6, []),
        (step_of(nn.Conv1d(2, 2, 1)), 9, ["float32_without_autocast"]),  # convolutions use TF32 unasked
        (step_of(nn.Linear(2, 2), autocast=True), 8, []),
        (step_of(nn.Linear(2, 2).bfloat16(), torch.bfloat16), 8, []),
        (step_of(nn.Linear(2, 2).double(), torch.double), 8, []),
        (step_of(nn.LayerNorm(2)), 8, []),
        (lambda: None, 8, []),
    ],
)
def test_precision_is_judged_by_the_products_that_ran_and_by_the_card(card, step, capability, expected):
    card.capability = capability
    assert kinds(step) == expected


def test_tf32_that_is_on_is_not_advised(card):
    torch.set_float32_matmul_precision("high")
    try:
        assert kinds(step_of(nn.Linear(2, 2))) == ["float32_without_autocast"]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_copy_from_pinned_memory_that_always_leaves_the_stream_idle_is_named_by_its_line(card):
    (finding,), line = watched(lambda: PINNED.to(torch.half)), sys._getframe().f_lineno
    assert f"test_step_watch.py:{line} blocks" in finding.cause


@pytest.mark.parametrize("unlike", ["is_idle", "is_pinned", "allocates"])
def test_any_other_copy_is_not(card, unlike):
    setattr(card, unlike, False)
    assert kinds(lambda: PINNED.to(torch.half)) == []


def test_room_in_vram_is_given_as_the_peak(card):
    card.free_share = 0.7
    assert [finding.cause for finding in watched(lambda: None)] == ["VRAM peaked at 30%"]


def test_a_compiled_step_is_compiled_as_without_us_and_its_precision_is_unknown(card):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    assert kinds(step_of(torch.compile(nn.Linear(2, 2), backend=backend, fullgraph=True))) == []
    assert len(graphs) == 1


def test_an_error_of_ours_stays_out_of_the_step(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", None)
    assert kinds(step_of(nn.Linear(2, 2))) == []


def test_the_users_profiler_keeps_its_place(card):
    watch = StepWatch()
    sys.setprofile(theirs := lambda *_: None)
    try:
        watch.begin()
        watch.end()
        assert sys.getprofile() is theirs
    finally:
        sys.setprofile(None)


def test_without_cuda_it_neither_looks_nor_advises():
    assert kinds(step_of(nn.Linear(2, 2))) == []
