"""Need a real GPU; `make gpu-check` runs them and shows what they print."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import Profile, to_device, wrap
from autotune.loading import pinning
from autotune.probe.machine import probe_machine
from tests.datasets import Numbers, Pair, pipeline

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
FLOATS = 4_000_000


class Filled(Numbers):
    def __getitem__(self, index):
        return Pair(torch.full((FLOATS,), float(index)))


def loader(length):
    return DataLoader(Filled(length), batch_size=None, collate_fn=unchanged)


def unchanged(sample):
    return sample


def test_the_probe_sees_the_card_that_torch_sees():
    card = torch.cuda.get_device_properties(0)
    gpu = next(gpu for gpu in probe_machine().gpus if gpu.name == card.name)
    assert gpu.vram_bytes == pytest.approx(card.total_memory, rel=0.05)


@pytest.mark.parametrize("settings", [{}, {"collation_queue_size": 2}, {"workers": 2}], ids=str)
def test_a_dataclass_arrives_pinned(settings):
    profile = Profile(pipeline=pipeline(pin_memory=True, **settings).pipeline, options={"pin_memory": "allow"})
    batches = list(wrap(loader(4), profile))
    assert [(batch.inputs.is_pinned(), batch.mask, float(batch.inputs[-1])) for batch in batches] == [
        (True, None, index) for index in range(4)
    ]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("ahead", [False, True], ids=["to_device", "side stream"])
def test_no_batch_is_overwritten_or_read_early_while_the_device_lags(pinned, ahead):
    batches = wrap(loader(100), pipeline(2, pin_memory=pinned), device="cuda" if ahead else None)
    ranges = []
    for batch in batches:
        values = to_device(batch, "cuda").inputs
        torch.cuda._sleep(20_000_000)
        ranges.append(torch.stack(values.aminmax()))
    assert torch.stack(ranges).tolist() == [[index, index] for index in range(100)]


def test_a_pinned_copy_delivers_the_same_values():
    plain = Pair(torch.rand(25 * FLOATS))
    for name, batch in (("pageable", plain), ("pinned", pinning.pin(plain))):
        to_device(batch, "cuda")
        torch.cuda.synchronize()
        began = time.perf_counter()
        moved = to_device(batch, "cuda")
        torch.cuda.synchronize()
        print(f"\n400 MB to the device, {name}: {1000 * (time.perf_counter() - began):.1f} ms")
        assert torch.equal(moved.inputs.cpu(), plain.inputs)


def test_headroom_remembers_the_peak_and_closes_the_gate():
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    hog = torch.empty(max(1, free_bytes - total_bytes // 10), dtype=torch.uint8, device="cuda")
    del hog
    torch.cuda.empty_cache()
    try:
        print(f"\nVRAM free at the peak: {pinning.free_vram_share():.1%}")
        gate = pinning.HeadroomGate()
        with pytest.warns(UserWarning, match="not pinning"):
            [gate.count_step() for _ in range(20)]
        assert not gate.pin(torch.ones(1)).is_pinned()
    finally:
        torch.cuda.reset_peak_memory_stats()
