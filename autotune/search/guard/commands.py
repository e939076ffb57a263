"""Reading a command line for the obvious ways in which it changes files."""

import glob
import os
import re
import shlex
from collections.abc import Iterable

from autotune.search.guard.places import resolve
from autotune.search.guard.policy import Policy

_SHELLS = {"sh", "bash", "zsh", "dash", "cmd"}
_PREFIXES = {"sudo", "env", "nohup", "nice", "time", "exec", "command", "then", "do", "else", "{", "!"}
_REMOVERS = {"rm", "rmdir", "unlink", "del", "erase", "rd"}
_COPIERS = {"cp", "copy", "mv", "move", "ln"}
_WRITERS = {"touch", "tee"}
_FOLDER_MAKERS = {"mkdir", "md"}
_SEPARATOR = re.compile(r"[;&|()\n]+")
# What these would change cannot be worked out from their arguments. A pattern limits that to some uses.
_OPAQUE = {
    **dict.fromkeys(("rsync", "scp", "shred", "truncate", "chmod", "chown", "xcopy", "robocopy", "ren"), ""),
    "dd": r" of=(?!/dev/null)",
    "sed": r" (-[a-zA-Z]*i|--in-place)",
    "find": r" (-delete|-exec(dir)? (rm|mv|cp)\b)",
    "xargs": r" (rm|mv|cp)\b",
    "tar": r"^ (-?[a-zA-Z]*[xc]|--extract|--create)",
    "unzip": r"^(?!.* -[lpt]\b)",
    "git": r"^( -C \S+)? (add|checkout|clean|commit|pull|push|reset|restore|rm|stash|switch)\b",
    "aws": r" s3 (cp|mv|rm|sync)\b",
    "gsutil": r" (cp|mv|rm|rsync)\b",
}
# Changes that the kernel does not show, because they happen on another machine.
_UPLOADS = r"\b(aws .*s3 (cp|mv|rm|sync)|gsutil .*(cp|mv|rm|rsync)|git( -C \S+)? push|scp|rsync .*\S:)(\s|\b|/)"


def check_command(policy: Policy, command: str | list[str], cwd: str) -> None:
    """`command` is a line for the shell, or a program and its arguments."""
    if not isinstance(command, str):
        _check_program(policy, command, cwd)
        return
    words: list[str] = []
    tokens = iter([*_tokens(command), ";"])
    for token in tokens:
        if re.fullmatch(r"&?>>?[|&]?", token):
            target = next(tokens)
            if words and words[-1] in ("1", "2"):
                words.pop()
            if not (token.endswith("&") and (target.isdigit() or target == "-")):
                for path in _paths(policy, [target], cwd, command):
                    policy.write(os.path.realpath(path), appending=">>" in token)
        elif _SEPARATOR.fullmatch(token):
            if words[:1] == ["cd"]:
                cwd = os.path.join(cwd, _expand(words[-1] if words[1:] else "~"))
            _check_program(policy, words, cwd)
            words = []
        else:
            words.append(token)


def check_uploads(policy: Policy, command: str | Iterable[str | bytes]) -> None:
    line = command if isinstance(command, str) else " ".join(map(os.fsdecode, command))
    if re.search(_UPLOADS, line):
        policy.stop(f"run `{line}`")


def _tokens(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    if os.name == "nt":
        lexer.escape, lexer.quotes = "", '"'
    try:
        return list(lexer)
    except ValueError:
        return line.split()


def _check_program(policy: Policy, words: list[str], cwd: str) -> None:
    while words and (words[0] in _PREFIXES or re.match(r"\w+=", words[0])):
        words = words[1:]
    if not words:
        return
    program, arguments, line = os.path.basename(words[0]).lower().removesuffix(".exe"), words[1:], " ".join(words)
    if program in _SHELLS:
        for index, argument in enumerate(arguments[:-1]):
            if re.fullmatch(r"-[a-z]*c|/[cC]", argument):
                script = " ".join(arguments[index + 1 :]) if program == "cmd" else arguments[index + 1]
                check_command(policy, script, cwd)
                break
    elif program in _OPAQUE and re.search(_OPAQUE[program], " " + " ".join(arguments)):
        policy.stop(f"run `{line}`")
    elif program in _REMOVERS | _COPIERS | _WRITERS | _FOLDER_MAKERS:
        options = [
            word for word in arguments if word.startswith("-") or (os.name == "nt" and re.fullmatch(r"/\w", word))
        ]
        paths = _paths(policy, [word for word in arguments if word not in options], cwd, line)
        if program in _COPIERS and any(
            re.match(r"-[a-zA-Z]*[tTlb]|--(target|no-target|link|backup)", o) for o in options
        ):
            policy.stop(f"run `{line}`")
        _check_paths(policy, program, options, paths)


def _check_paths(policy: Policy, program: str, options: list[str], paths: list[str]) -> None:
    if program in _COPIERS:
        for source in paths[:-1]:
            target = paths[-1]
            if policy.will_be_folder(target):
                target = os.path.join(os.path.realpath(target), os.path.basename(source))
            if program in ("mv", "move"):
                policy.rename(source, target)
            elif program == "ln":
                policy.hard_link(source, target)
            elif os.path.isdir(source):
                policy.receive_folder(source, target)
            else:
                policy.write(os.path.realpath(target))
        return
    for path in paths:
        if program in _WRITERS:
            policy.write(os.path.realpath(path), appending="-a" in options)
        elif program in _FOLDER_MAKERS:
            policy.make_folders(path)
        elif os.path.isdir(path):
            policy.remove_tree(path)
        else:
            policy.remove(path)


def _paths(policy: Policy, words: list[str], cwd: str, line: str) -> list[str]:
    paths: list[str] = []
    for word in words:
        if word == os.devnull or word.lower() == "nul":
            continue
        pattern = os.path.join(cwd, _expand(word))
        if re.search(r"[$`{]", pattern):
            policy.stop(f"run `{line}`")  # only the shell knows what it names
        matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern)) or [pattern]
        paths += filter(None, (resolve(match, follow=False) for match in matches))
    return paths


def _expand(word: str) -> str:
    return os.path.expanduser(os.path.expandvars(word))
