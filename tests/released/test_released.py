"""What a release promised. Add to these lists; never change or remove an entry."""

import inspect

import pytest

import autotune
from autotune.cli.main import cli

TRAINERS = """ai-toolkit axolotl baskerville gigl hf-trainer hydra lightning-cli llama-factory ltx-trainer musubi-tuner
pytorch sam-rfi sd-scripts timm torchtitan trl ultralytics"""
COMMAND_LINES = [
    "probe --json",
    "search --model m --data d --out o --budget 1.5 --json --seed 3 --ram-budget 1GB --threads --cache",
    "search --loader a.py:1 --for timm -- python a.py --flag",
    *(f"search --pin-memory {choice}" for choice in ("auto", "never", "allow")),
    *(f"search --start-method {choice}" for choice in ("fork", "spawn", "forkserver")),
    "show p --html h",
    "run --profile p -- python a.py --flag",
    "run --profile p python a.py --out x",
    "export p --for timm --into c --key num_workers=a.b --key pin_memory=c --dry-run",
    *(f"suggest --out o --preset {name}" for name in ("gtx1080ti", "v100", "a100", "h100", "h200", "windows-low-vram")),
]
# Positional parameters, then the defaults of those that may be left out.
SIGNATURES = {
    "cached": (["dataset"], {"ram_gb": inspect.Parameter.empty}),
    "load_profile": (["path"], {}),
    "to_device": (["batch", "device"], {}),
    "wrap": (["loader", "profile"], {"device": None}),
    "tune": (
        ["build"],
        {"budget": None, "seed": 0, "pin_memory": "auto", "start_method": None, "ram_budget": None}
        | {"threads": False, "cache": False},
    ),
}


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_released_command_line_parses(line):
    name, *arguments = line.split()
    context = cli.get_command(None, name).make_context(name, arguments)
    assert context.args == []


@pytest.mark.parametrize("trainer", TRAINERS.split())
def test_a_released_trainer_name_is_known(trainer):
    context = cli.get_command(None, "search").make_context("search", [])
    [option] = (option for option in context.command.params if "--for" in option.opts)
    assert trainer in [item.value for item in option.shell_complete(context, trainer)]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_function_takes_its_arguments(name):
    positional, keywords = SIGNATURES[name]
    signature = inspect.signature(getattr(autotune, name))
    signature.bind(*positional, **keywords)
    assert list(signature.parameters)[: len(positional)] == positional
    defaults = {key: default for key, default in keywords.items() if default is not inspect.Parameter.empty}
    assert {key: signature.parameters[key].default for key in defaults} == defaults


def test_the_released_classes_keep_their_members(tmp_path):
    sections = {"loader": {"num_workers": 1}, "pipeline": None, "options": {}, "machine": {}, "workload": {}}
    profile = autotune.Profile(**sections, evidence={})
    profile.save(tmp_path / "p.yaml")
    assert autotune.load_profile(tmp_path / "p.yaml").to_dict() == {"format": 1, **sections, "evidence": {}}
    assert issubclass(autotune.AutotuneError, Exception)
    assert {*SIGNATURES, "Profile", "AutotuneError"} <= set(autotune.__all__)
