"""Contrastive training, with the batch sampler that avoids duplicates and a collate function that tokenizes."""

from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.losses import MultipleNegativesRankingLoss
from support import BATCH_SIZE, EPOCHS, report, slowly


class SlowlyReading(SentenceTransformer):
    def preprocess(self, inputs, *arguments, **options):
        return slowly(super().preprocess(inputs, *arguments, **options), len(inputs) // 2)


if __name__ == "__main__":
    texts = load_dataset("json", data_files="data/texts.jsonl", split="train")
    pairs = texts.map(lambda row: {"positive": " ".join(reversed(row["text"].split()))})
    model = SlowlyReading("data/encoder")
    arguments = SentenceTransformerTrainingArguments(
        "out",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        batch_sampler="no_duplicates",
        report_to="none",
    )
    SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()
    report(model)
