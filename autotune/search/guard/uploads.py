"""Telling the commands that change files on another machine, which neither the kernel nor an undoing reaches."""

import itertools
import os
import re
import shutil

from autotune.search.guard.shell import SEPARATOR, program_name, split

# For each program, the arguments with which it uploads. A variable may hold a host.
_UPLOADS = {
    "scp": r"\S:|[$`]",
    "rsync": r"\S:",
    "git": r"^( -[Cc] \S+| --\S+)* push ",
    "aws": r" s3 (cp|mv|rm|sync) ",
    "gsutil": r" (cp|mv|rm|rsync) ",
}
_PRINTERS = {"echo", "printf", "grep", "cat", "ls", "wc"}


def is_upload(command: str | list[str]) -> bool:
    """Return whether a line for the shell, or a program with its arguments, runs an upload."""
    if not isinstance(command, str):
        return not _only_prints(command) and _names_an_upload(command)
    words = split(command.replace("`", " ` ; "))
    commands = [list(part) for _, part in itertools.groupby(words, lambda word: bool(SEPARATOR.fullmatch(word)))]
    if "|" in words:  # what is printed may be run
        return any(map(_names_an_upload, commands))
    return any(map(is_upload, commands))


def _only_prints(words: list[str]) -> bool:
    return bool(words) and program_name(words[0]) in _PRINTERS and not re.search(r"\$\(|`", " ".join(words))


def _names_an_upload(words: list[str]) -> bool:
    # Any word may be the program, after a wrapper such as `timeout 60`, or a whole line, after `sh -c` or `ssh host`.
    for index, word in enumerate(words):
        pattern = _UPLOADS.get(program_name(word))
        is_match = pattern and re.search(pattern, f" {' '.join(words[index + 1 :])} ")
        if is_match and (index == 0 or not os.path.dirname(word) or shutil.which(word)):  # `data/scp` is no program
            return True
        if len(split(word)) > 1 and is_upload(word):
            return True
    return False
