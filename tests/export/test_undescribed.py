"""Configs that no description covers."""

import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.export.discovery import training_places
from tests.export.lookalikes import Lookalike

EDITED = {
    "capitals": Lookalike("", ".yaml", """
 _BASE_: base.yaml
 DATALOADER:
-  NUM_WORKERS: 2
+  NUM_WORKERS: 6
"""),
    "beside other loaders, and a trainer that is not Lightning's": Lookalike("", ".yaml", """
 model:
   train_ds:
-    num_workers: 8
-    pin_memory: False
+    num_workers: 6
+    pin_memory: True
   validation_ds: {num_workers: 8, pin_memory: False}
 trainer: {devices: 1}
 ray: {num_workers: 2}
"""),
    "a data module's own file": Lookalike("", ".yaml", """
 class_path: birds.Nests
 init_args:
   train_batch_size: 4
-  num_workers: 1
+  num_workers: 6
"""),
    "strings, floats and numbers for truth": Lookalike("", ".json", """
 {
-  "maxDataLoaderWorkers": "0", "prefetchFactor": 2.0, "pinMemory": 0, "persistentWorkers": "False",
+  "maxDataLoaderWorkers": "6", "prefetchFactor": 3.0, "pinMemory": 1, "persistentWorkers": "True",
   "preprocessing_num_workers": 4
 }
"""),
    "items of a list": Lookalike("", ".toml", """
 [[loaders]]
 name = "train"
-num-workers = 1
+num-workers = 6
 [[loaders]]
 name = "val"
 num-workers = 1
"""),
    "keys that a loader without workers shares": Lookalike("", ".yaml", """
 data:
-  train_workers: 1
+  train_workers: 6
   val_workers: 0
   persistent_workers: false
"""),
    "a known trainer's words with a key of its own": Lookalike("", ".yaml", """
 model_name_or_path: tiny
 learning_rate: 0.1
-num_workers: 1
+num_workers: 6
"""),
}  # fmt: skip


@pytest.mark.parametrize("name", EDITED)
def test_only_the_training_loaders_keys_change_and_keep_their_type(export, config, name):
    path = config(EDITED[name].before, EDITED[name].suffix)
    output = export("--into", path).output
    assert path.read_text() == EDITED[name].after
    assert "lightning" not in output.replace(str(path), "")


@given(st.sampled_from([str.lower, str.upper, str.title]), st.sampled_from(["_", "-", " ", ""]))
def test_any_spelling_of_the_keys_is_found(case, joint):
    workers, pin = (joint.join(map(case, words)) for words in (("num", "workers"), ("pin", "memory")))
    keys = {workers: 1, pin: False}
    places = training_places({case("train"): keys, case("test"): keys})
    assert places == {"num_workers": [(case("train"), workers)], "pin_memory": [(case("train"), pin)]}


@pytest.mark.parametrize(
    ("text", "count", "first"),
    [
        ("my photos: {batch_size: 1, workers: 1, pin_mem: no}\ntexts: {batch_size: 1, workers: 1}\n", 2, "my photos"),
        ("scaling: {workers: 2}\n", 1, "scaling"),
        ("val_loader: {workers: 2}\n", 1, "val_loader"),
        ("mode: predict\ndata: {workers: 2}\n", 1, "data"),
    ],
)
def test_an_unclear_file_is_refused_with_options_that_work_when_pasted(export, config, text, count, first):
    path = config(text)
    result = export("--into", path)
    lines = [line for line in result.output.splitlines() if line.startswith("  --key")]
    assert (result.exit_code, path.read_text(), len(lines)) == (1, text, count)
    assert export("--into", path, *shlex.split(lines[0])).exit_code == 0
    assert yaml.safe_load(path.read_text())[first]["workers"] == 6


CHAT = "model_name_or_path: tiny\nfinetuning_type: lora\ntemplate: plain\n"
UNTOUCHED = [
    ("builds on other files", "defaults: [base]\ntrainer: {}\ndata: {batch_size: 1}\n", ()),
    ("no key for a worker count", CHAT, ()),
    ("for inference", CHAT + "infer_backend: vllm\n", ("--for", "llama-factory")),
    ("for inference", CHAT + "stage: sft\ndo_predict: true\n", ()),
    ("for inference", "imgsz: 640\nmode: export\n", ()),
    ("no section `data`", "loader: {workers: 1}\n", ("--for", "ltx-trainer")),
    ("no section `data`", "a: 1\n", ("--for", "ltx-trainer")),
    ("num_workers=LOADER.WORKERS", "LOADER: {WORKERS: 1}\n", ("--key", "num_workers=loader.workers")),
]


@pytest.mark.parametrize(("cause", "text", "options"), UNTOUCHED)
def test_nothing_is_added_that_nothing_would_read(export, config, cause, text, options):
    path = config(text)
    result = export("--into", path, *options)
    assert (result.exit_code, path.read_text()) == (1, text)
    assert cause in result.output


def test_zero_workers_are_refused_under_persistence_that_other_loaders_share(export, config):
    path = config("data:\n  PersistentWorkers: true\n  train: {num_workers: 2}\n")
    assert "refuses `data.PersistentWorkers`" in export("--into", path, loader={"num_workers": 0}).output
