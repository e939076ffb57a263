import ast
import os
import shutil
import subprocess

import pytest

from autotune.report.commands import next_steps, shell_line


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs a POSIX bash")
def test_a_shell_reads_back_the_very_arguments():
    arguments = ["a b", "", "it's", "$HOME", "`true`", "*", "one\ntwo's \\n", "\x1b[0m1", "é\u202e"]
    line = shell_line(["printf", r"%s\0", *arguments], windows=False)
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == arguments


@pytest.mark.parametrize(
    ("argument", "quoted"),
    [
        (r"C:\runs\a.yaml", r"C:\runs\a.yaml"),
        ("a&b", '"a&b"'),
        ("", '""'),
        ("my runs\\", '"my runs\\\\"'),
        ('say "a|b"', '"say ""a|b"""'),
    ],
)
def test_windows_gets_its_own_quoting(argument, quoted):
    assert shell_line([argument], windows=True) == quoted


def test_the_wrap_line_is_python_whatever_the_path():
    path = "C:\\new\\it's.yaml"
    (_, line), _ = next_steps({}, path)
    assert ast.parse(line).body[0].value.args[1].value == path


@pytest.mark.parametrize("command", ["python train.py", [], ["python", None], {"a": 1}])
def test_what_is_not_a_list_of_arguments_is_not_offered_as_a_command(command):
    assert "autotune.wrap" in next_steps({"command": command}, "p.yaml")[0][1]


def test_a_path_is_never_mistaken_for_an_option():
    assert next_steps({}, "-p.yaml")[1][1] == f"autotune export .{os.sep}-p.yaml"
