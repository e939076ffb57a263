"""What speaks against a setting: its data, its memory, or how it ended."""

from autotune.findings.kind import MORE_RAM, RESEED, Kind, unverified

_SHARD_IT = "Split the stream in __iter__ by get_worker_info().id and .num_workers."
_SEE_THE_LOG = "Its output, with any traceback, is in the log."
_COPIED = "every worker gets a copy of %s, so they all repeat the same random numbers"
_NEEDS_RAM = "it needs about {needed:size} of RAM, of {usable:size} usable"
_LISTS = "{copies_lists:? Each worker also copies the dataset's Python lists; NumPy arrays would stay shared.}"

KINDS = {
    # Handles and pickling
    "shared_handle": Kind(
        "workers would share {handle}, opened before they start, and can read each other's data",
        "Open it on first use inside __getitem__ or __iter__, so that each worker has its own.",
        "processes",
    ),
    "shared_scratch_file": Kind(
        "loading overwrites {path} for one batch after another, so workers can read each other's data",
        "Give each sample a file of its own, as tempfile does.",
        "processes",
    ),
    "bound_to_thread": Kind(
        "the {handle} is bound to the thread that opened it",
        "Open one for each thread with threading.local; SQLite also takes check_same_thread=False.",
        "any_thread",
    ),
    "file_of_two_loaders": unverified(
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
    "differs_without_workers": Kind(
        "without worker processes the dataset gives other data than your settings do",
        "Do what worker_init_fn does on first use inside the dataset.",
    ),
    "differs_in_workers": Kind(
        "workers gave other data than your settings do for the same indices and seeds",
        "Make a sample depend only on its index, not on the worker, earlier samples, or a shared handle or file.",
        "processes",
    ),
    "fails_without_workers": Kind(
        "without workers the dataset fails with {error}", "Let it work without a worker's id."
    ),
    "fails_in_thread": Kind("in a thread the dataset fails with {error}", _SEE_THE_LOG, "any_thread"),
    # Random numbers
    "copied_generator": Kind(_COPIED % "the random generator {name}", RESEED, "processes"),
    "copied_seed": Kind(_COPIED % "the seed of {name}", RESEED, "processes"),
    "copied_state": Kind(_COPIED % "a random generator or counter in the dataset", RESEED, "processes"),
    "thread_would_draw": Kind(
        "the dataset draws from the global random generators, so with a loading thread a seeded run would not repeat",
        "For a stream, pass --threads if that is acceptable.",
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
    "loop_may_change_it": unverified(
        "your loop may {change} between epochs, which persistent workers never see",
        "If it never does, set persistent_workers yourself; else keep that state in shared memory.",
        "persistence",
    ),
    "keeps_samples": unverified(
        "loading keeps {each:size} of every batch in memory, which each worker would fill anew",
        "If that is a cache, use --cache instead: it keeps one copy for all workers.",
        "processes",
    ),
    "leaks": Kind(
        "loading leaks about {each:size} with every batch, which only workers that restart give back",
        "Find what the dataset or its decoder leaves open or holds on to.",
        "persistence",
    ),
    "stream_changes_itself": Kind(
        "the stream carries state from one pass to the next, which restarted workers forget",
        "Keep per-epoch state in local variables, and set the epoch with set_epoch().",
        "persistence",
    ),
    "one_order": Kind(
        "the stream is shuffled anew for each epoch, but this many workers would replay one order",
        "Split the data into more shards, so that each worker has several to shuffle.",
        "this_many",
    ),
    # Sharding a stream
    "unsharded": Kind(
        "the stream is not sharded between workers, so they repeat each other's samples", _SHARD_IT, "this_many"
    ),
    "shares_overlap": Kind(
        "the workers' shares of the stream overlap, so they repeat some samples and lose others",
        "Split by get_worker_info().id before any shuffle, or shuffle with a seed that all workers share.",
        "this_many",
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
    "other_epoch_length": Kind(
        "an epoch would have {batches} batches instead of {expected}{rank:? on rank }{rank}",
        "Make each worker's share a whole number of batches, or end the epoch by a count in the loop.",
        "this_many",
    ),
    "longer_epoch": Kind(
        "an epoch would have more than its {expected} samples",
        "If each worker ends the epoch by a count, divide that count by get_worker_info().num_workers.",
        "this_many",
    ),
    "random_samples": unverified(
        "its samples differ from one epoch to the next", "Yield an id with each sample.", "this_many"
    ),
    "stream_too_long": unverified(
        "the stream is too long to read whole, so its epoch may not keep its samples and length",
        "Its start shows no repeats. If you know that it splits itself evenly, make this setting by hand.",
        "this_many",
    ),
    "random_stream": unverified("it ignores the worker id and draws its samples at random", _SHARD_IT, "this_many"),
    "samples_alike": unverified("its samples cannot be told apart", "Yield an id with each sample.", "this_many"),
    # Pinning
    "pinning_ruled_out": Kind("pinning is ruled out", "", "pinning"),
    "pinning_shows_edits": Kind(
        "your loop edits its batches in place, and a non_blocking copy from pinned memory could read that",
        "Edit a clone, or the copy on the device.",
        "pinning",
    ),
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
    "loop_keeps_batches": Kind(
        "your loop keeps its batches, and from torch's workers each holds open files: {needed} in an epoch, "
        "of {allowed} allowed",
        "Loop over the loader again instead of using itertools.cycle, or clone the tensors that you keep.",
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
    "ram_ran_low": Kind("it was stopped because only {left:size} of RAM was left", MORE_RAM),
    "over_ram_budget": Kind("it was stopped because it went over {budget:size} of RAM", MORE_RAM),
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
}
