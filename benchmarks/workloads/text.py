"""A small transformer, trained on the CPU, on compressed JSON that is tokenized in Python and padded."""

import gzip
import json
import random
import re
import string
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, data_folder, training

VOCABULARY, WIDTH, MOST_TOKENS = 4096, 64, 64


def write_documents(folder: Path) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_letters, k=rng.randint(2, 9))) for _ in range(5000)]
    for index in range(256):
        sentences = (" ".join(rng.choices(words, k=12)) + "." for _ in range(rng.randint(3, 400)))
        document = {"text": " ".join(sentences), "label": index % 4}
        (folder / f"{index}.json.gz").write_bytes(gzip.compress(json.dumps(document).encode()))


class Documents(Dataset):
    def __init__(self) -> None:
        self.files = sorted(data_folder("text", write_documents).glob("*.gz")) * 80

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        document = json.loads(gzip.decompress(self.files[index].read_bytes()))
        pieces = re.findall(r"\w+|[^\w\s]", document["text"].lower())
        tokens = [1 + zlib.crc32(piece.encode()) % (VOCABULARY - 1) for piece in pieces]
        return torch.tensor(tokens[:MOST_TOKENS]), document["label"]


def collate(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0).mean(1))


def build() -> Workload:
    torch.manual_seed(0)
    return DataLoader(Documents(), batch_size=16, shuffle=True, collate_fn=collate), training(Classifier())
