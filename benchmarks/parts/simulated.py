"""The search on simulated large machines, and the simulation against this real one."""

import optuna

from autotune.model.measure import Window
from autotune.model.settings import Settings
from autotune.search.launch.launch import Watch
from autotune.search.launch.launcher import Launcher
from autotune.search.launch.supervisor import Supervisor
from autotune.search.launch.target import model_target
from benchmarks.contenders import stock
from benchmarks.plan import CORES, ROOT, Plan
from benchmarks.simulation import contest
from benchmarks.simulation.queueing import Costs, true_speed
from benchmarks.store import Saved, Store

_SEEDS = 5
_WORKER_COUNTS = (0, 1, 2, 4, 8, 16)


def simulate(store: Store, _plan: Plan, name: str) -> None:
    def measure() -> Saved:
        runs = []
        for cores in contest.MACHINES:
            for scenario, costs in contest.scenarios(cores).items():
                for seed in range(_SEEDS):
                    answer, trials, seconds = contest.ours(costs, seed)
                    picks = {"autotune": answer}
                    for label, sampler in (
                        ("TPE", optuna.samplers.TPESampler),
                        ("random", optuna.samplers.RandomSampler),
                    ):
                        picks[f"{label}, as many trials"] = contest.plain(sampler, costs, seed, trials)
                        picks[f"{label}, 25 trials"] = contest.plain(sampler, costs, seed, contest.MOST_TRIALS)
                    shares = {key: true_speed(costs, pick) / contest.optimum(costs) for key, pick in picks.items()}
                    runs.append(
                        {"cores": cores, "scenario": scenario, "trials": trials, "seconds": seconds, "shares": shares}
                    )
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
