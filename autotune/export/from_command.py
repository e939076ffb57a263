"""Which trainer a profile's command runs, and how that command takes loader settings."""

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from autotune.export.catalog import find_trainer
from autotune.export.description import Trainer
from autotune.export.key_names import is_for_other_work, is_plain, setting_of
from autotune.export.known.diffusion import MUSUBI_TUNER, SD_SCRIPTS
from autotune.export.known.frameworks import LIGHTNING_CLI, MMENGINE
from autotune.export.known.language import AXOLOTL, HF_TRAINER, LLAMA_FACTORY, TORCHTITAN, TRL
from autotune.export.known.vision import TIMM, ULTRALYTICS

_ADD = "Add this to the training command"
_CONFIGS = (".yaml", ".yml", ".json", ".toml")
_MOST_SCRIPT_BYTES = 1_000_000
_DECLARED_OPTION = re.compile(r"""(?:add_argument|option)\(\s*["'](-[\w.-]+)["'](?:\s*,\s*["'](-[\w.-]+)["'])?""")
_TIMM_OPTIONS = {"--sched", "--aa", "--reprob", "--smoothing", "--no-prefetcher", "--pin-mem", "--data-dir", "--opt"}
_HF_OPTIONS = {"--per-device-train-batch-size", "--do-train", "--num-train-epochs", "--model-name-or-path"}


def trainer_of(workload: Mapping[str, Any]) -> Trainer | None:
    """Return a description whose text to paste suits the command as it was typed, or None if nothing tells."""
    found = _from_command(workload)
    if not (name := workload.get("trainer")):
        return found
    asked = find_trainer(str(name))
    # A search for one trainer names it, and the command may still say how that one takes its settings.
    if found and found.name == asked.name:
        return found
    return asked


def _from_command(workload: Mapping[str, Any]) -> Trainer | None:
    words = words_of_command(workload)
    at = next((at for at, word in enumerate(words) if word.endswith(".py")), None)
    programs, arguments, source = words, words, ""
    if at is not None:
        programs, arguments, source = words[: at + 1], words[at + 1 :], _source_of(words[at])
    made_in = PureWindowsPath(str(workload.get("loader"))).parts
    return (
        _by_program(programs, arguments)
        or _by_options(words, arguments, source, made_in)
        or _by_its_own_option(arguments, source, is_script=at is not None)
        or _by_library(source, made_in)
    )


def words_of_command(workload: Mapping[str, Any]) -> list[str]:
    command = workload.get("command")
    if not isinstance(command, list | tuple):
        return []
    words = [str(word) for word in command]
    if len(words) == 3 and Path(words[0]).name in ("sh", "bash", "zsh") and words[1].endswith("c"):
        try:
            return shlex.split(words[2])
        except ValueError:
            return []
    return words


def config_of(workload: Mapping[str, Any]) -> str | None:
    """Return the config file that the command names, if it names only one."""
    files = {word.rpartition("=")[2] for word in words_of_command(workload) if word.endswith(_CONFIGS)}
    if len(files) != 1:
        return None
    return files.pop()


def _source_of(script: str) -> str:
    with contextlib.suppress(OSError, ValueError):  # a profile is also read far from its script
        path = Path(script)
        if path.is_file() and path.stat().st_size < _MOST_SCRIPT_BYTES:
            return path.read_text(encoding="utf-8", errors="replace")
    return ""


def _by_program(words: Sequence[str], arguments: Sequence[str]) -> Trainer | None:
    # A program or a module may follow a launcher, but not an option whose value it would be.
    named = [word for before, word in pairwise(["", *words]) if not before.startswith("--")]
    programs = {PureWindowsPath(word).name.partition(".")[0] for word in named if not word.endswith((".py", *_CONFIGS))}
    if programs & {"yolo", "ultralytics"}:
        return ULTRALYTICS
    if "trl" in programs:
        return TRL
    if programs & {"llamafactory-cli", "llamafactory", "lmf"}:
        has_file = any(word.endswith(_CONFIGS) for word in arguments)
        return replace(LLAMA_FACTORY, paste_as="overrides" if has_file else "flags", paste_where=_ADD)
    if "axolotl" in programs:
        return AXOLOTL
    if "torchtitan" in programs:
        return TORCHTITAN
    if "mim" in programs:
        return _mmengine(arguments)
    return None


def _by_options(words: Sequence[str], arguments: Sequence[str], source: str, made_in: Sequence[str]) -> Trainer | None:
    options = {word.partition("=")[0].replace("_", "-") for word in arguments if word.startswith("-")}
    declared = {name for pair in _DECLARED_OPTION.findall(source) for name in pair}
    # OpenMMLab's tools take a Python config as their first argument. Where the script can be read, it decides.
    takes_config = any(
        script.endswith((".py", ".sh")) and config.endswith(".py") and ("config" in config or "mmengine" in made_in)
        for script, config in pairwise(words)
    )
    if "--cfg-options" in options | declared or (takes_config and not declared):
        return _mmengine(arguments)
    if "--network-module" in options or any(word.endswith("train_network.py") for word in words):
        kohya = MUSUBI_TUNER if "--dit" in options else SD_SCRIPTS
        return replace(kohya, paste_as="switches", paste_where=_ADD)
    if {"-j", "--pin-mem"} <= declared or (len(options & _TIMM_OPTIONS) >= 2 and not declared):
        keys = {"num_workers": "-j", "pin_memory": "--pin-mem"}
        return replace(TIMM, keys=keys, paste_as="switches", paste_where=_ADD)
    if re.search(r"\b(HfArgumentParser|TrlParser)\(", source) or (options & _HF_OPTIONS and not source):
        # Given one file and nothing else, the example scripts read only that.
        if len(arguments) == 1 and arguments[0].endswith(_CONFIGS):
            return replace(HF_TRAINER, paste_as="YAML")
        return HF_TRAINER
    return None


def _mmengine(arguments: Sequence[str]) -> Trainer:
    if "--cfg-options" in arguments:  # a second one would replace the first
        return replace(MMENGINE, paste_after="", paste_where="Add this to the command's --cfg-options")
    return MMENGINE


def _by_its_own_option(arguments: Sequence[str], source: str, *, is_script: bool) -> Trainer | None:
    """Return a description of any program that was given a worker count, or whose script declares an option for one."""
    given = {word.partition("=")[0] for word in arguments if word.startswith("-") or "=" in word}
    names = set(filter(_counts_workers, given))
    if not names:
        declared = (pair for pair in _DECLARED_OPTION.findall(source) if any(map(_counts_workers, pair)))
        names = {next((name for name in pair if name in given), pair[0]) for pair in declared}
    if not names and is_script and not source and "-j" in given:
        names = {"-j"}
    if len(names) != 1:
        return None
    [name] = names
    style: Literal["flags", "overrides"] = "flags" if name.startswith("-") else "overrides"
    return Trainer(name="your command", keys={"num_workers": name}, paste_as=style, paste_where=_ADD)


def _counts_workers(option: str) -> bool:
    if not re.fullmatch(r"[\w.+-]+", option):  # it is printed for a shell, unquoted
        return False
    *sections, name = option.split(".")
    is_for_data = all(re.search(r"data|loader|train|model|args", section, re.IGNORECASE) for section in sections)
    is_training = not any(map(is_for_other_work, sections))
    # NUM_WORKERS=4 before a command is a variable, which would do nothing after it.
    is_variable = option.isupper() and not sections
    return setting_of(name) == "num_workers" and is_plain(name) and is_for_data and is_training and not is_variable


def _by_library(source: str, made_in: Sequence[str]) -> Trainer | None:
    """Return the library that makes a script's loader, where the script has no DataLoader to give arguments to."""
    if "ultralytics" in made_in or re.search(r"^from ultralytics import .*YOLO", source, re.MULTILINE):
        return replace(ULTRALYTICS, paste_as="python", paste_where="Pass this to `model.train`")
    if "LightningCLI(" in source:
        return LIGHTNING_CLI
    if "DataLoader(" not in source and (arguments := re.search(r"\b(\w*TrainingArguments|SFTConfig)\(", source)):
        return replace(HF_TRAINER, paste_as="python", paste_where=f"Pass these to `{arguments[1]}`")
    return None
