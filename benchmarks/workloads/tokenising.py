"""Word-piece tokenising in pure Python that takes one and a half steps a batch, with no workers set."""

import random
import string
import time

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads.support import Workload, paced

STEP_MS, BATCH_SIZE, MOST_TOKENS = 20, 16, 64
SAMPLE_SECONDS = 1.5 * STEP_MS / 1000 / BATCH_SIZE


class Sentences(Dataset):
    """Tokenises words until a sample's CPU time is spent, so that the ratio to the step holds on any machine."""

    def __init__(self) -> None:
        rng = random.Random(0)
        self.words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 12))) for _ in range(5000)]
        pieces = {*string.ascii_lowercase, *(word[:3] for word in self.words)}
        self.vocabulary = {piece: token for token, piece in enumerate(sorted(pieces))}

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        tokens, until = [], time.thread_time() + SAMPLE_SECONDS
        while len(tokens) < MOST_TOKENS or time.thread_time() < until:
            word = self.words[(index + len(tokens)) % len(self.words)]
            while word:
                piece = next(word[:end] for end in range(len(word), 0, -1) if word[:end] in self.vocabulary)
                tokens.append(self.vocabulary[piece])
                word = word[len(piece) :]
        return torch.tensor(tokens[:MOST_TOKENS])


def build() -> Workload:
    return DataLoader(Sentences(), batch_size=BATCH_SIZE, shuffle=True), paced(STEP_MS)
