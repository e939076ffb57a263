"""`python -m benchmarks.jobs.queued DEPTH|graph SECONDS`: a loop that runs ahead of a real GPU, under torch's profiler.

Each step is one long kernel, so the GPU idles only for want of data. It also checks every batch that was copied.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Iterable

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, Dataset

_STEP_CYCLES = 60_000_000  # 30 to 40 ms
_STEPS_BETWEEN_CAPTURES = 25


class Slow(Dataset):
    """A batch of 16 takes over 100 ms, and holds its own indices."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.007)
        return torch.full((32_768,), float(index))


def idle_share(busy: Iterable[tuple[float, float]], start: float, end: float) -> float:
    """Return the share of that time in which none of the `busy` intervals lies."""
    idle, reached = 0.0, start
    for began, ended in sorted(busy):
        idle += max(0, began - reached)
        reached = max(reached, ended)
    return idle / (end - start)


def main(kind: str, seconds: float) -> None:
    depth = 2 if kind == "graph" else int(kind)
    inputs, errors = torch.zeros(16, 32_768, device="cuda"), torch.zeros((), device="cuda")
    expected = torch.zeros(16, 1, device="cuda")

    def step() -> None:
        torch.cuda._sleep(_STEP_CYCLES)
        errors.add_((inputs != expected).any())
        expected.add_(16)

    step()  # loads the kernels
    errors.zero_()
    queued, launch, steps = deque(), step, 0
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        expected.copy_(torch.arange(16.0)[:, None])  # also marks the start
        batches, end = iter(DataLoader(Slow(), 16, pin_memory=kind != "graph")), time.perf_counter() + seconds
        while time.perf_counter() < end:
            if kind == "graph" and steps % _STEPS_BETWEEN_CAPTURES == 0:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    batch = next(batches)  # autotune may record no event here, and pin nothing meanwhile
                    step()
                launch = graph.replay
            else:
                batch = next(batches)
            inputs.copy_(batch, non_blocking=True)
            launch()
            steps += 1
            queued.append(torch.cuda.current_stream().record_event())
            if len(queued) > depth:
                queued.popleft().synchronize()
        torch.cuda.synchronize()
    events = [one for one in profiler.events() if one.device_type == torch.autograd.DeviceType.CUDA]
    busy = [(one.time_range.start, one.time_range.end) for one in events if not one.is_user_annotation]
    start, end = min(busy)[0], max(ended for _, ended in busy)
    late = end - (end - start) / 4
    print(json.dumps({"idle": idle_share(busy, start, end), "late_idle": idle_share(busy, late, end), "steps": steps}))
    if errors:
        sys.exit(f"{errors:.0f} of {steps} batches reached the GPU with wrong values.")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
