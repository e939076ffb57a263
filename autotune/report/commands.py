"""What to type next, quoted so that it can be pasted."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.errors import AutotuneError
from autotune.export.from_command import config_of, trainer_of
from autotune.export.known.frameworks import PYTORCH
from autotune.export.snippet import snippet_for
from autotune.profile import unvalidated
from autotune.profile.model import Profile

_PLAIN_ON_WINDOWS = re.compile(r"[\w.:/\\=+-]+")


def next_steps(
    workload: Mapping[str, Any], path: str, loader: Mapping[str, Any] | None = None
) -> tuple[tuple[str, str], ...]:
    """Return pairs of a purpose and the line that serves it."""
    argument = as_argument(path)
    command = workload.get("command")
    if isinstance(command, list | tuple) and command and all(map(_is_argument, command)):
        run = ["autotune", "run", "--profile", argument, "--", *map(str, command)]
        use = ("Train with this profile:", shell_line(run))
    else:
        use = ("In your training script:", f"loader = autotune.wrap(loader, {path!r})")
    export = ["autotune", "export", argument]
    if loader and (own := _in_the_trainers_words(workload, loader, export)):
        return use, own
    if trainer := unvalidated.text(workload.get("trainer")):
        export += ["--for", trainer]
    return use, ("Or print the loader settings, to paste:", shell_line(export))


def as_argument(path: str) -> str:
    """Return `path` in a form that is never taken for an option."""
    if path.startswith("-"):
        return os.path.join(os.curdir, path)
    return path


def _in_the_trainers_words(
    workload: Mapping[str, Any], loader: Mapping[str, Any], export: list[str]
) -> tuple[str, str] | None:
    try:
        trainer = trainer_of(workload)
    except AutotuneError:  # a profile may name a trainer that this release lacks
        return None
    if trainer is None or trainer is PYTORCH:
        return None
    if trainer.paste_as in ("YAML", "JSON", "TOML"):
        if config := config_of(workload):
            return "Or put the loader settings into its config:", shell_line([*export, "--into", config])
        return None
    snippet = snippet_for(Profile(loader=dict(loader)), "", trainer)
    if not snippet.text:
        return None
    purpose = f"Or, without autotune, {trainer.paste_where[0].lower()}{trainer.paste_where[1:]}"
    if trainer.workers_need_gpu and loader.get("num_workers") and str(workload.get("device")) in ("cpu", "mps"):
        purpose += f" ({trainer.name} ignores it without a GPU)"
    elif snippet.lacking:
        purpose += f" (it cannot take {' or '.join(snippet.lacking)}, so its speed may differ)"
    return f"{purpose}:", snippet.text


def _is_argument(value: Any) -> bool:
    return isinstance(value, str) or bool(unvalidated.text(value))


def shell_line(arguments: Sequence[str], *, windows: bool = os.name == "nt") -> str:
    if windows:
        return " ".join(map(_quote_for_windows, arguments))
    return " ".join(map(_quote_for_posix, arguments))


def _quote_for_posix(argument: str) -> str:
    if unvalidated.visible(argument) == argument:
        return shlex.quote(argument)
    # $'...' spells out a newline or an escape, which must not reach the terminal as it is.
    return "$'" + "".join(map(_spell_out, argument)) + "'"


def _spell_out(char: str) -> str:
    if char in "\\'":
        return "\\" + char
    if unvalidated.visible(char) == char:
        return char
    if "\udc80" <= char <= "\udcff":  # Python's stand-in for a byte that is not UTF-8
        return f"\\{ord(char) - 0xDC00:03o}"
    return "".join(f"\\{byte:03o}" for byte in char.encode(errors="replace"))


def _quote_for_windows(argument: str) -> str:
    if _PLAIN_ON_WINDOWS.fullmatch(argument):
        return argument
    # list2cmdline quotes only for a space, but the shell also acts on & | < > ^, so lend it one.
    quoted = subprocess.list2cmdline([" " + unvalidated.visible(argument)])
    # Programs read "" as they read \", and it keeps the shell inside the quotes.
    return '"' + quoted[2:-1].replace('\\"', '""') + '"'
