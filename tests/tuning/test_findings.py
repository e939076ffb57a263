import ast
import pickle
import string
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest

import autotune
from autotune.findings.finding import KINDS, Finding


def details_of(kind):
    return {name for template in KINDS[kind][:2] for _, name, _, _ in string.Formatter().parse(template) if name}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_worded_and_crosses_processes(kind):
    finding = Finding(kind, **dict.fromkeys(details_of(kind), 2))
    assert str(finding) == f"{finding.cause}. {finding.fix}"
    assert {pickle.loads(pickle.dumps(finding))} == {finding}


def test_every_finding_in_the_source_names_a_kind_and_gives_its_details():
    for path in Path(autotune.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "Finding":
                first = call.args[0]
                for kind in (first.body, first.orelse) if isinstance(first, ast.IfExp) else (first,):
                    if isinstance(kind, ast.Constant):
                        assert details_of(kind.value) <= {keyword.arg for keyword in call.keywords}, path


def test_sizes_and_optional_parts_are_spelled_out_and_details_are_never_templates():
    ram = Finding("needs_ram", needed=2e9, usable=5e8, copies_lists=False)
    assert str(ram) == "it needs about 2.0 GB of RAM, of 500 MB usable. Free or add RAM."
    assert "Python lists" in Finding("needs_ram", needed=2e9, usable=5e8, copies_lists=True).fix
    assert [Finding("hung", place=place).cause for place in ("", "{a}.py:3")] == ["it hung", "it hung at {a}.py:3"]


def test_a_finding_takes_another_scope_only_as_a_copy():
    crash = Finding("crashed", error="KeyError")
    assert (crash.scope, crash.scoped("cache").scope, crash.scoped("cache").cause) == (
        "this_many",
        "cache",
        crash.cause,
    )
    with pytest.raises(FrozenInstanceError):
        crash.scope = "cache"


def test_findings_that_differ_only_in_figures_have_one_topic():
    assert Finding("ram_ran_low", left=1).topic == Finding("ram_ran_low", left=2).topic
    assert Finding("crashed", error="KeyError").topic != Finding("crashed", error="OSError").topic
