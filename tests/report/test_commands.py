import ast
import os
import shlex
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


THREE = {"num_workers": 3}
SCRIPTS = {
    "own.py": "parser.add_argument('--val-workers')\nparser.add_argument('-w', '--num-workers', type=int)",
    "no_trainer.py": "parser.add_argument('--model_name_or_path')",
    "parsed.py": "HfArgumentParser(TrainingArguments)",
    "coded.py": "Trainer(args=TrainingArguments('out'))",
    "detect.py": "from ultralytics import YOLO",
}


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("/env/bin/yolo detect train data=a.yaml", "workers=3"),
        ("bash -c 'cd x && yolo train'", "workers=3"),
        ("python detect.py", "workers=3"),
        ("torchrun --nproc-per-node 2 train.py --data-dir d --sched cosine", "-j 3"),
        ("python main.py -j 8 images", "-j 3"),
        ("accelerate launch run.py --per_device_train_batch_size=2", "--dataloader_num_workers 3"),
        ("trl sft --config a.yaml", "--dataloader_num_workers 3"),
        ("python parsed.py --seed 1", "--dataloader_num_workers 3"),
        ("python parsed.py a.json", "autotune export p.yaml --into a.json"),
        ("python coded.py", "dataloader_num_workers=3"),
        ("llamafactory-cli train a.yaml", "dataloader_num_workers=3"),
        ("axolotl train a.yml", "autotune export p.yaml --into a.yml"),
        ("python tools/train.py configs/a.py", "--cfg-options train_dataloader.num_workers=3"),
        ("python train.py a.py --cfg-options lr=1", "train_dataloader.num_workers=3"),
        ("python sdxl_train_network.py --config_file a.toml", "--max_data_loader_n_workers 3"),
        ("python train.py data.num_workers=1 data.val.num_workers=1", "data.num_workers=3"),
        ("python own.py", "-w 3"),
        ("python own.py --num-workers=1", "--num-workers 3"),
        ("python no_trainer.py --model_name_or_path x", "autotune export p.yaml"),
        ("python train.py --model yolo", "autotune export p.yaml"),
        ("make -j 4 train", "autotune export p.yaml"),
        ("env NUM_WORKERS=2 train", "autotune export p.yaml"),
    ],
)
def test_the_report_ends_with_the_commands_own_flag(command, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in SCRIPTS.items():
        (tmp_path / name).write_text(source)
    assert next_steps({"command": shlex.split(command)}, "p.yaml", THREE)[-1][1] == line


def test_what_the_flag_cannot_give_is_said():
    timm = {"command": ["python", "train.py", "--aa", "x", "--opt", "sgd"]}
    purpose, line = next_steps(timm, "p.yaml", THREE | {"prefetch_factor": 8, "pin_memory": True})[-1]
    assert (line, "cannot take prefetch_factor," in purpose) == ("-j 3 --pin-mem", True)
    assert "ignores it without a GPU" in next_steps({"command": ["yolo"], "device": "cpu"}, "p.yaml", THREE)[-1][0]
