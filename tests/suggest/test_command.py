import subprocess
import sys

import pytest

from autotune.errors import AutotuneError
from autotune.profile.destination import refuse_to_replace_other_file
from autotune.profile.file import load_profile


def test_what_is_printed_is_a_profile_that_fits_80_columns(autotune_cli, tmp_path):
    printed = autotune_cli("suggest", "--preset", "H100").stdout
    (tmp_path / "p.yaml").write_text(printed)
    assert load_profile(tmp_path / "p.yaml").evidence["preset"] == "h100"
    assert max(map(len, printed.splitlines())) <= 80


@pytest.mark.parametrize("before", [None, "", "format: 1\n"])
def test_out_writes_a_new_file_and_replaces_an_empty_one_or_a_profile(autotune_cli, tmp_path, before):
    if before is not None:
        (tmp_path / "p.yaml").write_text(before)
    assert autotune_cli("suggest", "--out", "p.yaml").stdout.startswith("Wrote p.yaml")
    assert load_profile(tmp_path / "p.yaml").evidence["measured"] is False


def test_out_leaves_any_other_file_alone(autotune_cli, tmp_path):
    (tmp_path / "train.yaml").write_text("format: 1\nlr: 0.1\n")
    result = autotune_cli("suggest", "--out", "train.yaml")
    assert (result.returncode, result.stdout) == (1, "")
    assert "not a valid profile" in result.stderr
    assert (tmp_path / "train.yaml").read_text() == "format: 1\nlr: 0.1\n"


@pytest.mark.parametrize("ending", ["", "/new/"])
def test_a_folder_is_no_destination(tmp_path, ending):
    with pytest.raises(AutotuneError, match="is a folder"):
        refuse_to_replace_other_file(f"{tmp_path}{ending}")


def test_an_unknown_preset_is_wrong_usage(autotune_cli):
    result = autotune_cli("suggest", "--preset", "h900")
    assert result.returncode == 2
    assert "windows-low-vram" in result.stderr


def test_suggesting_does_not_import_torch():
    script = (
        "import sys; from autotune.cli.suggest import suggest; suggest([], standalone_mode=False);"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")
