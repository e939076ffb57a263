"""A shuffled stream of chunks, whose position is saved with the model."""

import torch
from litdata import StreamingDataLoader, StreamingDataset
from support import BATCH_SIZE, classify, slowly

if __name__ == "__main__":
    torch.manual_seed(0)
    classify(StreamingDataLoader(StreamingDataset("data", shuffle=True, transform=slowly), batch_size=BATCH_SIZE))
