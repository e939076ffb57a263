import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.probe.visibility import visible_devices

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("0,0", []),
        ("1gpu2", [1]),
        ("GPU-bb,GPU-aa2", [2, 1]),
        ("GPU-bb,GPU-aa,GPU-aa11", [2]),
        ("0,GPU-bb", [0]),
        ("GPU-bb,0", [2]),
        ("MIG-cc,0", ["MIG-cc"]),
    ],
)
def test_the_variable_is_read_as_torch_reads_it(value, expected):
    assert visible_devices(value, UUIDS) == expected


@given(st.lists(st.sampled_from([*UUIDS, "0", "1", "2", "3", "-1", "GPU-"]) | st.text("012 +-x²", max_size=3)))
def test_any_value_selects_distinct_real_devices(entries):
    chosen = visible_devices(",".join(entries), UUIDS)
    assert len(set(chosen)) == len(chosen)
    assert set(chosen) <= {0, 1, 2}
