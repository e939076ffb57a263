import pytest
from click.testing import CliRunner

from autotune.cli.main import cli
from autotune.profile.model import Profile
from tests.export.lookalikes import LOADER


@pytest.fixture
def export(tmp_path):
    """Run `autotune export` on a profile with the given sections."""

    def run(*arguments, loader=LOADER, **sections):
        path = tmp_path / "my profile.yaml"
        Profile(loader=loader, **sections).save(path)
        return CliRunner().invoke(cli, ["export", str(path), *map(str, arguments)], catch_exceptions=False)

    return run


@pytest.fixture
def config(tmp_path):
    def write(content, suffix=".yaml"):
        path = tmp_path / f"träning 設定{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
