"""The search on simulated large machines, and the simulation against this real one."""

from itertools import product

from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor
from autotune.search.launch.target import model_target
from autotune.tuning.measure import Window
from autotune.tuning.settings import Settings
from benchmarks.contenders import stock
from benchmarks.plan import CORES, ROOT, Plan
from benchmarks.simulation import contest
from benchmarks.simulation.queueing import Costs, true_speed
from benchmarks.store import Saved, Store

_SEEDS = 3
_WORKER_COUNTS = (0, 1, 2, 4, 8, 16)


def simulate(store: Store, _plan: Plan, name: str) -> None:
    def measure() -> Saved:
        runs = []
        for cores in contest.MACHINES:
            for is_held_out, kinds in enumerate((contest.scenarios(cores), contest.held_out(cores))):
                for (scenario, costs), seed, label in product(kinds.items(), range(_SEEDS), contest.PROPOSERS):
                    answer, trials, seconds = contest.ours(costs, seed, contest.PROPOSERS[label])
                    run = {"cores": cores, "scenario": scenario, "held_out": bool(is_held_out), "proposers": label}
                    share = true_speed(costs, answer) / contest.optimum(costs)
                    runs.append(run | {"trials": trials, "seconds": seconds, "share": share})
        return {"runs": runs}

    store.keep("simulate", name, measure)


def calibrate(store: Store, _plan: Plan, workload: str) -> None:
    """Feed the simulation a workload's measured costs, and have it predict the real speeds at other worker counts."""

    def measure() -> Saved:
        target = model_target(f"{ROOT / 'benchmarks' / 'workloads' / workload}.py:build", None)
        launcher = Launcher(target, None, Watch(None, 0))
        supervisor = Supervisor(launcher)
        try:
            supervisor.launch()
            step = supervisor.time(Window(settings=Settings(), warm=1, batches=20, replay=True))
            inline = supervisor.time(Window(settings=Settings(), warm=1, batches=8))
            one = supervisor.time(Window(settings=stock(1, persistent=True).settings, warm=4, batches=12))
        finally:
            launcher.close()
        shared = {"cores": CORES, "step": step.seconds / step.batches, "step_cpu": step.trainer_cpu}
        reading = max(0, inline.load - inline.load_cpu)
        alone = Costs(**shared, reading=reading, cpu=inline.load_cpu)
        costs = Costs(
            **shared, reading=reading, cpu=one.load_cpu, sending=one.worker_cpu - one.load_cpu, receiving=one.wait_cpu
        )
        real = store.need("grid", workload)["screened"]
        contenders = [stock(count, persistent=True) for count in _WORKER_COUNTS]
        return {
            "ratios": {
                each.describe(): true_speed(costs if each.settings.num_workers else alone, each.settings) / speeds[0]
                for each in contenders
                if (speeds := real.get(each.describe()))
            }
        }

    store.keep("calibrate", workload, measure)
