import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune.errors import AutotuneError
from autotune.search.workloads.spec import parse_workload


@pytest.fixture(autouse=True)
def files(trial_process):
    for name, content in {"My Train.v2.py": "", "local.py": "", "broken.py": "\ndef (", "a.txt": "words"}.items():
        Path(name).write_text(content)
    Path("empty").mkdir()


@pytest.mark.parametrize(
    ("model", "data", "name", "generated"),
    [
        ("demo", None, "demo", True),
        ("resnet18", None, "resnet18", True),
        ("timm:resnet18.a1_in1k", None, "resnet18-a1_in1k", True),
        ("hf:distilbert/distilgpt2", "a.txt", "distilgpt2", False),
        ("hf:C:\\models\\Tiny\\", None, "tiny", True),
        ("My Train.v2.py:build", None, "my-train-v2", False),
        ("local:small", None, "local-small", False),
        ("json.tool:build", None, "tool", False),
    ],
)
def test_each_form_gets_a_short_name_and_says_whether_its_data_is_generated(model, data, name, generated):
    spec = parse_workload(model, data)
    assert (spec.model, spec.data, spec.name, spec.generated_data) == (model, data, name, generated)


@pytest.mark.parametrize(
    ("model", "data", "words"),
    [
        ("absent.py:build", None, "There is no file"),
        ("C:\\absent\\train.py:build", None, r"There is no file .*C:\\absent\\train.py\."),
        ("C:\\absent\\train.py", None, "names no function"),
        ("local.py:", None, "Write local.py:FUNC"),
        ("broken.py:build", None, "broken.py, line 2"),
        ("absent_module:build", None, "No module named 'absent_module'"),
        ("local.py:build", "a.txt", "Leave --data out"),
        ("distilbert/distilgpt2", None, "write hf:distilbert/distilgpt2"),
        ("hf:", None, "lacks a model's name"),
        ("", None, "Use FILE.py:FUNC"),
        ("demo", "absent", "does not exist"),
        ("demo", "", "does not exist"),
        ("demo", "a.txt", "not a folder of images"),
        ("demo", "empty", "Found no images"),
        ("hf:gpt2", "empty", "not a text or JSON Lines file"),
    ],
)
def test_mistakes_are_refused_before_any_launch(model, data, words):
    with pytest.raises(AutotuneError, match=words):
        parse_workload(model, data)


@pytest.mark.parametrize(("model", "extra"), [("resnet18", "vision"), ("timm:resnet18", "timm"), ("hf:gpt2", "hf")])
def test_a_missing_extra_gets_its_install_command(monkeypatch, model, extra):
    for package in ("torchvision", "timm", "transformers"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(AutotuneError, match=re.escape(f'pip install "autotune-dataloader[{extra}]"')):
        parse_workload(model, None)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["hf", "timm", ":", ".py", "local", "/", "\\", ".", " ", "é", "*", "x" * 300])).map(
        "".join
    )
)
def test_any_model_is_refused_or_has_a_name_fit_for_a_file(model):
    try:
        name = parse_workload(model, None).name
    except AutotuneError:
        return
    assert re.fullmatch(r"[\w-]{1,48}", name)


def test_parsing_does_not_import_torch():
    script = (
        "import sys; from autotune.search.workloads.spec import parse_workload as parse;"
        "parse('resnet18', None); parse('hf:gpt2', 'a.txt'); parse('torch.utils:build', None);"
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
