"""The guarantee on a real GPU; `make gpu-check` runs these. tests/guess/test_accelerators.py has their stand-ins."""

import multiprocessing
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from autotune import wrap
from tests.datasets import Numbers, assert_same
from tests.guess.forcing import QUEUE, forced, workers
from tests.live.fixtures import new_job  # noqa: F401

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(params=["fork", "spawn"])
def method(request):
    earlier = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(earlier, force=True)


class Collator:
    def __init__(self):
        self.model = torch.nn.Linear(64, 64, device="cuda")

    def __call__(self, samples):
        return self.model.in_features + samples[0]


@pytest.mark.usefixtures("method")
def test_a_model_that_the_collator_holds_reaches_no_worker_and_keeps_its_weights():
    collator = Collator()
    weights = collator.model.weight.clone()
    with forced(workers(2)) as outcome:
        list(wrap(DataLoader(Numbers(40), collate_fn=collator)))
    assert outcome.kinds == ["holds_device_tensor"]
    assert torch.equal(collator.model.weight, weights)


class OnTheDevice(Numbers):
    def __getitem__(self, index):
        return torch.full((4,), index, device="cuda" if index > 20 else "cpu").cpu()


@pytest.mark.usefixtures("method")
def test_no_worker_opens_a_context():
    with forced(workers(2)) as outcome:
        assert [int(batch[0]) for batch in wrap(DataLoader(OnTheDevice(40), None))] == list(range(40))
    assert "uses the accelerator" in outcome.findings[0].cause


class Growing(Numbers):
    def __getitem__(self, index):
        return torch.full((300_000 + 50_000 * index,), float(index))  # so that pinning must allocate


@pytest.mark.parametrize("settings", [QUEUE, workers(2)])
def test_graphs_are_captured_while_batches_are_pinned_ahead(settings):
    total, replayed = torch.zeros(1, device="cuda"), 0
    with forced(settings.updated(pin_memory=True)) as outcome:
        for _ in wrap(DataLoader(Growing(60), None)):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(200):
                    total += 1
            graph.replay()
            replayed += 200
    assert (int(total), outcome.guessed > 50) == (replayed, True)


def twice(samples):
    tokens = torch.tensor(samples)
    return {"inputs": tokens, "labels": tokens, "pair": (tokens + 1, 2)}


@pytest.mark.parametrize("own_workers", [0, 1])
def test_where_the_user_pinned_batches_are_torchs(own_workers):
    loader = DataLoader(Numbers(40), collate_fn=twice, pin_memory=True, num_workers=own_workers)
    *_, expected = loader
    with forced(workers(2)):
        *_, last = wrap(loader)
    assert_same(last, expected)
    assert last["inputs"].is_pinned()
    assert (last["inputs"] is last["labels"]) == (expected["inputs"] is expected["labels"])


RANKS = """import sys, time, torch, torch.distributed as dist
class Masked:
    def __len__(self): return 400
    def __getitem__(self, index): time.sleep(0.003); return torch.rand(8)
def agree(samples):
    dist.all_reduce(count := torch.ones(1, device="cuda"))
    assert count == 2
    return torch.stack(samples)
dist.init_process_group("gloo")
torch.manual_seed(0)
for batch in torch.utils.data.DataLoader(Masked(), 4, collate_fn=agree if sys.argv[1] == "collective" else None):
    dist.broadcast(first := batch.cuda(), 0)
    assert torch.equal(first.cpu(), batch)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["shared batch", "collective"])
def test_two_ranks_on_one_card_get_the_same_batches(tmp_path, kind):
    (tmp_path / "ranks.py").write_text(RANKS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "autotune", "run", "--fresh", "--", *launch, tmp_path / "ranks.py", kind]
    assert subprocess.run(command, timeout=120).returncode == 0


def wide(samples):
    return torch.tensor(samples).repeat(300_000)


@pytest.mark.parametrize("edits", [False, True])
def test_a_non_blocking_copy_does_not_read_an_edit_that_follows_it(edits):
    torch.zeros(1, device="cuda")
    copies, were_pinned = [], False
    with forced(workers(2, pin_memory=True)):
        for batch in wrap(DataLoader(Numbers(40), collate_fn=wide)):
            torch.cuda._sleep(20_000_000)
            copies.append(batch.to("cuda", non_blocking=True).max())
            were_pinned |= batch.is_pinned()
            if edits:
                batch.add_(100)
    assert (torch.stack(copies).tolist(), were_pinned) == (list(range(40)), not edits)


def test_a_non_blocking_copy_of_a_numpy_slice_reads_its_own_batch():
    torch.zeros(1, device="cuda")
    copies, were_pinned = [], False
    with forced(workers(2, pin_memory=True)):
        for batch in wrap(DataLoader(Numbers(40), collate_fn=wide)):
            torch.cuda._sleep(40_000_000)
            copies.append(torch.from_numpy(batch.numpy()[1000:]).to("cuda", non_blocking=True).max())
            were_pinned |= batch.is_pinned()
    assert (torch.stack(copies).tolist(), were_pinned) == (list(range(40)), True)
