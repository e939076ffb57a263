"""Everyone's pick, re-timed side by side, and the gains that the search promised."""

from benchmarks import racing
from benchmarks.contenders import CEILING, Contender, loader_answer, rules, stock
from benchmarks.parts.tuners import searched_answer
from benchmarks.plan import CORES, Plan
from benchmarks.store import Saved, Store


def race(store: Store, plan: Plan, workload: str) -> None:
    """Whoever has no saved pick is left out, and their targets go unmeasured."""
    entrants = rules(CORES)
    for part in ("loadtune", "grid"):
        if saved := store.load(part, workload):
            entrants[part] = Contender.from_saved(saved["pick"])
    if saved := store.load("search", workload):
        entrants |= {"loader": loader_answer(saved["profile"]), "best": searched_answer(store, "search", workload)}
    if store.load("threads", workload):
        entrants["threads"] = searched_answer(store, "threads", workload)
    for part in ("spdl", "nodes"):
        if saved := store.load(part, workload):
            entrants[part] = Contender.from_saved(saved["pick"])
    entrants["ceiling"] = CEILING
    settings = {name: contender.describe() for name, contender in entrants.items()}

    def measure() -> Saved:
        speeds = racing.race(racing.timer_for(workload), entrants, plan.rounds, plan.window_seconds)
        return {"settings": settings, "speeds": speeds}

    store.keep("race", workload, measure, [settings, plan.rounds, plan.window_seconds])


def promises(store: Store, plan: Plan, workload: str) -> None:
    profile = store.need("search", workload)["profile"]
    answers = {"loader": loader_answer(profile), "pipeline": searched_answer(store, "search", workload)}
    promised = {key: gain for key in answers if (gain := profile["evidence"].get(key, {}).get("gain"))}
    entrants = {"default": stock(0), **{key: answers[key] for key in promised}} if promised else {}

    def measure() -> Saved:
        speeds = racing.race(racing.timer_for(workload), entrants, plan.rounds, plan.promise_seconds / plan.rounds)
        return {"promised": promised, "speeds": speeds, "seconds_each": plan.promise_seconds}

    store.keep("promises", workload, measure, [plan.rounds, plan.promise_seconds])
