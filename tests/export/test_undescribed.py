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
    "diffusers' names, which kohya's scripts share": Lookalike("", ".toml", """
 pretrained_model_name_or_path = "tiny"
 max_train_steps = 9
-dataloader_num_workers = 1
+dataloader_num_workers = 6
"""),
    "the Trainer's name for the count, and no other": Lookalike("", ".yaml", """
 train_batch_size: 4
-dataloader_num_workers: 1
+dataloader_num_workers: 6
"""),
    "timm's words with torch's name for pinning": Lookalike("", ".yaml", """
 opt: sgd
 sched: cosine
-workers: 1
-pin_memory: false
+workers: 6
+pin_memory: true
"""),
    "beside keys that only begin or end like a loader's": Lookalike("", ".yaml", """
 data:
-  num_workers: 1
+  num_workers: 6
   num_gpu_workers: 1
   pin_memory_device: cuda
"""),
    "a count for each split": Lookalike("", ".yaml", """
 data:
-  num_workers: {train: 1, val: 1}
+  num_workers: {train: 6, val: 1}
"""),
    "beside a section for training, with a checkpoint to start from": Lookalike("", ".yaml", """
 checkpoint: base.pt
 train_config: {base_lr: 1}
 data_config:
-  num_workers: 1
+  num_workers: 6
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
        ("ppo: {train_batch_size: 9, workers: 2, num_envs_per_worker: 5}\n", 1, "ppo"),
        ("agent: {lr: 0.1, workers: 2, rolloutLength: 200}\n", 1, "agent"),
        ("job: {epochs: 3, workers: 2, gpus_per_worker: 1}\n", 1, "job"),
        ("training: {workers: 2, resources_per_worker: {GPU: 1}}\n", 1, "training"),
        ("ray: {workers: 2, use_gpu: true, batch_size: 3}\n", 1, "ray"),
        ("dataset: {_target_: monai.data.CacheDataset, workers: 2}\n", 1, "dataset"),
        ("data: {type: SmartCacheDataset, workers: 2}\n", 1, "data"),
        ("val_loader: {workers: 2}\n", 1, "val_loader"),
        ("mode: predict\ndata: {workers: 2}\n", 1, "data"),
        ("task_name: eval\ndata: {workers: 2}\n", 1, "data"),
        ("ckpt_path: best.pt\ndata: {workers: 2}\n", 1, "data"),
        ("loader: {is_train: false, workers: 2}\n", 1, "loader"),
        ("train_loader: {bs: 1}\nquery_loader: {bs: 1, workers: 2}\n", 1, "query_loader"),
        ("tr_data: {bs: 1}\ncv_data: {bs: 1, workers: 2}\n", 1, "cv_data"),
        ("base: &b {bs: 1, workers: 2}\ntrain_loader: {<<: *b}\nval_loader: {<<: *b}\n", 2, "train_loader"),
    ],
)
def test_an_unclear_file_is_refused_with_options_that_work_when_pasted(export, config, text, count, first):
    path = config(text)
    result = export("--into", path)
    lines = [line for line in result.output.splitlines() if line.startswith("  --key")]
    assert (result.exit_code, path.read_text(), len(lines)) == (1, text, count)
    assert export("--into", path, *shlex.split(lines[0])).exit_code == 0
    assert yaml.safe_load(path.read_text())[first]["workers"] == 6


@pytest.mark.parametrize(
    "text",
    [
        "dev_loader: {batch_size: 1, num_workers: 1}\ntrain: {batch_size: 1}\n",
        "train: {batch_size: 1, preprocessing_num_workers: 9}\n",
    ],
)
def test_the_training_section_is_offered_before_the_counts_of_other_work(export, config, text):
    lines = export("--into", config(text)).output.splitlines()
    assert next(line for line in lines if line.startswith("  --key")) == "  --key num_workers=train.num_workers"


CHAT = "model_name_or_path: tiny\nfinetuning_type: lora\ntemplate: plain\n"
UNTOUCHED = [
    ("builds on other files", "defaults: [base]\ntrainer: {}\ndata: {batch_size: 1}\n", ()),
    ("no key for a worker count", CHAT, ()),
    ("for inference", CHAT + "infer_backend: vllm\n", ("--for", "llama-factory")),
    ("for inference", CHAT + "stage: sft\ndo_predict: true\n", ()),
    ("for inference", "imgsz: 640\nmode: export\n", ()),
    ("no section `data`", "loader: {workers: 1}\n", ("--for", "ltx-trainer")),
    ("for inference", "model_name_or_path: tiny\ndo_eval: true\n", ()),
    ("for inference", "return_predictions: no\ntrainer: {}\ndata: {num_workers: 1}\n", ()),
    ("no section `data`", "a: 1\n", ("--for", "ltx-trainer")),
    ("num_workers=LOADER.WORKERS", "LOADER: {WORKERS: 1}\n", ("--key", "num_workers=loader.workers")),
]


@pytest.mark.parametrize(("cause", "text", "options"), UNTOUCHED)
def test_nothing_is_added_that_nothing_would_read(export, config, cause, text, options):
    path = config(text)
    result = export("--into", path, *options)
    assert (result.exit_code, path.read_text()) == (1, text)
    assert cause in result.output


@pytest.mark.parametrize(("name", "exit_code"), [("runInference", 1), ("train_and_eval", 0), ("quick_test", 0)])
def test_a_file_that_is_named_for_inference_is_left_alone(export, tmp_path, name, exit_code):
    (path := tmp_path / f"{name}.yaml").write_text("data: {workers: 1}\n")
    assert export("--into", path).exit_code == exit_code


def test_a_models_path_alone_does_not_make_a_file_kohyas(export, config):
    assert export("--into", config('pretrained_model_name_or_path = "tiny"\n', ".toml")).exit_code == 1


@pytest.mark.parametrize("reference", ["'${train.workers}'", "!ref <train.workers>"])
def test_a_key_that_follows_the_edited_one_is_named(export, config, reference):
    path = config(f"train: {{workers: 1}}\nval:\n  workers: {reference}\n")
    assert "`val.workers` refers to `train.workers`" in export("--into", path).output


FOLLOWED = "train: {workers: 2, prefetch_factor: 2}\nval: {workers: '${train.workers}', prefetch_factor: "


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("data:\n  PersistentWorkers: true\n  train: {num_workers: 2}\n", "data.PersistentWorkers"),
        ("data: {num_workers: 2, kwargs: {prefetch_factor: 2}}\n", "data.kwargs.prefetch_factor"),
        ("data: {num_workers: 2}\nloader_kwargs: {prefetch_factor: 2}\n", "loader_kwargs.prefetch_factor"),
        (
            "train: {workers: 2}\nval: {workers: '${train.workers}', persistent_workers: true}\n",
            "val.persistent_workers",
        ),
        (f"{FOLLOWED}2}}\n", "val.prefetch_factor"),
        (f"{FOLLOWED}'${{train.prefetch_factor}}'}}\n", None),
        ("data: {num_workers: 2}\nval: {prefetch_factor: 2}\n", None),
        ("data: {num_workers: 2}\nrender: {workers: 2, kwargs: {prefetch_factor: 2}}\n", None),
    ],
)
def test_zero_workers_are_refused_under_keys_elsewhere_that_need_workers(export, config, text, refused):
    result = export("--into", config(text), loader={"num_workers": 0})
    assert f"refuses `{refused}`" in result.output if refused else result.exit_code == 0
