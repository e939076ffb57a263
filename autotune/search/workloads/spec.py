"""Reading `--model` and `--data`, and refusing what can be known to be wrong without importing torch."""

import os
import re
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from autotune.errors import AutotuneError
from autotune.search.workloads.image_folder import check_image_folder
from autotune.search.workloads.text_file import inspect_text_file

Kind = Literal["file", "module", "demo", "vision", "timm", "hf"]

FORMS = "Use FILE.py:FUNC, MODULE:FUNC, demo, a torchvision or timm name such as resnet18, timm:NAME or hf:NAME."
_MOST_NAME_CHARACTERS = 48
_PREFIXED_EXAMPLES: dict[Kind, str] = {"hf": "distilbert/distilgpt2", "timm": "resnet18.a1_in1k"}


@dataclass(frozen=True)
class WorkloadSpec:
    """What `--model` and `--data` name."""

    model: str  # as the user wrote it, like `data`
    data: str | None
    kind: Kind
    target: str  # a file's absolute path, a module or a model's name
    function: str = ""

    @property
    def generated_data(self) -> bool:
        return self.data is None and not self.function

    @property
    def data_path(self) -> Path | None:
        if self.data is None:
            return None
        return _absolute(self.data)

    @property
    def name(self) -> str:
        """Return a short name that is safe in a file name."""
        last = re.split(r"[/\\]", self.target.rstrip("/\\"))[-1]
        words = {"file": last[: -len(".py")], "module": last.rpartition(".")[2]}.get(self.kind, last)
        if self.function not in ("", "build"):
            words += f"-{self.function}"
        return re.sub(r"[^\w]+", "-", words.lower())[:_MOST_NAME_CHARACTERS].strip("-") or "model"


def parse_workload(model: str, data: str | None) -> WorkloadSpec:
    spec = _classify(model, data)
    if spec.function and data is not None:
        raise AutotuneError(f"--data does not apply to {model}, which builds its own loader. Leave --data out.")
    if spec.kind == "file":
        _check_file(Path(spec.target))
    elif spec.kind == "module":
        _check_module(spec)
    else:
        _check_extra(spec)
        _check_data(spec)
    return spec


def _classify(model: str, data: str | None) -> WorkloadSpec:
    prefix, _, name = model.partition(":")
    for kind, example in _PREFIXED_EXAMPLES.items():
        if prefix == kind != model:
            if not name.strip():
                raise AutotuneError(f"--model {model} lacks a model's name. Write, for example, {kind}:{example}.")
            return WorkloadSpec(model, data, kind, name)
    if model.rstrip(":").lower().endswith(".py") and ".py:" not in model.rstrip(":").lower():
        file = model.rstrip(":")
        raise AutotuneError(
            f"--model {model} names no function. Write {file}:FUNC, where FUNC() returns (loader, step)."
            f" To tune a script as it is, run `autotune search -- python {file}`."
        )
    # The last colon: the first may follow a drive letter.
    place, _, function = model.rpartition(":")
    if function.isidentifier() and place.lower().endswith(".py"):
        return WorkloadSpec(model, data, "file", str(_absolute(place)), function)
    if function.isidentifier() and re.fullmatch(r"[\w-]+(\.[\w-]+)*", place):
        return WorkloadSpec(model, data, "module", place, function)
    if model == "demo":
        return WorkloadSpec(model, data, "demo", model)
    if re.fullmatch(r"\w[\w.-]*", model):
        return WorkloadSpec(model, data, "vision", model)
    hint = FORMS
    if re.fullmatch(r"[\w-]+/[\w.-]+", model):
        hint = f"For a Hugging Face language model, write hf:{model}."
    raise AutotuneError(f"Cannot tell what --model {model!r} names. {hint}")


def _check_file(path: Path) -> None:
    try:
        compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except FileNotFoundError:
        raise AutotuneError(f"There is no file {path}. Check the path in --model.") from None
    except OSError as error:
        raise AutotuneError(f"Cannot read {path} ({error.strerror}). Name a Python file in --model.") from None
    except (SyntaxError, ValueError) as error:
        where = ""
        if line := getattr(error, "lineno", None):
            where = f", line {line}"
        cause = getattr(error, "msg", error)
        raise AutotuneError(f"{path}{where}: {cause}. Correct the file; it must be Python, saved as UTF-8.") from None


def _check_module(spec: WorkloadSpec) -> None:
    # Only the top package: looking deeper would import it, and with it perhaps torch.
    top = spec.target.partition(".")[0]
    if not (_installed(top) or PathFinder.find_spec(top, [os.getcwd()])):
        raise AutotuneError(f"No module named {top!r} is installed or in the current folder. {FORMS}")


def _check_extra(spec: WorkloadSpec) -> None:
    if spec.kind == "demo" or (spec.kind == "vision" and _installed("timm")):
        return
    package = {"vision": "torchvision", "timm": "timm", "hf": "transformers"}[spec.kind]
    if not _installed(package):
        raise AutotuneError(f"--model {spec.model} needs {package}. Install it with: {install_command(spec.kind)}")


def install_command(extra: str) -> str:
    return f'pip install "autotune-dataloader[{extra}]"'


def _check_data(spec: WorkloadSpec) -> None:
    path = spec.data_path
    if path is None:
        return
    wanted, is_wanted = "a folder of images", os.path.isdir(path)
    if spec.kind == "hf":
        wanted, is_wanted = "a text or JSON Lines file", os.path.isfile(path)
    if not spec.data or not os.path.exists(path):
        raise AutotuneError(f"--data {spec.data!r} does not exist or cannot be reached. Name {wanted}.")
    if not is_wanted:
        raise AutotuneError(f"--data {spec.data} is not {wanted}, which is what {spec.model} trains on. Name one.")
    if spec.kind == "hf":
        inspect_text_file(path)
    else:
        check_image_folder(path)


def _installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
