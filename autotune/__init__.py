"""Find the fastest safe DataLoader settings by timing real training steps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.cache.caches import cached
    from autotune.errors import AutotuneError
    from autotune.job.wrap import wrap
    from autotune.loading.device import to_device
    from autotune.profile.file import load_profile
    from autotune.profile.model import Profile
    from autotune.search.tuning import tune

__version__ = "0.1.0"
__all__ = ["AutotuneError", "Profile", "cached", "load_profile", "to_device", "tune", "wrap"]

# Loaded on first use, so that `import autotune` costs neither torch nor Optuna.
_HOMES = {
    "AutotuneError": "errors",
    "Profile": "profile.model",
    "cached": "cache.caches",
    "load_profile": "profile.file",
    "to_device": "loading.device",
    "tune": "search.tuning",
    "wrap": "job.wrap",
}
_NEED_TORCH = ("cached", "to_device", "wrap")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    if name in _NEED_TORCH:
        import_module("torch")  # under `autotune run` this imports our modules, so none may be half imported
    return getattr(import_module(f"autotune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
