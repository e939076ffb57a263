"""Hugging Face causal language models. Only the configuration and tokenizer are fetched: weights are random."""

import os
import textwrap
from typing import Any

import torch
from torch.utils.data import Dataset

from autotune.errors import AutotuneError
from autotune.search.workloads.generated import generated_text
from autotune.search.workloads.spec import WorkloadSpec
from autotune.search.workloads.text_file import Passages, Records, inspect_text_file
from autotune.search.workloads.training import Workload, best_device, plain_loader, training_step

_CPU_BATCH_SIZE, _CPU_TOKENS = 2, 128
_ACCELERATOR_BATCH_SIZE, _ACCELERATOR_TOKENS = 4, 512
_BYTES_PER_TOKEN = 4  # about right for English
_MOST_CHARACTERS_PER_TOKEN = 16  # so that a book in one record is not tokenised just to be cut
_IGNORED_LABEL = -100


class Tokenised(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Token ids and an attention mask, cut or padded to one length."""

    def __init__(self, texts: Passages | Records, tokenizer: Any, length: int) -> None:
        self.texts = texts
        self.tokenizer = tokenizer
        self.length = length

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        text = self.texts[index][: self.length * _MOST_CHARACTERS_PER_TOKEN]
        # Cut here: the tokenizer's own truncation changes its state, which threads cannot share.
        tokens = self.tokenizer(text, verbose=False)["input_ids"][: self.length]
        ids = torch.tensor(tokens + [0] * (self.length - len(tokens)))
        # Under two tokens there is nothing to predict, and the loss would be NaN.
        return ids, (torch.arange(self.length) < max(2, len(tokens))).long()


def build_language_model(spec: WorkloadSpec) -> Workload:
    # The tokenizer's own thread pool does not survive a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    device = best_device()
    model, tokenizer = _load(os.path.expanduser(spec.target))
    model.to(device, torch.float32).train()
    batch_size, length = _ACCELERATOR_BATCH_SIZE, _ACCELERATOR_TOKENS
    if device.type == "cpu":
        batch_size, length = _CPU_BATCH_SIZE, _CPU_TOKENS
    if (positions := getattr(model.config, "max_position_embeddings", None) or 0) > 0:
        length = min(length, positions)
    file = inspect_text_file(spec.data_path or generated_text())
    texts = Records(file) if file.json_lines else Passages(file, length * _BYTES_PER_TOKEN)

    def loss_of(ids: torch.Tensor, mask: torch.Tensor) -> Any:
        labels = ids.masked_fill(mask == 0, _IGNORED_LABEL)
        return model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss

    loader = plain_loader(Tokenised(texts, tokenizer, length), len(texts), batch_size)
    return loader, training_step(torch.optim.AdamW(model.parameters(), lr=5e-5), device, loss_of)


def _load(name: str) -> tuple[Any, Any]:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise AutotuneError(
                f"hf:{name} is a {config.model_type} model, not a causal language model. Name one such as"
                " hf:distilbert/distilgpt2, or build it yourself with --model FILE.py:FUNC."
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise AutotuneError(
            f"Cannot load hf:{name}: {textwrap.shorten(str(error), 240)}\nCheck the name and the network, log in with"
            " `hf auth login` if the model is gated, or name a local folder."
        ) from None
    # transformers makes an empty tokenizer when its files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise AutotuneError(f"hf:{name} has no tokenizer files. Save the tokenizer beside the model.")
    return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False), tokenizer
