"""Pinning and devices on a simulated accelerator; tests/cuda has the real ones."""

import gc
import threading
import warnings
import weakref
from collections import OrderedDict, UserDict, namedtuple

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import AutotuneError, Profile, to_device, wrap
from autotune.handover.batches import tensors_in
from autotune.loading import pinning
from tests.datasets import Numbers, Pair, pipeline


@pytest.fixture
def accelerator(monkeypatch):
    class Simulated:
        free_share = 0.5
        pinned_in = set()  # noqa: RUF012

    def pin_memory(tensor, *_):
        Simulated.pinned_in.add(threading.current_thread())
        copy = tensor.clone()
        copy.pinned = True
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(pinning, "free_vram_share", lambda: Simulated.free_share)
    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    pinning.shared_gate.cache_clear()
    return Simulated


def is_pinned(batch):
    return all(hasattr(tensor, "pinned") for tensor in tensors_in(batch))


class Slotted:
    __slots__ = ("value",)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def containers():
    slotted = Slotted()
    slotted.value = torch.ones(1)
    one = torch.ones(1)
    named = namedtuple("Named", "x")(one)
    return [Pair(Pair([one])), slotted, AttributeDict(x=one), OrderedDict(x=(one,)), UserDict(x=one), named]


@pytest.mark.parametrize("batch", containers(), ids=lambda batch: type(batch).__name__)
def test_every_tensor_is_reached_and_the_original_is_left_alone(accelerator, batch):
    pinned, moved = pinning.pin(batch), to_device(batch, "meta")
    assert type(pinned) is type(moved) is type(batch)
    assert [hasattr(tensor, "pinned") for tensor in tensors_in(pinned)] == [True]
    assert [tensor.device.type for tensor in tensors_in(moved)] == ["meta"]
    assert [(tensor.is_cpu, hasattr(tensor, "pinned")) for tensor in tensors_in(batch)] == [(True, False)]


@pytest.mark.parametrize("view", [lambda whole: whole[1:], torch.Tensor.numpy, lambda whole: Pair(whole.numpy()[::-1])])
def test_a_batch_whose_parts_share_memory_stays_as_it_is(accelerator, view):
    whole = torch.ones(4)
    assert pinning.pin([whole, view(whole)])[0] is whole
    assert is_pinned(pinning.pin([whole, view(whole.clone())]))


def test_none_fields_stay_and_a_batchs_own_method_goes_first(accelerator):
    class Own:
        def pin_memory(self):
            self.did_it = True

    pinned = pinning.pin(Pair(Own()))
    assert pinned.mask is None
    assert pinned.inputs.did_it


@pytest.mark.parametrize("profile", [pipeline(1, pin_memory=True), pipeline(collation_queue_size=1, pin_memory=True)])
def test_every_batch_is_pinned_and_those_loaded_ahead_off_the_training_thread(accelerator, profile):
    batches = iter(wrap(DataLoader(Numbers(), 1, collate_fn=lambda samples: Pair(torch.tensor(samples))), profile))
    assert [is_pinned(next(batches)) for _ in range(3)] == [True] * 3
    accelerator.pinned_in.clear()
    assert [is_pinned(batch) for batch in batches] == [True] * 9
    assert threading.current_thread() not in accelerator.pinned_in


def pinned_on_windows(monkeypatch, **options):
    monkeypatch.setattr(pinning, "vram_can_spill", lambda: True)
    loader = wrap(DataLoader(Numbers(4), 1), Profile(loader={"pin_memory": True}, options=options))
    return [is_pinned(batch) for _ in range(5) for batch in loader]


def test_on_windows_pinning_starts_once_the_first_steps_have_left_vram_free(accelerator, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pinned = pinned_on_windows(monkeypatch)
    assert not any(pinned[:5])
    assert all(pinned[-5:])


def test_on_windows_with_vram_full_it_warns_and_never_pins(accelerator, monkeypatch):
    accelerator.free_share = 0.14
    with pytest.warns(UserWarning, match="only 14% of VRAM"):
        assert not any(pinned_on_windows(monkeypatch))


def test_the_opt_in_lifts_that_rule(accelerator, monkeypatch):
    accelerator.free_share = 0.01
    monkeypatch.setattr(pinning, "vram_can_spill", lambda: True)
    profile = Profile(pipeline={"pin_memory": True}, options={"pin_memory": "allow"})
    assert all(map(is_pinned, wrap(DataLoader(Numbers(), 4), profile)))


@pytest.mark.parametrize("profile", [Profile(), pipeline(2, collation_queue_size=1)], ids=["inline", "workers"])
def test_with_a_device_every_batch_of_every_epoch_arrives_there(profile):
    loader = wrap(DataLoader(Numbers(10), 4), profile, device="meta")
    assert [(batch.device.type, len(batch)) for _ in range(2) for batch in loader] == [
        ("meta", n) for n in (4, 4, 2) * 2
    ]


def test_a_wrong_device_is_named():
    with pytest.raises(AutotuneError, match="'gpu' is not a device"):
        to_device([], "gpu")


def test_moving_a_batch_keeps_neither_copy_alive_until_a_garbage_collection():
    batch = {"image": [torch.zeros(3)]}
    gc.disable()
    try:
        moved = to_device(batch, "meta")
        references = [weakref.ref(each["image"][0]) for each in (batch, moved)]
        del batch, moved
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
