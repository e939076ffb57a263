import pickle
from pathlib import Path

import pytest
import torch
from PIL import Image

from autotune.errors import AutotuneError
from autotune.search.workloads.build import build_workload
from autotune.tuning.settings import Settings


def assert_it_learns(model, data):
    torch.manual_seed(0)
    loader, step = build_workload(model, data)
    assert Settings.of_loader(loader) == Settings()
    assert len(pickle.loads(pickle.dumps(loader.dataset))) == len(loader.dataset)
    batch = next(iter(loader))
    losses = [float(step(batch)) for _ in range(3)]
    assert losses[-1] < losses[0]
    return batch


def test_the_demo_trains_on_generated_jpegs():
    assert assert_it_learns("demo", None)[0].shape == (16, 3, 64, 64)


@pytest.mark.parametrize(
    ("model", "side"), [("resnet18", 224), ("timm:test_resnet.r160_in1k", 160), ("test_resnet", 160)]
)
def test_a_named_classifier_trains_on_a_small_flat_folder_at_its_own_input_size(model, side):
    pytest.importorskip("timm")
    for number in range(2):
        Image.radial_gradient("L").save(f"{number}.png")
    assert assert_it_learns(model, ".")[0].shape == (2, 3, side, side)


@pytest.mark.parametrize(("model", "words"), [("resnt18", "Did you mean resnet18"), ("timm:resnet18.x", "a1_in1k")])
def test_an_unknown_name_gets_suggestions(model, words):
    pytest.importorskip("timm")
    with pytest.raises(AutotuneError, match=words):
        build_workload(model, None)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def tiny_gpt(transformers):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "model": 2, "waits": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    sizes = {"vocab_size": 4, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 1}
    transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).save_pretrained("tiny")
    return "hf:tiny"


def test_a_language_model_trains_on_generated_text_within_its_context(tiny_gpt):
    assert assert_it_learns(tiny_gpt, None)[0].shape[1] == 16


def test_a_language_model_trains_on_padded_records_even_an_empty_one(tiny_gpt):
    Path("a.jsonl").write_text('{"text": "the model waits"}\n{"text": ""}\n')
    ids, mask = assert_it_learns(tiny_gpt, "a.jsonl")
    assert [1, 2, 3, 0] in ids[:, :4].tolist()
    assert sorted(mask.sum(1).tolist()) == [2, 3]


def test_a_folder_that_is_not_a_causal_model_with_a_tokenizer_is_explained(transformers):
    transformers.T5Config().save_pretrained("t5")
    transformers.GPT2Config().save_pretrained("bare")
    Path("empty").mkdir()
    for name, words in (("t5", "not a causal language model"), ("bare", "(?i)tokenizer"), ("empty", "Cannot load")):
        with pytest.raises(AutotuneError, match=words):
            build_workload(f"hf:./{name}", None)
