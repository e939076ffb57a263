import codecs
import os
import re
import subprocess
import sys

import pytest
import yaml

from autotune.errors import AutotuneError
from autotune.export.config_file import ConfigFile
from tests.export.lookalikes import LOOKALIKES

NO_WORKERS = {"num_workers": 0}
HF = "per_device_train_batch_size: 2\n"
SAM = LOOKALIKES["sam-rfi"].before
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "no final newline": lambda text: text.rstrip().encode(),
}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and links")


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", LOOKALIKES)
def test_each_trainer_is_recognised_and_only_the_needed_bytes_change(export, config, name, saved_as):
    lookalike, save = LOOKALIKES[name], SAVED_AS[saved_as]
    path = config(save(lookalike.before), lookalike.suffix)
    assert f"({lookalike.trainer})" in export("--into", path).output
    assert path.read_bytes() == save(lookalike.after)
    assert "Nothing changed" in export("--into", path).output
    assert path.read_bytes() == save(lookalike.after)


def test_new_sections_follow_the_files_indentation(export, config):
    lookalike = LOOKALIKES["gigl in memory"]
    path = config(lookalike.before.replace("  ", "    "))
    export("--into", path)
    assert path.read_text() == lookalike.after.replace("  ", "    ")


def test_a_dry_run_shows_the_diff_and_writes_nothing(export, config):
    path = config(HF + "dataloader_num_workers: 1\n")
    result = export("--into", path, "--dry-run")
    assert "-dataloader_num_workers: 1\n+dataloader_num_workers: 6\n" in result.output
    assert path.read_text() == HF + "dataloader_num_workers: 1\n"


@posix_only
def test_the_mode_and_a_symlink_are_kept(export, config, tmp_path):
    path, link = config(HF), tmp_path / "link.yaml"
    path.chmod(0o640)
    link.symlink_to(path)
    export("--into", link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert "dataloader_num_workers: 6" in path.read_text()


def test_a_read_only_file_is_refused(export, config):
    path = config(HF)
    path.chmod(0o444)
    if os.access(path, os.W_OK):
        pytest.skip("this user may write any file")
    assert "read-only" in export("--into", path).output
    assert path.read_text() == HF


def test_a_file_saved_meanwhile_by_someone_else_is_not_overwritten(config):
    file = ConfigFile.read(config(HF))
    config("their: edit\n")
    with pytest.raises(AutotuneError, match="another program changed it"):
        file.replace_text("our: edit\n")
    assert file.path.read_text() == "their: edit\n"


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("ai-toolkit", "prefetch_factor: null", "persistent"),
        ("axolotl", "dataloader_prefetch_factor: null", "persistent"),
        ("llama-factory", "dataloader_persistent_workers: false", "prefetch_factor: 3"),
        ("sd-scripts", "persistent_data_loader_workers = false", "prefetch"),
        ("sam-rfi", "num_workers: 0", "null"),
        ("timm", "workers: 1", "workers: 0"),
        ("gigl in memory", 'per_process: "1"', "prefetch"),
    ],
)
def test_zero_workers_are_written_as_the_trainer_accepts_them(export, config, name, present, absent):
    path = config(LOOKALIKES[name].after, LOOKALIKES[name].suffix)
    export("--into", path, loader=NO_WORKERS)
    assert present in path.read_text(encoding="utf-8")
    assert absent not in path.read_text(encoding="utf-8")


def test_streaming_llama_factory_keeps_one_worker(export, config):
    path = config(HF + "model_name_or_path: tiny\nstage: sft\nstreaming: true\n")
    assert "needs at least 1" in export("--into", path, loader=NO_WORKERS).output
    assert yaml.safe_load(path.read_text())["dataloader_num_workers"] == 1


def test_prefetch_alone_is_not_written_where_the_config_has_no_workers(export, config):
    path = config(HF)
    assert "need workers" in export("--into", path, loader={"prefetch_factor": 4}).output
    assert "prefetch" not in path.read_text()


def test_axolotl_always_gets_its_three_keys(export, config):
    path = config("base_model: tiny\nmicro_batch_size: 1\n")
    export("--into", path, loader={"num_workers": 2})
    assert path.read_text().endswith("workers: 2\ndataloader_prefetch_factor: 2\ndataloader_pin_memory: true\n")


@pytest.mark.parametrize(
    ("sections", "budget"),
    [
        ({"pipeline": {"cache_ram_gb": 40.5}, "machine": {"ram_gb": 256}}, 40.5),
        ({"pipeline": {"cache_ram_gb": 180}, "machine": {"ram_gb": 256}}, 162),
        ({"pipeline": {"cache_ram_gb": 180}, "machine": {"ram_gb": 256, "ranks": 2}}, 66),
        ({"evidence": {"measured": False, "advice_cache_ram_gb": 80}}, 50),
        ({"pipeline": {"cache_ram_gb": 10}, "machine": {"ram_gb": 32}}, None),
        ({"pipeline": {"cache_ram_gb": 0}}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:This profile was made")
def test_both_sam_rfi_caches_fit_in_three_quarters_of_ram(export, config, sections, budget):
    path = config(SAM)
    export("--into", path, **sections)
    training = yaml.safe_load(path.read_text())["training"]
    assert (training.get("data_cache_ram_gb"), training["val_data_cache_ram_gb"]) == (budget, 30)


def test_what_cannot_be_expressed_is_listed_with_a_quoted_run_line(export, config):
    output = export("--into", config(LOOKALIKES["axolotl"].before), pipeline={"worker_kind": "thread"}).output
    assert "persistent_workers: true (axolotl has no key for it and uses false)" in output
    assert "6 threads" in output
    assert re.search(r"""autotune run --profile (['"]).*my profile.yaml\1 -- """, output)


def test_warnings_about_resuming_and_shuffling_come_only_with_a_change(export, config):
    path = config(HF)
    first, second = export("--into", path).output, export("--into", path).output
    assert all(words in first and words not in second for words in ("resumed run", "seeded shuffle"))


def test_a_key_that_does_nothing_is_pointed_out(export, config):
    assert "probably does nothing" in export("--into", config(LOOKALIKES["ai-toolkit"].before)).output


def test_for_overrides_recognition(export, config):
    path = config(HF)
    assert "looks like a config for hf-trainer" in export("--into", path, "--for", "ultralytics").output
    assert path.read_text() == HF + "workers: 6\n"


@pytest.mark.parametrize(
    ("suffix", "before", "key", "after"),
    [
        (".yaml", "a:\n- w: '2'\n", "a.0.w", "a:\n- w: '6'\n"),
        (".yaml", "a: 1\n", "'x: #.y'", 'a: 1\n"x: #.y": 6\n'),
        (".json", '{"a":[{"b":1}]}', "a[0].c.w", '{"a":[{"b":1,"c":{"w":6}}]}'),
        (".toml", "[[a]]\nw = 1\n[[a]]\nw = 1\n", "a[1].w", "[[a]]\nw = 1\n[[a]]\nw = 6\n"),
    ],
)
def test_key_names_the_place_in_any_file(export, config, suffix, before, key, after):
    path = config(before, suffix)
    assert export("--into", path, "--key", f"num_workers={key}").exit_code == 0
    assert path.read_text() == after


def test_zero_workers_are_refused_beside_a_prefetch_key_that_was_not_named(export, config):
    path = config("w = 2\nprefetch_factor = 2\n", ".toml")
    arguments = ("--into", path, "--key", "num_workers=w")
    assert "torch then refuses `prefetch_factor`" in export(*arguments, loader=NO_WORKERS).output
    export(*arguments, "--key", "prefetch_factor=prefetch_factor", loader=NO_WORKERS)
    assert path.read_text() == "w = 0\n"


BOMB = "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(12))
REFUSED = {
    "no key for a worker count": (".yaml", "a: 1\n", ()),
    "ambiguous": (".yaml", HF + "imgsz: 640\nepochs: 1\n", ()),
    "invalid YAML on line 2": (".yaml", HF + "\tb: 1\n", ()),
    "invalid JSON on line 1": (".json", '{"a": 1,}', ()),
    "non-breaking space": (".toml", "a =\xa01\n", ()),
    "invalid TOML": (".toml", "a = 1\na = 2\n", ()),
    "over 5 MB": (".yaml", HF + "#" * 5_000_000, ()),
    "a dataset config": (".toml", "[[datasets]]\nresolution = 512\n", ("--for", "sd-scripts")),
    "Ultralytics dataset": (".yaml", "train: a\nval: b\nnames: [cat]\n", ("--key", "num_workers=workers")),
    "GUI": (".toml", "[settings]\n[server]\n[model]\nnetwork_module = 'x'\n", ()),
    "cloud machines": (".yaml", "trainer_resource_config: {num_workers: 2}\n", ("--for", "gigl")),
    "one hides the other": (".yaml", "taskMetadata: {}\ntrainerConfig: {}\ntrainer_config: {}\n", ()),
    "given twice": (".yaml", "dataloader_num_workers: 1\ndataloader_num_workers: 2\n", ()),
    "unclear which": (".json", '{"dataloader_num_workers": 1, "dataloader_num_workers": 2}', ()),
    "several YAML documents": (".yaml", HF + "---\na: 1\n", ()),
    "far too large": (".yaml", HF + BOMB, ()),
    "nested too deeply": (".yaml", "a: " + "[" * 500 + "]" * 500, ()),
    "no keys": (".yaml", "# empty\n", ()),
    "not UTF-8": (".yaml", "a\0", ()),
    "edits only": (".py", "workers = 1\n", ()),
    "reads TOML": (".yaml", HF, ("--for", "sd-scripts")),
    "--key num_workers=data.num_workers": (".yaml", "trainer: {}\ndata: {batch_size: 1}\n", ()),
    "in another file": (".yaml", "trainer: {}\ndata: data.yaml\n", ()),
    "stops at keys": (".yaml", LOOKALIKES["ltx-trainer"].before, ("--key", "pin_memory=data.pin_memory")),
    "several values": (".yaml", "a: {b: 1}\n", ("--key", "num_workers=a")),
    "not a section": (".yaml", "a: 1\n", ("--key", "num_workers=a.b")),
    "no item 3": (".yaml", "a: [1]\n", ("--key", "num_workers=a[3]")),
    "overlaps": (".yaml", "a: 1\n", ("--key", "num_workers=a", "--key", "pin_memory=a")),
    "would also change `val.w`": (".yaml", "train: &t {w: 1}\nval: *t\n", ("--key", "num_workers=train.w")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_edited_is_left_untouched_with_the_cause(export, config, cause):
    suffix, text, options = REFUSED[cause]
    path = config(text, suffix)
    result = export("--into", path, *options)
    assert (result.exit_code, path.read_bytes()) == (1, text.encode())
    assert cause in result.output


@pytest.mark.parametrize(("name", "cause"), [("absent.yaml", "no such file"), (".", "not a regular file")])
def test_a_path_that_is_no_file_is_refused(export, tmp_path, name, cause):
    result = export("--into", tmp_path / name)
    assert (result.exit_code, cause in result.output) == (1, True)


def test_nothing_in_the_file_is_run(export, config, tmp_path):
    text = HF + f"hook: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n"
    path = config(text)
    assert export("--into", path).exit_code == 0
    assert path.read_text().startswith(text)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("--dry-run",),
        ("--key", "num_workers=a"),
        ("--for", "nobody"),
        ("--into", "a.yaml", "--key", "workers=a"),
        ("--into", "a.yaml", "--key", "num_workers=a..b"),
        ("--into", "a.yaml", "--key", "num_workers="),
    ],
)
def test_wrong_usage_exits_with_2(export, arguments):
    assert export(*arguments).exit_code == 2


def test_an_export_does_not_import_torch():
    script = "import sys, autotune.cli.export; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
