"""Wrappers for the libraries that save from native code, which raises no audit event."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from autotune.imports import when_imported
from autotune.search.guard.places import resolve
from autotune.search.guard.policy import Policy

_HUB_CHANGES = ("create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder")
_MODEL_KEYS = {"weight", "bias", "param_groups", "state_dict", "optimizer", "global_step", "epoch"}


def precede(owner: Any, name: str, check: Callable[..., None]) -> None:
    """Call `check` with the same arguments before `owner.name`, if this version of the library has it."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def checked(*arguments: Any, **options: Any) -> Any:
        check(*arguments, **options)
        return original(*arguments, **options)

    # Some builds of a native class are immutable; the script must still be able to import it.
    with contextlib.suppress(TypeError):
        setattr(owner, name, checked)


def path_in(file: Any) -> str | None:
    """The resolved path if `file` is a name; None for a buffer or an open file."""
    return resolve(file) if isinstance(file, str | bytes | os.PathLike) else None


def watch(policy: Policy) -> None:
    def save(file: Any, *, holds_model: bool) -> None:
        if path := path_in(file):
            policy.save(path, holds_model=holds_model)

    def write(file: Any) -> None:
        if path := path_in(file):
            policy.write(path)

    def torch_save(obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        save(f, holds_model=_holds_model(obj))

    def script_save(_module: Any, filename: Any = None, *_: Any, **__: Any) -> None:
        save(filename, holds_model=True)

    def archive(_writer: Any, file: Any = None, *_: Any, **__: Any) -> None:
        save(file, holds_model=False)

    def safetensors_save(tensor_dict: Any = None, filename: Any = None, *_: Any, **__: Any) -> None:
        save(filename, holds_model=_holds_model(tensor_dict))

    def wrap_torch_natives(torch: ModuleType) -> None:
        for name in ("ScriptModule", "ScriptFunction"):  # torch is removing TorchScript
            for method in ("save", "_save_for_mobile"):
                precede(getattr(torch._C, name, None), method, script_save)
        precede(torch._C.PyTorchFileWriter, "__init__", archive)  # torch.package and torch.export

    def wrap_images(image: ModuleType) -> None:
        precede(image, "write_file", lambda filename, *_, **__: write(filename))

    def wrap_tokenizers(tokenizers: ModuleType) -> None:
        precede(tokenizers.Tokenizer, "save", lambda _self, path, *_, **__: write(path))

    def wrap_hub(hub: ModuleType) -> None:
        # The module's functions are methods bound at import, so they are wrapped apart from the class.
        for name in _HUB_CHANGES:
            for owner in (hub.HfApi, hub):
                precede(owner, name, lambda *_, **__: policy.stop("upload to the Hugging Face Hub"))

    when_imported("torch.serialization", lambda module: precede(module, "save", torch_save))
    when_imported("torch", wrap_torch_natives)
    when_imported("safetensors", lambda module: precede(module, "serialize_file", safetensors_save))
    when_imported("torchvision.io.image", wrap_images)
    when_imported("tokenizers", wrap_tokenizers)
    when_imported("huggingface_hub.hf_api", wrap_hub)


def _holds_model(content: Any, depth: int = 3) -> bool:
    """Tells weights and optimizer state from a dataset cache, whatever the file is called."""
    modules = sys.modules.get("torch.nn")
    if modules is not None and isinstance(content, modules.Module | modules.Parameter):
        return True
    if depth == 0:
        return False
    if isinstance(content, Mapping):
        if any(isinstance(key, str) and key.rpartition(".")[2] in _MODEL_KEYS for key in content):
            return True
        content = list(content.values())
    return isinstance(content, list | tuple) and any(_holds_model(part, depth - 1) for part in content[:20])
