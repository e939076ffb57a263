"""Reading a command line for the obvious ways in which it changes files, where the kernel does not show them."""

import glob
import os
import re

from autotune.search.guard.calls import APPEND, OVERWRITE, Action, Call
from autotune.search.guard.judge import Judge
from autotune.search.guard.places import resolve
from autotune.search.guard.shell import SEPARATOR, program_name, split

_SHELLS = {"sh", "bash", "zsh", "dash", "cmd"}
_PREFIXES = {"sudo", "env", "nohup", "nice", "time", "exec", "command", "then", "do", "else", "{", "!"}
_REMOVERS = {"rm", "rmdir", "unlink", "del", "erase", "rd"}
_COPIERS: dict[str, Action] = {"cp": "copy", "copy": "copy", "mv": "rename", "move": "rename", "ln": "link"}
_WRITERS = {"touch", "tee"}
_FOLDER_MAKERS = {"mkdir", "md"}
_REDIRECTION = re.compile(r"&?>>?[|&]?")
_OPTION_THAT_MOVES_THE_TARGET = re.compile(r"-[a-zA-Z]*[tTlb]|--(target|no-target|link|backup)")
# What these would change cannot be worked out from their arguments. A pattern limits that to some uses.
_OPAQUE = {
    **dict.fromkeys(("rsync", "scp", "shred", "truncate", "chmod", "chown", "xcopy", "robocopy", "ren"), ""),
    "dd": r" of=(?!/dev/null)",
    "sed": r" (-[a-zA-Z]*i|--in-place)",
    "find": r" (-delete|-exec(dir)? (rm|mv|cp)\b)",
    "xargs": r" (rm|mv|cp)\b",
    "tar": r"^ (-?[a-zA-Z]*[xc]|--extract|--create)",
    "unzip": r"^(?!.* -[lpt]\b)",
    "git": r"^( -C \S+)? (add|checkout|clean|commit|pull|reset|restore|rm|stash|switch)\b",
}


def check_changes(judge: Judge, command: str | list[str], cwd: str) -> None:
    """Judge a line for the shell, or a program and its arguments."""
    if not isinstance(command, str):
        _check_program(judge, command, cwd)
        return
    words: list[str] = []
    tokens = iter([*split(command), ";"])
    for token in tokens:
        if _REDIRECTION.fullmatch(token):
            target = next(tokens)
            if words and words[-1] in ("1", "2"):
                words.pop()
            if not (token.endswith("&") and (target.isdigit() or target == "-")):
                _check_writes(judge, _paths(judge, [target], cwd, command), appending=">>" in token)
        elif SEPARATOR.fullmatch(token):
            if words == ["cd"]:
                cwd = _expand("~")
            elif words[:1] == ["cd"]:
                cwd = os.path.join(cwd, _expand(words[-1]))
            _check_program(judge, words, cwd)
            words = []
        else:
            words.append(token)


def _check_program(judge: Judge, words: list[str], cwd: str) -> None:
    while words and (words[0] in _PREFIXES or re.match(r"\w+=", words[0])):
        words = words[1:]
    if not words:
        return
    program, arguments, line = program_name(words[0]), words[1:], " ".join(words)
    options = list(filter(_is_option, arguments))
    operands = [word for word in arguments if word not in options]
    if program in _SHELLS:
        check_changes(judge, _script_of(program, arguments), cwd)
    elif program in _OPAQUE and re.search(_OPAQUE[program], " " + " ".join(arguments)):
        judge.stop(f"run `{line}`")
    elif program in _COPIERS:
        if any(map(_OPTION_THAT_MOVES_THE_TARGET.match, options)):
            judge.stop(f"run `{line}`")
        _check_copies(judge, _COPIERS[program], _paths(judge, operands, cwd, line))
    elif program in _WRITERS:
        _check_writes(judge, _paths(judge, operands, cwd, line), appending="-a" in options)
    elif program in _FOLDER_MAKERS:
        for path in _paths(judge, operands, cwd, line):
            judge.check(Call("mkdir with parents", path))
    elif program in _REMOVERS:
        for path in _paths(judge, operands, cwd, line):
            judge.check(Call("remove tree" if os.path.isdir(path) else "remove", path))


def _is_option(word: str) -> bool:
    return word.startswith("-") or (os.name == "nt" and bool(re.fullmatch(r"/\w", word)))


def _script_of(shell: str, arguments: list[str]) -> str:
    for index, argument in enumerate(arguments[:-1]):
        if re.fullmatch(r"-[a-z]*c|/[cC]", argument):
            if shell == "cmd":
                return " ".join(arguments[index + 1 :])
            return arguments[index + 1]
    return ""


def _check_writes(judge: Judge, paths: list[str], *, appending: bool) -> None:
    for path in paths:
        judge.check(Call("open", os.path.realpath(path), flags=APPEND if appending else OVERWRITE))


def _check_copies(judge: Judge, action: Action, paths: list[str]) -> None:
    for source in paths[:-1]:
        target = paths[-1]
        if judge.will_be_folder(target):
            target = os.path.join(os.path.realpath(target), os.path.basename(source))
        judge.check(Call(action, target, source))


def _paths(judge: Judge, words: list[str], cwd: str, line: str) -> list[str]:
    paths: list[str] = []
    for word in words:
        if word == os.devnull or word.lower() == "nul":
            continue
        pattern = os.path.join(cwd, _expand(word))
        if re.search(r"[$`{]", pattern):
            judge.stop(f"run `{line}`")  # only the shell knows what it names
        matches = [pattern]
        if not os.path.lexists(pattern):
            matches = sorted(glob.glob(pattern)) or matches
        paths += filter(None, (resolve(match, follow=False) for match in matches))
    return paths


def _expand(word: str) -> str:
    return os.path.expanduser(os.path.expandvars(word))
