"""Wrappers for the libraries that save from native code, which raises no audit event."""

import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from autotune.imports import when_imported
from autotune.patches import before_saving, precede
from autotune.search.guard.calls import Call
from autotune.search.guard.judge import Judge
from autotune.search.guard.places import called_from, resolve

_HUB_CHANGES = ("create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder")
_MODEL_KEYS = {"weight", "bias", "param_groups", "state_dict", "optimizer", "global_step", "epoch"}


def path_in(file: Any) -> str | None:
    """Return the resolved path if `file` is a name, and None for a buffer or an open file."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    return resolve(file)


def watch(judge: Judge) -> None:
    def save(file: Any, *, holds_model: bool) -> None:
        if path := path_in(file):
            judge.check(Call("save model" if holds_model else "save data", path))

    def torch_save(file: Any, content: Any, is_script: bool) -> None:
        save(file, holds_model=is_script or _holds_model(content) or called_from("torch.package", "torch.export"))

    def write(file: Any) -> None:
        if path := path_in(file):
            judge.check(Call("open", path))

    def safetensors_save(tensor_dict: Any = None, filename: Any = None, *_: Any, **__: Any) -> None:
        save(filename, holds_model=_holds_model(tensor_dict))

    def wrap_images(image: ModuleType) -> None:
        precede(image, "write_file", lambda filename, *_, **__: write(filename))

    def wrap_tokenizers(tokenizers: ModuleType) -> None:
        precede(tokenizers.Tokenizer, "save", lambda _self, path, *_, **__: write(path))

    def wrap_hub(hub: ModuleType) -> None:
        # The module's functions are methods bound at import, so they are wrapped apart from the class.
        for name in _HUB_CHANGES:
            for owner in (hub.HfApi, hub):
                precede(owner, name, lambda *_, **__: judge.stop("upload to the Hugging Face Hub"))

    before_saving(torch_save)
    when_imported("safetensors", lambda module: precede(module, "serialize_file", safetensors_save))
    when_imported("torchvision.io.image", wrap_images)
    when_imported("tokenizers", wrap_tokenizers)
    when_imported("huggingface_hub.hf_api", wrap_hub)


def _holds_model(content: Any, depth: int = 3) -> bool:
    """Tell weights and optimizer state from a dataset cache, whatever the file is called."""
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
