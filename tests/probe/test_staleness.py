import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.profile.model import Profile
from autotune.profile.staleness import warn_if_other_machine

GPU = {"name": "H100", "vram_gb": 85.5}
HERE = {"os": "linux", "wsl": False, "cores": 16, "ram_gb": 128.0, "ram_available_gb": 90, "ranks": 1, "gpus": [GPU]}


def warnings_for(machine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_if_other_machine(Profile(machine=machine), HERE)
    return [" ".join(str(warning.message).split()) for warning in caught]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"os": "windows"}, "windows then, linux now"),
        ({"wsl": True}, "WSL then, linux now"),
        ({"cores": 64}, "64 cores then, 16 now"),
        ({"ranks": 4}, "4 cores a rank then, 16 now"),
        ({"ram_gb": 512}, "512 GB of RAM then, 128 now"),
        ({"gpus": []}, "no GPU then, H100 now"),
        ({"gpus": [{"name": "V100"}]}, "V100 then, H100 now"),
        ({"gpus": [{"vram_gb": 11}]}, "11 GB of VRAM then, 85.5 now"),
    ],
)
def test_a_material_difference_is_named_with_the_remedy(change, words):
    [message] = warnings_for(HERE | change)
    assert words in message
    assert "autotune search" in message


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"cores": 15, "ram_gb": 120},
        {"ram_available_gb": 1},
        {"cores": 32, "ram_gb": 256, "ranks": 2, "gpus": [GPU] * 2},
    ],
)
def test_the_same_share_of_like_hardware_is_silent(change):
    assert warnings_for(HERE | change) == []


ODD = st.sampled_from([None, True, -1, 0, 10**400, float("nan"), float("inf"), [3], [{"name": 3}], {"a": 1}])


@given(st.dictionaries(st.sampled_from(["os", "cores", "ram_gb", "ranks", "gpus"]), ODD))
def test_missing_and_oddly_typed_keys_are_silent(machine):
    assert warnings_for(machine) == []
