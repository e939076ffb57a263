"""The real command and the real pynvml binding, against a compiled fake of the driver's library."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")

H100, RTX = "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 5090"


def compile_driver(folder, *flags):
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return str(folder)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def probe(driver, autotune_cli):
    def run(table=False, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        flags = [] if table else ["--json"]
        result = autotune_cli("probe", *flags, env={**environment, "LD_LIBRARY_PATH": driver, **variables})
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout if table else json.loads(result.stdout)

    return run


def test_each_gpu_is_described(probe):
    found = probe()
    described = [(gpu["name"], gpu["vram_bytes"], gpu["vram_free_bytes"]) for gpu in found["gpus"]]
    assert described == [(H100, 85e9, 84e9), (RTX, 34e9, 2e9)]
    assert found["driver"] == "580.65"
    assert found["gpus"][0]["unknown"] == {"driver_model": "not supported on this device or OS"}
    assert "CUDA_DEVICE_ORDER" in found["notes"][0]


def test_the_table_shows_gpus_in_80_columns_and_wddm_is_not_taken_for_unknown(probe):
    table = probe(table=True, FAKE_MODEL="0")
    assert all(text in table for text in (RTX, "2.0 GB free of 34.0 GB", "WDDM", "580.65"))
    assert max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize(
    ("selection", "names"), [("1,0", [RTX, H100]), ("GPU-bb", [RTX]), ("MIG-cccc3333", [f"{H100} MIG 1g.10gb"])]
)
def test_cuda_visible_devices_picks_and_renumbers(probe, selection, names):
    found = probe(CUDA_VISIBLE_DEVICES=selection, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert [(gpu["index"], gpu["name"]) for gpu in found["gpus"]] == list(enumerate(names))
    assert found["notes"] == []


def test_hiding_every_gpu_is_said(probe):
    table = probe(table=True, CUDA_VISIBLE_DEVICES="")
    assert "none visible" in table
    assert "hides every GPU" in table


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"FAKE_INIT": "9"}, "not running"), ({"FAKE_INIT": "999"}, "NVML error 999"), ({"FAKE_COUNT": "0"}, "no GPU")],
)
def test_a_driver_that_offers_nothing_gives_the_reason(probe, variables, reason):
    found = probe(**variables)
    assert found["gpus"] == []
    assert reason in found["unknown"]["gpus"]


@pytest.mark.parametrize("variables", [{"FAKE_MEMORY": "3"}, {"FAKE_ZERO_MEMORY": "1"}])
def test_unreported_vram_is_unknown_and_never_zero(probe, variables):
    gpu = probe(**variables)["gpus"][0]
    assert (gpu["name"], gpu["vram_bytes"], gpu["vram_free_bytes"]) == (H100, None, None)
    assert gpu["unknown"]["vram_bytes"]


def test_the_table_gives_a_reason_for_each_failed_query(probe):
    table = probe(table=True, FAKE_FIRST_HANDLE="15", FAKE_GARBLED_NAME="1", FAKE_DRIVER="4")
    assert "GPU 0          unknown (the GPU has stopped responding)" in table
    assert "GPU 1          unknown (the driver's answer is not text)" in table
    assert "Driver         unknown (no permission" in table


def test_a_gpu_that_is_fenced_off_takes_no_number(probe):
    assert [gpu["name"] for gpu in probe(FAKE_FIRST_HANDLE="4", CUDA_VISIBLE_DEVICES="0")["gpus"]] == [RTX]


def test_a_driver_older_than_the_binding_costs_only_the_missing_query(probe, tmp_path):
    gpu = probe(LD_LIBRARY_PATH=compile_driver(tmp_path, "-DOLD_DRIVER"))["gpus"][0]
    assert gpu["vram_bytes"] == 85e9
    assert gpu["unknown"] == {"driver_model": "the driver is too old for this query"}
