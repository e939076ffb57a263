"""What can be found against a way of loading. Code passes and tests kinds; only this table has words."""

import string
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from autotune.units import format_size

# Which settings a finding rules out in a search, besides the one that it was found on.
Scope = Literal[
    "processes", "this_many", "persistence", "pooled", "threads", "any_thread", "queue", "cache", "pinning", "setting"
]


@dataclass(frozen=True, init=False)
class Finding:
    """A kind from `KINDS`, with the hashable details that its templates name."""

    kind: str
    scope: Scope
    details: tuple[tuple[str, Any], ...]

    def __init__(self, kind: str, scope: Scope | None = None, **details: Any) -> None:
        usual_scope = KINDS[kind].scope
        vars(self).update(kind=kind, scope=scope or usual_scope, details=tuple(sorted(details.items())))

    @property
    def cause(self) -> str:
        return _Wording().format(KINDS[self.kind].cause, **dict(self.details))

    @property
    def fix(self) -> str:
        return _Wording().format(KINDS[self.kind].fix, **dict(self.details))

    @property
    def undecided(self) -> bool:
        return KINDS[self.kind].undecided

    @property
    def topic(self) -> tuple[str, ...]:
        """The same for findings that differ only in their figures."""
        return self.kind, *(value for _, value in self.details if isinstance(value, str))

    def detail(self, name: str, default: Any = None) -> Any:
        return dict(self.details).get(name, default)

    def scoped(self, scope: Scope) -> "Finding":
        return Finding(self.kind, scope, **dict(self.details))

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class Kind(NamedTuple):
    """Templates for `str.format`. Also, `{name:size}` shows bytes, and `{name:?text}` shows text if name is true."""

    cause: str
    fix: str
    scope: Scope = "setting"
    undecided: bool = False  # could not be verified, as opposed to shown wrong


class _Wording(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("?"):
            return format_spec[1:] if value else ""
        return format_size(value) if format_spec == "size" else format(value, format_spec)


def _unverified(why: str, fix: str, scope: Scope) -> Kind:
    return Kind(f"could not verify it: {why}", fix, scope, undecided=True)


def _uncacheable(why: str) -> Kind:
    return Kind(f"the dataset cannot be cached: {why}", _CACHE_BENEATH, "cache")


_BY_HAND = "Give it `**profile.loader` from a search with a plain DataLoader."
_SHARD_IT = "Split the stream in __iter__ by get_worker_info().id and .num_workers."
_SEE_THE_LOG = "The traceback is in the log."
_MORE_RAM = "Free RAM, or raise --ram-budget."
_CACHE_BENEATH = "Put autotune.cached(dataset, ram_gb=...) beneath the part that varies."
_COPIED = "every worker gets a copy of %s, so they all repeat the same random numbers"
_RESEED = "Draw from torch's, NumPy's or Python's global generator, or seed yours from get_worker_info().seed."
_NEEDS_RAM = "it needs about {needed:size} of RAM, of {usable:size} usable"
_LISTS = "{copies_lists:? Each worker also copies the dataset's Python lists; NumPy arrays would stay shared.}"

KINDS: dict[str, Kind] = {
    # Handles and pickling
    "shared_handle": Kind(
        "workers would share {handle}, opened before they start, and can read each other's data",
        "Open it on first use inside __getitem__ or __iter__, so that each worker has its own.",
        "processes",
    ),
    "bound_to_thread": Kind(
        "the {handle} is bound to the thread that opened it",
        "Open one for each thread with threading.local; SQLite also takes check_same_thread=False.",
        "any_thread",
    ),
    "file_of_two_loaders": _unverified(
        "another loader may use the file in {path} while a thread reads it",
        "Open the file for each sample, or once for each thread.",
        "any_thread",
    ),
    "unpicklable": Kind(
        "{part} cannot be pickled, and {method} sends the dataset to its workers that way",
        "Use a module-level function or class (or functools.partial), and open handles on first use.",
        "processes",
    ),
    # Other data than the user's settings give
    "differs_in_threads": Kind(
        "threads got other data than your settings do: they share a file position or other state of the dataset",
        "Keep that state in local variables or a threading.local, or guard it with a lock.",
        "threads",
    ),
    "differs_without_workers": Kind(
        "without worker processes the dataset gives other data than your settings do",
        "Do what worker_init_fn does on first use inside the dataset.",
    ),
    "differs_in_workers": Kind(
        "workers gave other data than your settings do for the same indices and seeds",
        "Make a sample depend only on its index, not on the worker, earlier samples or an inherited handle.",
        "processes",
    ),
    "fails_without_workers": Kind(
        "without workers the dataset fails with {error}", "Let it work without a worker's id."
    ),
    "fails_in_thread": Kind("in a thread the dataset fails with {error}", _SEE_THE_LOG, "any_thread"),
    # Random numbers
    "copied_generator": Kind(_COPIED % "the random generator {name}", _RESEED, "processes"),
    "copied_seed": Kind(_COPIED % "the seed of {name}", _RESEED, "processes"),
    "copied_state": Kind(_COPIED % "a random generator or counter in the dataset", _RESEED, "processes"),
    "unseedable": _unverified(
        "samples are random in a way that no seed controls",
        "Draw from torch's, NumPy's or Python's generators.",
        "threads",
    ),
    "thread_would_draw": Kind(
        "the dataset draws from the global random generators, so with a loading thread a seeded run would not repeat",
        "Pass --threads if that is acceptable.",
        "queue",
    ),
    # Changes between epochs
    "frozen_epoch": Kind(
        "persistent workers keep their first copy of the dataset, so they miss {change} and replay that epoch",
        "Keep the epoch in shared memory, such as a multiprocessing.Value, or pass it through the sampler.",
        "persistence",
    ),
    "counts_its_epochs": Kind(
        "the dataset changes itself from epoch to epoch, and this setting would freeze or alter that",
        "Set the epoch from the training loop with set_epoch(), instead of counting inside the dataset.",
        "persistence",
    ),
    "loop_may_change_it": _unverified(
        "your loop may call {change} between epochs, which persistent workers never see",
        "If it never does, set persistent_workers yourself; else keep that state in shared memory.",
        "persistence",
    ),
    "stream_changes_itself": _unverified(
        "the stream's __iter__ changes the dataset, which restarted workers forget",
        "Keep per-epoch state in local variables, and set the epoch with set_epoch().",
        "persistence",
    ),
    # Sharding a stream
    "unsharded": Kind(
        "the stream is not sharded between workers, so they repeat each other's samples", _SHARD_IT, "this_many"
    ),
    "shards_repeat": Kind(
        "the stream has only {shards} shards, and further workers repeat their samples",
        "Split the data into more shards, and let a worker without one yield nothing.",
        "this_many",
    ),
    "too_few_shards": Kind(
        "the stream has fewer shards than workers: only {most_workers} of them get data",
        "Split the data into more shards.",
        "this_many",
    ),
    "loses_samples": Kind(
        "the stream loses samples: {arrived} of {expected} arrive",
        "Shard so that the remainder is delivered too, such as with items[id::num_workers].",
    ),
    "random_stream": _unverified("it ignores the worker id and draws its samples at random", _SHARD_IT, "this_many"),
    "samples_alike": _unverified("its samples cannot be told apart", "Yield an id with each sample.", "this_many"),
    # The cache
    "cache_needs_length": _uncacheable("it is not a map-style dataset with a length"),
    "cache_needs_numbers": _uncacheable("its indices are not whole numbers"),
    "cache_depends_on_epoch": _uncacheable("its samples can depend on the epoch ({path})"),
    "cache_random": _uncacheable("its samples are random"),
    "cache_outdated": _uncacheable("{what} has changed since its samples were stored"),
    "cache_cannot_watch": _uncacheable("it holds too much in memory to be watched for changes"),
    "cache_gets_whole_batches": _uncacheable("its __getitems__ returns whole batches, not samples"),
    "cache_cannot_pickle": _uncacheable("its samples cannot be pickled ({error})"),
    "samples_may_change": _unverified("{change} may change samples", _CACHE_BENEATH, "cache"),
    "no_room_for_cache": Kind("too little RAM is left to cache a useful share", _MORE_RAM, "cache"),
    # Pinning
    "pinning_ruled_out": Kind("pinning is ruled out", "", "pinning"),
    "not_pinned": Kind(
        "batches of type {type} did not arrive pinned",
        "Give {type} a pin_memory() method; the `pipeline` answer pins it without one.",
        "pinning",
    ),
    "pinning_failed": Kind(
        "the driver could not pin that much memory",
        "Use fewer workers or less prefetch, or leave pinning off.",
        "pinning",
    ),
    # Forecast not to fit
    "needs_ram": Kind(_NEEDS_RAM, "Free or add RAM." + _LISTS),
    "needs_ram_budget": Kind(_NEEDS_RAM, "Raise --ram-budget to {enough_gb:.1f}GB." + _LISTS),
    "needs_shm": Kind(
        "it needs about {needed:size} of /dev/shm, of {free:size} free",
        "Start the container with --shm-size={enough_gb}g.",
    ),
    "needs_files": Kind(
        "it can need {needed} open files, of {allowed} allowed", "Raise the limit with `ulimit -n {enough}`."
    ),
    # How a launch ended
    "no_main_guard": Kind(
        "the script has no main guard, so every spawned worker would run it again",
        'Put its training code under `if __name__ == "__main__":`.',
        "processes",
    ),
    "cuda_in_fork": Kind(
        "the dataset uses CUDA, which a forked worker cannot",
        "Keep the dataset on the CPU and move batches in the step, or try --start-method spawn.",
        "processes",
    ),
    "out_of_shm": Kind("/dev/shm filled up", "Give the container more with --shm-size (or --ipc=host)."),
    "out_of_files": Kind("it ran out of file descriptors", "Raise the limit, such as with `ulimit -n 8192`."),
    "out_of_vram": Kind(
        "CUDA ran out of memory", "Free VRAM, or use a smaller batch; keep the dataset's tensors on the CPU."
    ),
    "out_of_ram": Kind(
        "it ran out of RAM", "Free RAM (on Windows, enlarge the page file), or make samples smaller.", "this_many"
    ),
    "ram_ran_low": Kind("it was stopped because only {left:size} of RAM was left", _MORE_RAM),
    "over_ram_budget": Kind("it was stopped because it went over {budget:size} of RAM", _MORE_RAM),
    "worker_killed": Kind(
        "a worker was killed",
        "Look for the kernel's out-of-memory killer in `dmesg`, or a crash in native code in the log.",
        "this_many",
    ),
    "trainer_killed": Kind("the training process was killed", "Look for the kernel's out-of-memory killer in `dmesg`."),
    "hung": Kind(
        "it hung{place:? at }{place}",
        "Look there for a lock, connection or thread pool that was made before the workers started.",
        "this_many",
    ),
    "crashed": Kind("it failed with {error}", _SEE_THE_LOG, "this_many"),
    # Loaders that we leave alone
    "no_loader": Kind(
        "no DataLoader was seen, so there is nothing to tune", "autotune works on torch.utils.data.DataLoader."
    ),
    "not_a_dataloader": Kind("{type} is not a torch DataLoader", "Set its workers by its own arguments."),
    "stateful_loader": Kind(
        "{type} is stateful, and its saved state would not load under other worker settings",
        "Tune with a plain DataLoader, then give its settings to a run that starts from scratch.",
    ),
    "own_iterator": Kind("{type} makes its own iterator", _BY_HAND),
    "own_workers": Kind("{type} starts its workers in a way of its own ({context})", _BY_HAND),
    "already_iterating": Kind("{type} has already started an iterator of its own", "Use `autotune run` instead."),
    "own_error": Kind("autotune failed with {error}", "Please report that."),
    # Parts of a profile that cannot be followed
    "profile_not_applied": Kind(
        "the profile was not applied",
        "Name the training loader in the profile, as `workload: {{loader: FILE:LINE}}`. Seen: {places}.",
    ),
    "no_such_start_method": Kind("the start method {method} does not exist on {platform}", "The default is used."),
    "threads_on_a_stream": Kind(
        "thread workers need a map-style dataset, and this one is a stream, so the profile is not applied",
        "Set `pipeline.worker_kind` to process, or search again.",
    ),
    "stream_count_changed": Kind(
        "warning: this stream gets {new} workers instead of {own}, which changes the order of its samples",
        "A run that resumes by skipping batches repeats and loses samples unless it keeps the count it began with.",
    ),
    "init_has_other_count": Kind(
        "warning: worker_init_fn was written for {own} workers, and now runs in {new}",
        "If it sets the dataset up or deals out shards, samples will be wrong or lost; `autotune search` checks that.",
    ),
    # What sends a running feed back to the user's settings
    "dataset_changed": Kind(
        "{path} changed in the middle of an epoch, which batches loaded ahead would miss",
        "Change it between epochs, or pass it through the sampler's indices.",
    ),
    "sampler_keeps_position": Kind(
        "the sampler keeps its position in {path}, which reading ahead would move",
        "Keep the position in a local variable of __iter__, and count batches in the loop.",
    ),
    "loop_writes_to_sampler": Kind(
        "{path} changed in the middle of an epoch, which any batches already read ahead have missed",
        "Change it between epochs.",
    ),
    "sampler_shares_generator": Kind(
        "the sampler draws from {generator} as it goes, so reading ahead would change the order of draws",
        "Give the sampler a generator of its own.",
    ),
    "sampler_drew_early": Kind(
        "the sampler was read ahead and drew from {generator} out of turn, so the run differs from the plain one",
        "Give the sampler a generator of its own.",
    ),
    "sampler_writes_to_dataset": Kind(
        "the sampler writes to {path}, which reading ahead would do too early", "Pass that through its indices."
    ),
    "ticket_cannot_be_copied": Kind("what the sampler yields ({type}) cannot be copied", "Yield lists of indices."),
    "stream_shares_generator": Kind("the stream's new workers would all draw the same from {generator}", _RESEED),
    "script_would_run_again": Kind(
        "{script} has no main guard, so every worker that {method} starts would run it again",
        'Put its training code under `if __name__ == "__main__":`.',
        "processes",
    ),
    "workers_cannot_start": Kind(
        "workers could not start ({error})", "The dataset must be picklable where workers are not forked.", "processes"
    ),
    "worker_lost": Kind(
        "a worker died (pid {pid})",
        "Look for an exit or a crash in the dataset, or for the kernel's out-of-memory killer in `dmesg`.",
    ),
    "worker_hung": Kind(
        "a worker delivered nothing for {seconds:.0f} s",
        "Look for a lock, connection or thread pool that was made before the workers started.",
    ),
    "batch_not_received": Kind("a worker's batch could not be received ({error})", "Check `ulimit -n`."),
    "batch_not_finished": Kind("a batch could not be pinned or copied ({error})", "Leave pinning off."),
    "fails_elsewhere": Kind(
        "loading failed under the new settings ({error})",
        "It must work in any worker, and give batches that can be pickled.",
    ),
    "loading_writes": Kind(
        "loading writes to {path}, which depends on one process loading every batch in turn",
        "Make a sample depend on its index alone. To keep samples in memory, use --cache.",
    ),
    "differs_from_own_way": Kind(
        "a batch{field:?'s part }{field} came out otherwise than under your settings",
        "Make a sample depend only on its index and on Python's, NumPy's or torch's generators.",
    ),
    # What a live run keeps to
    "is_a_stream": Kind(
        "it is a stream, whose samples depend on its worker count",
        "If it splits itself between workers, raise num_workers for a new run; `autotune search` can check that.",
    ),
    "is_a_datapipe": Kind("it is a DataPipe", "Raise num_workers by hand; `autotune search` can find how far."),
    "only_watching": Kind("--watch changes nothing", "Drop --watch to have it tuned."),
    "has_a_profile": Kind("it follows a profile", "Leave the profile out of wrap() to have it tuned."),
    "batches_on_device": Kind("its batches are already on the {device} device", "Move them there in the step."),
    "holds_a_position": Kind("the dataset reads on from {path}", "Make a sample depend on its index alone."),
    "newer_than_workers": Kind(
        "{path} has changed since your workers started, and new ones would see that",
        "Change the dataset between epochs, with workers that do not persist.",
    ),
    "ram_is_short": Kind("only {left:size} of RAM is left{is_budget:? in the budget}", _MORE_RAM),
    "files_are_short": Kind("only {left} file descriptors are left", "Raise the limit with `ulimit -n`."),
    "vram_is_full": Kind(
        "only {share:.0%} of VRAM is free, and pinning can then slow steps many times over",
        "Free VRAM, or pass --pin-memory allow.",
    ),
    "steps_slowed": Kind(
        "steps have become {ratio:.1f} times as slow, as they can with pinned memory on Windows and WSL",
        "Pass --pin-memory allow to pin anyway.",
    ),
    "cores_are_full": Kind("loading and training keep the cores busy", "Decode less, or use more cores."),
    "draws_under_exact": Kind(
        "the dataset draws from {generator}, and other workers would draw differently", "Drop --exact to allow that."
    ),
}
