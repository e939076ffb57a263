"""Every change that autotune makes to torch, and the means to patch other libraries. Each waits for its module."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from autotune.imports import when_imported

# Gets the function that it stands in for, and then that function's arguments.
Wrapper = Callable[..., Any]
_LOADERS = "torch.utils.data.dataloader"


def routed(wrapper: Wrapper, original: Callable[..., Any]) -> Callable[..., Any]:
    """Python empties our modules as it exits, while a `__del__` of the job's may still have a file to write."""
    is_finalizing = sys.is_finalizing

    def surrounded(*arguments: Any, **options: Any) -> Any:
        if is_finalizing():
            return original(*arguments, **options)
        return wrapper(original, *arguments, **options)

    return surrounded


def surround(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Route `owner.name` through `wrapper`, if this version of the library has it."""
    if (original := getattr(owner, name, None)) is None:
        return

    with contextlib.suppress(TypeError):  # some builds of a native class are immutable
        setattr(owner, name, functools.wraps(original)(routed(wrapper, original)))


def surround_in_place(owner: Any, name: str, wrapper: Wrapper) -> None:
    """The function stays the same object, so that code which already holds it is routed too, and can pickle it."""
    function = getattr(owner, name, None)
    if type(function) is not types.FunctionType or function.__closure__:
        surround(owner, name, wrapper)
        return
    original = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__

    def surrounded(*arguments: Any, _autotune: Any, **options: Any) -> Any:
        return _autotune(*arguments, **options)

    vars(function)["__wrapped__"] = original
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_autotune": routed(wrapper, original)}
    function.__code__ = surrounded.__code__


def restore_in_place(function: types.FunctionType) -> None:
    """Undo `surround_in_place`."""
    original = vars(function)["__wrapped__"]
    function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__


def precede(owner: Any, name: str, check: Callable[..., object]) -> None:
    """Call `check` with the same arguments before `owner.name`."""

    def checked(original: Any, /, *arguments: Any, **options: Any) -> Any:
        check(*arguments, **options)
        return original(*arguments, **options)

    surround(owner, name, checked)


def _follow(owner: Any, notice: Callable[..., object]) -> None:
    def construct(original: Any, made: Any, /, *arguments: Any, **options: Any) -> None:
        original(made, *arguments, **options)
        notice(made, *arguments, *options.values())

    surround(owner, "__init__", construct)


def after_loader_is_made(notice: Callable[[Any], object]) -> None:
    when_imported(_LOADERS, lambda module: _follow(module.DataLoader, lambda loader, *_: notice(loader)))


def after_torch_makes_an_iterator(notice: Callable[[Any, Any], object]) -> None:
    """`notice(iterator, loader)`. This is all that shows of a loader that bypasses DataLoader's methods."""
    when_imported(_LOADERS, lambda module: _follow(module._BaseDataLoaderIter, notice))


def around_iter(wrapper: Wrapper) -> None:
    """`iter(loader)`, which hands out the same iterator again if workers persist."""
    when_imported(_LOADERS, lambda module: surround(module.DataLoader, "__iter__", wrapper))


def around_new_iterator(wrapper: Wrapper) -> None:
    """Some subclasses come here without passing `__iter__`."""
    when_imported(_LOADERS, lambda module: surround(module.DataLoader, "_get_iterator", wrapper))


def around_next(wrapper: Wrapper) -> None:
    """Of torch's iterators and of ours."""
    when_imported(_LOADERS, lambda module: surround(module._BaseDataLoaderIter, "__next__", wrapper))


def before_backward(notice: Callable[[], object]) -> None:
    def patch(torch: Any) -> None:
        precede(torch.autograd, "backward", lambda *_, **__: told[0]())

    # A compiled step would trace the notice once, and never call it again.
    def keep_out_of_tracing(dynamo: Any) -> None:
        told[0] = dynamo.disable(notice)

    told = [notice]
    when_imported("torch", patch)
    when_imported("torch._dynamo", keep_out_of_tracing)


def before_saving(notice: Callable[[Any, Any, bool], object]) -> None:
    """`notice(file, content, is_script)`, for saves from native code, which raise no audit event."""

    def on_save(obj: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        notice(f, obj, False)

    def patch_natives(torch: Any) -> None:
        for name in ("ScriptModule", "ScriptFunction"):  # torch is removing TorchScript
            for method in ("save", "_save_for_mobile"):
                kind = getattr(torch._C, name, None)
                precede(kind, method, lambda _self, filename=None, *_, **__: notice(filename, None, True))
        # torch.package and torch.export
        precede(torch._C.PyTorchFileWriter, "__init__", lambda _self, file=None, *_, **__: notice(file, None, False))

    when_imported("torch.serialization", lambda module: precede(module, "save", on_save))
    when_imported("torch", patch_natives)


def set_worker_info(info: Any) -> None:
    """What `get_worker_info()` answers in this process."""
    when_imported("torch.utils.data._utils.worker", lambda module: setattr(module, "_worker_info", info))


def around_default_stacking(wrapper: Wrapper) -> None:
    """How `default_collate` joins tensors, unless the user has put in a way of their own."""

    def patch(collate: Any) -> None:
        if collate.default_collate_fn_map.get(collate.torch.Tensor) is collate.collate_tensor_fn:
            collate.default_collate_fn_map[collate.torch.Tensor] = functools.partial(wrapper, collate.collate_tensor_fn)

    when_imported("torch.utils.data._utils.collate", patch)
