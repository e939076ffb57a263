from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.probe.gpus import Gpu
from autotune.probe.machine import Machine
from autotune.suggest.choose import suggest_profile
from autotune.suggest.presets import GPU_PRESETS, PRESETS, load_preset
from autotune.units import GB, MB


def card(name, vram_gb):
    return (Gpu(index=0, name=name, vram_bytes=vram_gb and int(vram_gb * GB)),)


LARGE = Machine(
    os="linux",
    start_method="fork",
    cores=128,
    ram_bytes=1000 * GB,
    ram_available_bytes=900 * GB,
    shm_free_bytes=500 * GB,
    gpus=card("NVIDIA H200", 150),
)


def figures(profile):
    return profile.loader["num_workers"], profile.loader["prefetch_factor"], profile.evidence.get("advice_cache_ram_gb")


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gtx1080ti", (4, 2, 40)),
        ("v100", (8, 2, 80)),
        ("a100", (16, 3, 180)),
        ("h100", (12, 2, 172)),
        ("h200", (24, 4, 380)),
        ("windows-low-vram", (0, None, None)),
    ],
)
def test_a_preset_holds_the_published_figures_and_is_never_scaled_up(name, published):
    for profile in (load_preset(name), suggest_profile(LARGE, name)):
        assert figures(profile) == published
        assert (profile.evidence["measured"], profile.loader["pin_memory"], profile.pipeline) == (False, False, None)
        assert ("SAM-RFI" in " ".join(profile.evidence["notes"])) == (name in GPU_PRESETS)


def test_presets_are_picked_by_the_vram_that_their_files_state():
    assert {name: load_preset(name).machine["gpus"][0]["vram_gb"] for name in GPU_PRESETS} == GPU_PRESETS


@pytest.mark.parametrize(
    ("os", "gpus", "preset"),
    [
        ("linux", card("NVIDIA A100-SXM4-40GB", 42.9), "a100"),
        ("linux", card("NVIDIA H100 PCIe", 85.5), "h100"),
        ("linux", card("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10.4), "gtx1080ti"),
        ("linux", card("NVIDIA RTX A1000", 8.6), "gtx1080ti"),
        ("linux", card("NVIDIA L40S", 48.3), "v100"),
        ("linux", card("NVIDIA B200", 192), "h200"),
        ("linux", card(None, None), "gtx1080ti"),
        ("macos", (), "gtx1080ti"),
        ("windows", (), "windows-low-vram"),
        ("windows", card("NVIDIA GeForce RTX 4080", 17.2), "windows-low-vram"),
        ("windows", card("NVIDIA GeForce RTX 5090", 34.2), "v100"),
    ],
)
def test_the_preset_is_picked_by_os_then_model_then_vram(os, gpus, preset):
    assert suggest_profile(replace(LARGE, os=os, gpus=gpus)).evidence["preset"] == preset


@pytest.mark.parametrize(
    ("change", "expected", "words"),
    [
        ({"cores": 8}, (7, 4, 380), "8 cores"),
        ({"cores": 0.5}, (0, None, 380), "0.5 cores"),
        ({"cores": 4, "gpus": ()}, (2, 2, 40), "No NVIDIA GPU"),
        ({"ranks": 8}, (15, 4, 84), "16 cores a rank"),
        ({"ram_available_bytes": 8 * GB}, (4, 4, 6), "8.0 GB of available RAM"),
        ({"ram_available_bytes": 8 * GB, "start_method": "spawn"}, (2, 4, 6), "available RAM"),
        ({"shm_free_bytes": 6 * GB}, (24, 2, 380), "prefetch from 4 to 2"),
        ({"shm_free_bytes": 67 * MB}, (0, None, 380), "--shm-size"),
    ],
)
def test_a_smaller_machine_gets_less_and_is_told_why(change, expected, words):
    profile = suggest_profile(replace(LARGE, **change))
    assert figures(profile) == expected
    assert words in " ".join(profile.evidence["notes"])


@given(
    st.sampled_from([None, *PRESETS]),
    st.floats(0.01, 256),
    st.integers(0, 1000 * GB),
    st.none() | st.integers(0, 20 * GB),
    st.integers(1, 16),
)
def test_any_machine_gets_a_valid_profile_within_its_means(preset, cores, ram_bytes, shm_bytes, ranks):
    machine = replace(LARGE, cores=cores, ram_available_bytes=ram_bytes, shm_free_bytes=shm_bytes, ranks=ranks)
    workers, prefetch, cache_gb = figures(suggest_profile(machine, preset))
    assert workers <= cores / ranks
    assert (cache_gb or 0) * GB * ranks <= 0.75 * ram_bytes + 1
    assert (prefetch is None) == (workers == 0)
    assert shm_bytes is None or workers * (prefetch or 0) * ranks * 100 * MB <= shm_bytes


def test_an_unknown_preset_gets_the_list():
    with pytest.raises(AutotuneError, match="Choose from: gtx1080ti"):
        suggest_profile(LARGE, "h900")
