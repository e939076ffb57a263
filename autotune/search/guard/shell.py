"""The words of a line for the shell."""

import os
import re
import shlex

SEPARATOR = re.compile(r"[;&|()\n]+")


def split(line: str) -> list[str]:
    """Return its words, separators and redirections."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    if os.name == "nt":
        lexer.escape, lexer.quotes = "", '"'
    try:
        return list(lexer)
    except ValueError:
        return line.split()


def program_name(word: str) -> str:
    return os.path.basename(word).lower().removesuffix(".exe")
