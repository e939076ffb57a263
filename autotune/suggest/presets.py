"""The profiles that ship with autotune."""

from pathlib import Path

from autotune.errors import AutotuneError
from autotune.profile.file import load_profile
from autotune.profile.model import Profile

# From the smallest card up, with its VRAM in GB. Of two equals the later, with fewer workers, serves other cards.
GPU_PRESETS = {"gtx1080ti": 11, "v100": 32, "a100": 80, "h100": 80, "h200": 141}
WINDOWS_PRESET = "windows-low-vram"
PRESETS = (*GPU_PRESETS, WINDOWS_PRESET)


def load_preset(name: str) -> Profile:
    if name not in PRESETS:
        raise AutotuneError(f"There is no preset {name!r}. Choose from: {', '.join(PRESETS)}.")
    package = Path(__file__).parent
    # A wheel carries them inside this package; a checkout has them at its top.
    folder = package / "profiles"
    if not folder.is_dir():
        folder = package.parents[1] / "profiles"
    return load_profile(folder / f"{name}.yaml")
