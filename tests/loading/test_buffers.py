import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import Profile, wrap
from autotune.handover.shared import SharedBlock
from tests.datasets import LARGE, Large, Numbers, Pair, assert_same, pipeline

POOLED = pipeline(2, persistent_workers=True)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
Point = namedtuple("Point", "x y")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn),
]
VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[::2, 1:],
    lambda x: x[:1].expand(3, -1),
    lambda x: x[:0],
    lambda x: x.flatten()[-1],
]


@st.composite
def tensors(draw):
    rows, columns = draw(st.integers(1, 4)), draw(st.sampled_from([1, 7, LARGE]))
    values = torch.arange(rows * columns).remainder(11).reshape(rows, columns)
    return draw(st.sampled_from(VIEWS))(values.to(draw(st.sampled_from(DTYPES))))


@st.composite
def arrays(draw):
    columns = draw(st.sampled_from([0, 3, LARGE]))
    kind = draw(st.sampled_from(["u1", ">i4", "f8", "U3", "O", "M8[s]"]))
    values = np.resize(np.arange(251).astype(kind), (2, columns))
    return draw(st.sampled_from([values, values.T, values[:, ::2]]))


leaves = tensors() | arrays() | st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.builds(Point, inner, inner)
    ),
    max_leaves=5,
)


def pooled(dataset, batch_size, profile=POOLED, **options):
    """With a worker of the user's own, every batch crosses processes."""
    return wrap(DataLoader(dataset, batch_size, num_workers=1, **options), profile)


def unchanged(batch):
    return batch


# Starting workers is what takes the time, so each example has many batches.
@settings(max_examples=12)
@given(
    batches=st.lists(nested, min_size=6, max_size=10),
    workers=st.integers(1, 2),
    prefetch=st.integers(1, 3),
    queue=st.integers(0, 2),
    cache=st.sampled_from([0, 0.0005, 0.1]),
)
def test_any_batch_arrives_as_it_does_from_torch(batches, workers, prefetch, queue, cache):
    stock = DataLoader(batches, None, collate_fn=unchanged)
    profile = pipeline(workers, prefetch_factor=prefetch, collation_queue_size=queue, cache_ram_gb=cache)
    loader = pooled(batches, None, profile, collate_fn=unchanged)
    for _ in range(2 if cache else 1):
        assert_same(list(loader), list(stock))


class Boxes(torch.Tensor):
    pass


def labelled(tensor):
    boxes = tensor.as_subclass(Boxes)
    boxes.format = "xyxy"
    return boxes


@pytest.mark.filterwarnings("error:autotune")
@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize(
    "alias",
    [labelled, torch.nn.Parameter, torch.conj, torch.Tensor.to_sparse, lambda x: x.untyped_storage().nbytes()],
    ids=["subclass", "parameter", "conjugate", "sparse", "none"],
)
def test_unusual_tensors_arrive_whole_and_so_does_whatever_shares_their_storage(alias, size):
    class Aliased(Numbers):
        def __getitem__(self, index):
            values = torch.full((size,), index + 1j)
            return values, values.numpy(), alias(values), values[1:]

    stock = DataLoader(Aliased(), None, collate_fn=unchanged)
    got, expected = list(pooled(Aliased(), None, collate_fn=unchanged)), list(stock)
    assert_same(got, expected)
    assert getattr(got[0][2], "format", None) == getattr(expected[0][2], "format", None)


@pytest.mark.parametrize("keep", [unchanged, lambda x: x.numpy()[0]], ids=["tensor", "array"])
def test_a_batch_stays_for_a_forked_child_after_the_trainer_has_dropped_it(keep):
    context = multiprocessing.get_context("fork")
    answer, epoch_is_over = context.SimpleQueue(), context.Event()

    def report(kept):
        epoch_is_over.wait()
        answer.put(float(np.asarray(kept).max()))  # torch's OpenMP threads hang in a fork

    for step, (values, _) in enumerate(pooled(Large(40), 1)):
        if step in (2, 9):
            context.Process(target=report, args=(keep(values),)).start()
    epoch_is_over.set()
    assert {answer.get(), answer.get()} == {2, 9}


class Refilling(Numbers):
    def __init__(self, make):
        super().__init__()
        self.buffer = make(LARGE) - 1

    def __getitem__(self, index):
        self.buffer[:] = index
        return {"values": self.buffer[1:]}


@pytest.mark.filterwarnings("ignore:autotune")
@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
@pytest.mark.parametrize(
    "profile",
    [POOLED, pipeline(collation_queue_size=3), Profile(loader={"num_workers": 1})],
    ids=["pooled", "queue", "stock"],
)
def test_a_dataset_that_fills_one_buffer_again_does_not_overwrite_the_batch_in_use(make, profile):
    batches = wrap(DataLoader(Refilling(make), None), profile)
    assert [time.sleep(0.005) or float(batch["values"].max()) for batch in batches] == list(range(12))


def test_layout_and_writability_are_torchs():
    frozen = np.arange(LARGE)
    frozen.flags.writeable = False
    image = torch.rand(2, 3, 200, 200).contiguous(memory_format=torch.channels_last)
    [(got, same, array)] = pooled([(image, image, frozen)], None, collate_fn=unchanged)
    assert got.stride() == image.stride()
    assert got is same
    assert array.flags.writeable


@pytest.mark.parametrize("keep", [unchanged, lambda x: x[0, :1], lambda x: x.numpy()[0], lambda x: x.detach().view(-1)])
def test_a_buffer_is_not_reused_while_any_view_of_it_lives(keep):
    kept = [keep(values) for values, _ in pooled(Large(60), 1)]
    assert [float(view.reshape(-1)[0]) for view in kept] == list(range(60))


def test_buffers_are_reused_even_if_the_labels_are_kept():
    addresses, labels = set(), []
    for values, label in pooled(Large(200), 1):
        addresses.add(values.data_ptr())
        labels.append(label)
    assert len(addresses) <= 2 * (2 + 2)
    assert torch.cat(labels).tolist() == list(range(200))


def test_a_forked_child_dropping_its_copy_of_a_batch_does_not_free_the_buffer():
    batches = iter(pooled(Large(20), 1, pipeline(1)))
    held = [next(batches)[0]]
    child = multiprocessing.get_context("fork").Process(target=held.clear)
    child.start()
    child.join()
    assert sum(1 for _ in batches) == 19
    assert held[0].eq(0).all()


def test_growing_batches_get_larger_buffers():
    class Growing(Numbers):
        def __getitem__(self, index):
            return torch.full((LARGE * (1 + index % 9),), index)

    for index, batch in enumerate(pooled(Growing(40), None)):
        assert_same(batch, Growing()[index])


@linux_only
def test_descriptors_do_not_grow_with_the_batches_held():
    batches = iter(pooled(Large(120), 1))
    held = [next(batches) for _ in range(10)]
    before = psutil.Process().num_fds()
    held += [next(batches) for _ in range(100)]
    assert psutil.Process().num_fds() <= before + 2


def no_more_descriptors(worker):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))


@linux_only
def test_batches_still_arrive_when_no_shared_memory_can_be_had():
    loader = pooled(Large(6), 2, worker_init_fn=no_more_descriptors)
    assert_same(list(loader), list(DataLoader(Large(6), 2)))


def test_a_batch_that_cannot_be_pickled_raises_where_torch_would_hang_and_arrives_where_torch_delivers_it():
    def locks(workers):
        return wrap(DataLoader(Numbers(40), 2, collate_fn=lambda _: threading.Lock(), num_workers=workers), POOLED)

    with pytest.raises(TypeError, match="pickle"):
        next(iter(locks(1)))
    with pytest.warns(UserWarning, match="back to your settings.*pickle"):
        assert len(list(locks(0))) == 20


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_start_method_shares_the_pool_and_the_cache(method):
    profile = Profile(pipeline={"num_workers": 1, "cache_ram_gb": 0.01}, options={"start_method": method})
    loader = pooled(Large(), 2, profile)
    assert_same(list(loader), list(DataLoader(Large(), 2)))
    assert loader.timeout.record.plan.cache.held_bytes > 0


@linux_only
def test_sigkill_leaves_no_worker_and_nothing_in_dev_shm():
    code = """import sys, autotune, torch
from tests.datasets import Large, pipeline
batches = iter(autotune.wrap(torch.utils.data.DataLoader(Large(99), 2), pipeline(2, cache_ram_gb=0.01)))
held = [next(batches) for _ in range(9)]
print(flush=True)
sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        workers = psutil.Process(trainer.pid).children()
        mapped = Path(f"/proc/{trainer.pid}/maps").read_text().splitlines()
        os.kill(trainer.pid, signal.SIGKILL)
        assert trainer.stdout.read() == b""  # the workers hold this pipe until they are gone
    assert len(workers) >= 2  # and their monitor
    assert any("memfd:autotune" in line for line in mapped)
    assert all(line.endswith("(deleted)") for line in mapped if "/dev/shm/" in line)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has one sharing strategy")
@pytest.mark.parametrize("strategies", [("file_descriptor", "file_system"), ("file_system", "file_descriptor")])
def test_without_anonymous_files_a_block_survives_a_change_of_sharing_strategy(monkeypatch, strategies):
    monkeypatch.setattr(SharedBlock, "_create_anonymous", lambda _: False)
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategies[0])
    block = SharedBlock(4096)
    address = block._storage.data_ptr()
    torch.multiprocessing.set_sharing_strategy(strategies[1])
    twin = SharedBlock(4096, ForkingPickler.loads(ForkingPickler.dumps(block.handle())))
    twin.view()[5:6] = b"x"
    assert (block._storage.data_ptr(), block.view()[5:6]) == (address, b"x")
