"""Graph classification, from a dataset that is shuffled and sliced first."""

import os

import numpy as np
import torch
from support import BATCH_SIZE, EPOCHS, report, save, slowly
from torch_geometric import seed_everything
from torch_geometric.data import Data, Dataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.transforms import ToUndirected


class Graphs(Dataset):
    def len(self) -> int:
        return len(os.listdir("data"))

    def get(self, index: int) -> Data:
        with np.load(slowly(f"data/{index}.npz")) as arrays:
            return Data(torch.tensor(arrays["features"]), torch.tensor(arrays["edges"]), y=index)


if __name__ == "__main__":
    seed_everything(0)
    loader = DataLoader(Graphs(transform=ToUndirected()).shuffle()[:0.9], batch_size=BATCH_SIZE, shuffle=True)
    model, seen = GCN(4, 8, 2, 2, dropout=0.1), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(EPOCHS):
        for batch in loader:
            assert sum(graph.num_nodes for graph in batch.to_data_list()) == batch.num_nodes
            optimizer.zero_grad()
            scores = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
            torch.nn.functional.cross_entropy(scores, batch.y % 2).backward()
            optimizer.step()
            seen += batch.y.tolist()
    save(model.state_dict())
    report(model, seen)
