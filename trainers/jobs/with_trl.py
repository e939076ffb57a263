"""Supervised fine-tuning, with gradient accumulation and evaluation."""

from typing import Any

from datasets import load_dataset
from support import BATCH_SIZE, EPOCHS, report, slowly
from trl import SFTConfig, SFTTrainer


def read(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return slowly(columns, len(columns["input_ids"]))


if __name__ == "__main__":
    texts = load_dataset("json", data_files="data/texts.jsonl", split="train")
    config = SFTConfig(
        "out",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        bf16=False,
        report_to="none",
    )
    trainer = SFTTrainer("data/decoder", config, train_dataset=texts, eval_dataset=texts.take(16))
    trainer.train_dataset.set_transform(read)
    trainer.train()
    report(trainer.model)
