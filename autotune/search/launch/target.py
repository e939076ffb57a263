"""What a search runs: a build function or a command."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import autotune
from autotune.errors import AutotuneError
from autotune.hook_environment import find_program, hooked_environment
from autotune.search.guard.places import paths_named_by, resolve
from autotune.search.guard.trackers import TRACKERS_OFF
from autotune.search.launch.unhooked import HOOK_DID_NOT_LOAD, skips_the_hook
from autotune.search.mailbox import Briefing
from autotune.search.workloads.spec import parse_workload

# By path, so that the child runs this very copy of autotune, installed or not.
_LOAD_AND_TRAIN = (
    "import sys; sys.path.append(sys.argv.pop()); from autotune.search.trial.model_loop import main; main()"
)
# Without its fault handler, a Python that crashes in native code prints nothing.
_PYTHON_OPTIONS = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONFAULTHANDLER": "1"}


@dataclass(frozen=True, kw_only=True)
class Target:
    """The command that each launch runs, and what the launch and the file guard are told of it."""

    name: str
    command: Sequence[str]
    briefing: Briefing
    is_command: bool = False
    described: dict[str, Any] = field(default_factory=dict)  # for a profile's `workload`
    named_paths: Sequence[str] = ()
    allowed_paths: Sequence[str] = ()  # that the file guard leaves alone

    def environment(self) -> dict[str, str]:
        return hooked_environment({**os.environ, **_PYTHON_OPTIONS, **TRACKERS_OFF})

    def allowing(self, paths: Iterable[str | os.PathLike[str]]) -> "Target":
        names = [os.path.expanduser(path) for path in paths]
        if "" in names:  # an unset variable, which would otherwise mean the whole working folder
            raise AutotuneError("--allow-write got an empty path. Name a file or a folder.")
        # A link may be replaced as well as written through.
        resolved = [resolve(name, follow=follow) for name in names for follow in (True, False)]
        return replace(self, allowed_paths=list(dict.fromkeys([*self.allowed_paths, *filter(None, resolved)])))


def _model_loop() -> list[str]:
    return [sys.executable, "-c", _LOAD_AND_TRAIN, str(Path(autotune.__file__).parent.parent)]


def model_target(model: str, data: str | None) -> Target:
    spec = parse_workload(model, data)
    described: dict[str, Any] = {"model": spec.model}
    if spec.data:
        described["data"] = str(spec.data)
    if spec.generated_data:
        described["generated_data"] = True
    named = [data or ""]
    if spec.kind == "file":
        named.append(os.path.dirname(spec.target))
    return Target(
        name=spec.name,
        command=_model_loop(),
        briefing=Briefing(model=model, data=data),
        described=described,
        named_paths=paths_named_by(named),
    )


def function_target(build: Callable[[], Any], start_method: str) -> Target:
    import cloudpickle

    if not callable(build):
        raise AutotuneError(f"tune() needs a function that returns (loader, step), not {type(build).__name__}.")
    name = getattr(build, "__name__", "build")
    script = getattr(sys.modules["__main__"], "__file__", None)
    if start_method != "fork" and script and getattr(sys.modules["__main__"], name, None) is build:
        # Spawned workers must be able to import the script's classes, which a copy by value would not allow.
        return model_target(f"{script}:{name}", None)
    try:
        pickled = cloudpickle.dumps(build)
    except Exception as error:  # whatever the captured objects' own pickling raises
        raise AutotuneError(
            f"Cannot send {name} to the trial process: {error}. Create that object inside the function."
        ) from None
    briefing = Briefing(pickled_build=pickled, import_path=tuple(sys.path))
    return Target(name=name.strip("<>"), command=_model_loop(), briefing=briefing)


def _name_of(command: Sequence[str]) -> str:
    if scripts := [word for word in command if word.endswith((".py", ".sh"))]:
        return Path(scripts[0]).stem
    if modules := [command[at + 1] for at, word in enumerate(command[:-1]) if word == "-m"]:
        return modules[-1]
    return Path(command[0]).stem


def command_target(command: Sequence[str], loader: str | None) -> Target:
    program = find_program(command[0])
    if skips_the_hook(command):
        raise AutotuneError(HOOK_DID_NOT_LOAD)
    return Target(
        name=re.sub(r"\W", "_", _name_of(command)),
        command=[program, *command[1:]],
        briefing=Briefing(loader=loader),
        is_command=True,
        described={"command": list(command)},
        named_paths=paths_named_by(command[1:]),
    )
