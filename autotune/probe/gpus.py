"""The visible NVIDIA GPUs. Every NVML call goes through `_ask`, and what it cannot tell is None with a reason."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pynvml

from autotune.probe.visibility import visible_devices

_DRIVER_MODELS = {0: "WDDM", 1: "TCC", 2: "MCDM"}
_NO_PERMISSION = 4
# By NVML error code.
_REASONS = {
    3: "not supported on this device or OS",
    _NO_PERMISSION: "no permission to query the GPU",
    6: "the driver knows no such device",
    9: "the NVIDIA driver is not running",
    12: "no NVIDIA driver library was found",
    13: "the driver is too old for this query",
    15: "the GPU has stopped responding",
    18: "the NVIDIA library and kernel driver differ in version; a reboot usually mends that",
}


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One visible GPU, as far as the driver describes it."""

    index: int  # as CUDA numbers it in this process
    name: str | None = None
    uuid: str | None = None
    vram_bytes: int | None = None
    vram_free_bytes: int | None = None
    driver_model: str | None = None  # Windows only: WDDM, TCC or MCDM
    unknown: dict[str, str] = field(default_factory=dict)  # why a field is None


@dataclass(frozen=True, kw_only=True)
class GpuSurvey:
    """All that the driver tells."""

    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    unknown: dict[str, str] = field(default_factory=dict)  # for `gpus` and `driver`
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Answer:
    """The value of one query, or the reason why it has none."""

    value: Any = None
    reason: str | None = None


def survey_gpus() -> GpuSurvey:
    if reason := _ask(pynvml.nvmlInit).reason:
        return GpuSurvey(unknown={"gpus": reason, "driver": reason})
    try:
        driver, count = _ask(pynvml.nvmlSystemGetDriverVersion), _ask(pynvml.nvmlDeviceGetCount)
        gpus, notes = _visible_gpus(count.value or 0)
        unknown = _reasons(driver=driver, gpus=count)
        if not gpus and not notes:
            unknown.setdefault("gpus", "the driver lists no GPU that this process may open")
        return GpuSurvey(gpus=gpus, driver=driver.value, unknown=unknown, notes=notes)
    finally:
        _ask(pynvml.nvmlShutdown)


def _visible_gpus(count: int) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    if not count:
        return (), ()
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    # NVML counts devices that a scheduler has fenced off. CUDA does not number those.
    handles = [handle for handle in handles if handle.reason != _REASONS[_NO_PERMISSION]]
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible_devices(selection, [_ask_about(handle, pynvml.nvmlDeviceGetUUID).value for handle in handles])
    gpus = tuple(_describe(index, _handle_of(device, handles)) for index, device in enumerate(devices))
    if handles and not gpus:
        return (), (f"CUDA_VISIBLE_DEVICES={selection!r} hides every GPU.",)
    names = {_ask_about(handle, pynvml.nvmlDeviceGetName).value for handle in handles} - {None}
    by_uuid = (selection or "").strip().startswith(("GPU-", "MIG-"))
    if len(names) > 1 and not by_uuid and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return gpus, ("CUDA may number these unlike GPUs in another order. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to match.",)
    return gpus, ()


def _handle_of(device: int | str, handles: list[_Answer]) -> _Answer:
    if isinstance(device, int):
        return handles[device]
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, device)


def _describe(index: int, handle: _Answer) -> Gpu:
    memory = _ask_about(handle, pynvml.nvmlDeviceGetMemoryInfo)
    if memory.value and not memory.value.total:
        memory = _Answer(reason="the driver reports no memory of the GPU's own")
    answers = {
        "name": _ask_about(handle, pynvml.nvmlDeviceGetName),
        "uuid": _ask_about(handle, pynvml.nvmlDeviceGetUUID),
        "vram_bytes": _ask_about(memory, lambda info: info.total),
        "vram_free_bytes": _ask_about(memory, lambda info: info.free),
        "driver_model": _ask_about(handle, _driver_model),
    }
    return Gpu(index=index, **{name: answer.value for name, answer in answers.items()}, unknown=_reasons(**answers))


def _driver_model(handle: Any) -> str:
    current, _pending = pynvml.nvmlDeviceGetDriverModel(handle)
    return _DRIVER_MODELS.get(current, f"model {current}")


def _ask_about(earlier: _Answer, query: Callable[[Any], Any]) -> _Answer:
    """Return the answer to a query about an earlier one's value, or the reason why that had none."""
    if earlier.reason:
        return earlier
    return _ask(query, earlier.value)


def _ask(query: Callable[..., Any], *arguments: Any) -> _Answer:
    try:
        value = query(*arguments)
    except pynvml.NVMLError as error:
        return _Answer(reason=_REASONS.get(error.value, f"NVML error {error.value}"))
    except UnicodeDecodeError:
        return _Answer(reason="the driver's answer is not text")
    if isinstance(value, bytes):
        return _Answer(value.decode(errors="replace"))
    return _Answer(value)


def _reasons(**answers: _Answer) -> dict[str, str]:
    return {name: answer.reason for name, answer in answers.items() if answer.reason}
