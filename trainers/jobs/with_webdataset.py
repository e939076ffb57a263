"""A shuffled stream of tar shards, which its workers divide."""

import torch
import webdataset
from support import BATCH_SIZE, classify, slowly

if __name__ == "__main__":
    torch.manual_seed(0)
    shards = webdataset.WebDataset("data/{0..7}.tar", shardshuffle=8, detshuffle=True, seed=0)
    samples = shards.compose(webdataset.detshuffle(16)).decode("rgb8").to_tuple("png", "cls").map(slowly)
    classify(webdataset.WebLoader(samples, batch_size=BATCH_SIZE))
