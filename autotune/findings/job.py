"""What is said inside a real job."""

from autotune.findings.kind import MORE_RAM, RESEED, Kind

_BY_HAND = "Give it `**profile.loader` from a search with a plain DataLoader."
_SPAWNED = "With a main guard and a dataset that can be pickled, spawned workers are tried too."

KINDS = {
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
        "worker_init_fn was written for {own} workers, so it keeps them instead of {new}",
        "It may set the dataset up or deal out shards. A profile from `autotune search` has checked that.",
    ),
    "init_for_other_count": Kind(
        "worker_init_fn has not run in that many of torch's workers, and may hold their count or set up the dataset",
        "`autotune search` can check that.",
    ),
    # What sends a running feed back to the user's settings
    "dataset_changed": Kind(
        "{path} changed in the middle of an epoch, which batches loaded ahead would miss",
        "Change it between epochs, or pass it through the sampler's indices.",
    ),
    "memo_differs": Kind(
        "{path} holds a result that was edited, or that loading would no longer compute",
        "Call its cache_clear() when what it reads changes, and leave its results as they are.",
    ),
    "sampler_keeps_position": Kind(
        "the sampler keeps its position in {path}, which reading ahead would move",
        "Keep the position in a local variable of __iter__, and count batches in the loop.",
    ),
    "loop_writes_to_sampler": Kind(
        "{path} changed in the middle of an epoch, which any batches already read ahead have missed",
        "Change it between epochs.",
    ),
    "stream_shares_generator": Kind("the stream's new workers would all draw the same from {generator}", RESEED),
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
        "It must work in a worker too, with batches that can be pickled. " + _SPAWNED,
    ),
    "import_reads_changing_file": Kind(
        "each worker reads {path} as it imports the script, and that file changes",
        "Read it under the main guard, and give what it holds to the dataset.",
    ),
    "runs_unwatched_code": Kind(
        "loading keeps running code of {name} that no earlier batch ran, and whose state was not checked",
        "Import and define all that it calls before the loop, or raise num_workers yourself.",
    ),
    "loading_writes": Kind(
        "loading writes to {path}, which depends on one process loading every batch in turn",
        "Make a sample depend on its index alone: count or record in the loop, and keep shards in an lru_cache.",
    ),
    "opens_anew": Kind(
        "loading opens {path} anew, which the trainer must do itself before workers can go on",
        "Leave it open until the job ends.",
    ),
    "writes_and_fails": Kind(
        "loading writes to {path} and then raises an error, after which added workers must start anew",
        "Note bad samples in the loop, where you catch the error.",
    ),
    "keeps_a_draw": Kind(
        "{path} may keep random results, which each worker would draw anew",
        "Seed a generator of its own from the arguments, or fill the cache before the loop.",
    ),
    "differs_from_own_way": Kind(
        "a batch{field:?'s part }{field} came out otherwise than under your settings",
        "Make a sample depend only on its index and on Python's, NumPy's or torch's generators.",
    ),
    "cap_changes_batches": Kind(
        "with native threads capped, a batch{field:?'s part }{field} differed by more than rounding",
        "They stay as you set them.",
    ),
    # What a live run keeps to
    "cap_under_exact": Kind(
        "native threads crowd the workers, and capping them can change the last bits of a sum",
        "Drop --exact to allow that.",
    ),
    "is_a_stream": Kind(
        "it is a stream, whose samples depend on its worker count",
        "If it splits itself between workers, raise num_workers for a new run; `autotune search` can check that.",
    ),
    "is_a_datapipe": Kind("it is a DataPipe", "Raise num_workers by hand; `autotune search` can find how far."),
    "trial_is_open": Kind(
        "its last pass ended during a trial of {settings}", "More passes over this loader will see that through."
    ),
    "only_watching": Kind("--watch changes nothing", "Drop --watch to have it tuned."),
    "has_a_profile": Kind("it follows a profile", "Leave the profile out of wrap() to have it tuned."),
    "batches_on_device": Kind("its batches are already on the {device} device", "Move them there in the step."),
    "holds_a_position": Kind("the dataset reads on from {path}", "Make a sample depend on its index alone."),
    "weight_under_autocast": Kind(
        "loading uses {path} under autocast, whose cache of weights cannot be checked",
        "Freeze that model with requires_grad_(False), or fetch batches outside autocast.",
    ),
    "holds_device_tensor": Kind(
        "loading can reach {path}, which is on an accelerator and must not go to a worker",
        "Give the dataset and the collate function only what they need, on the CPU.",
    ),
    "file_cannot_be_shared": Kind(
        "{path} is a file that is open for writing, or whose position workers would share",
        "Open it only for reading, and on first use. To log, write plain text.",
    ),
    "file_is_mapped": Kind(
        "loading reads {path}, which the job can change unseen through a memory map",
        "Give the dataset that map itself, or close the map before training.",
    ),
    "uses_weights": Kind("loading uses a model's weights, which change as it trains", "Raise num_workers yourself."),
    "too_large_to_watch": Kind(
        "{path} is too large to check for changes before each batch",
        'Open a memory map with mode="r", or raise num_workers yourself.',
    ),
    "keeps_a_reference": Kind(
        "loading stores in {path} a reference to an object of the dataset, which a worker cannot hand back",
        "Store a copy or an index there, or raise num_workers yourself.",
    ),
    "reads_too_many_entries": Kind(
        "one batch can reach more objects in {path} than are worth checking for changes",
        "Raise num_workers yourself, if nothing edits them within an epoch.",
    ),
    "loading_has_effect": Kind(
        "loading {what}, which must happen once and in turn",
        "Do that in the loop or beforehand, or raise num_workers yourself if it may happen early and side by side.",
    ),
    "loading_keeps_state": Kind(
        "loading reads {path} as earlier batches left it, which several workers cannot",
        "Make a sample depend on its index alone, and count in the loop.",
    ),
    "loading_is_collective": Kind(
        "loading calls a collective of torch.distributed, which all ranks must do in turn", "Call it in the loop."
    ),
    "batch_is_the_datasets": Kind(
        "its batches hold {path} itself, which a worker could only copy", "Put a copy of it into the batch."
    ),
    "init_has_effect": Kind(
        "worker_init_fn {what}, so it must run only in your own workers", "Raise num_workers yourself."
    ),
    "import_has_effect": Kind(
        "importing the script writes a file or starts a program, which every spawned worker would repeat",
        'Move that under `if __name__ == "__main__":`.',
    ),
    "fork_deadlocks": Kind(
        "a forked worker waits for a thread, pool or queue that only the trainer has",
        "Open readers and pools on first use, not in __init__. If you already do, raise num_workers yourself. "
        + _SPAWNED,
    ),
    "sampler_unforeseen": Kind(
        "the sampler's indices depend on what happens during the epoch, so batches cannot be loaded ahead",
        "Change it only between epochs. If it draws random numbers, give it a generator of its own.",
    ),
    "sampler_has_effect": Kind(
        "the sampler {what}, so a copy of it cannot run ahead",
        "Do that in the loop, or raise num_workers yourself if it may happen early.",
    ),
    "draws_unforeseen": Kind(
        "{generator} is set before each batch, or was seeded like another, so the draws cannot be made ahead",
        "Seed inside __getitem__, from the index.",
    ),
    "draws_natively": Kind(
        "loading draws from {generator}, whose state a worker cannot take over",
        "Draw from torch's, NumPy's or Python's generators.",
    ),
    "not_for_a_thread": Kind(
        "loading draws random numbers, has effects or runs too much Python to be checked in a thread",
        "Use worker processes.",
    ),
    "runs_new_code": Kind(
        "some batches run code that was not seen to be harmless, which a thread may not do early",
        "Move rare branches and eval out of loading.",
    ),
    "newer_than_workers": Kind(
        "{path} has changed since your workers started, and new ones would see that",
        "Change the dataset between epochs, with workers that do not persist.",
    ),
    "ram_is_short": Kind("only {left:size} of RAM is left{is_budget:? in the budget}", MORE_RAM),
    "files_are_short": Kind("only {left} file descriptors are left", "Raise the limit with `ulimit -n`."),
    "vram_is_full": Kind(
        "only {share:.0%} of VRAM is free, and pinning can then slow steps many times over",
        "Free VRAM, or pass --pin-memory allow.",
    ),
    "batch_is_edited": Kind(
        "your loop has begun to edit batches in place, and a non_blocking copy from pinned memory may have read that",
        "Pass --pin-memory never, or edit a clone.",
    ),
    "steps_slowed": Kind(
        "steps have become {ratio:.1f} times as slow, as they can with pinned memory on Windows and WSL",
        "Pass --pin-memory allow to pin anyway.",
    ),
    "no_room_for_workers": Kind(
        "more workers would not fit the job's RAM, file descriptors or limit on workers",
        "Free RAM, or raise --ram-budget or `ulimit -n`.",
    ),
    "cores_are_full": Kind("loading and training keep the cores busy", "Load with less work, or use more cores."),
    "own_workers_compete": Kind(
        "your workers share the cores with a step that uses several",
        "Try num_workers=0, which `autotune search` can time, or load with less work.",
    ),
    "storage_is_saturated": Kind(
        "more workers delivered no more, with cores to spare, so they take turns at the storage or at a lock",
        "Copy the data to a faster disk, read less of it, or hold the lock for less time.",
    ),
    "epochs_are_short": Kind(
        "its passes average {batches:.1f} batches, and nothing can be loaded ahead of a new iterator",
        "If it trains, keep one iterator for many steps, with a sampler that runs on.",
    ),
    "workers_still_starting": Kind(
        "the workers that were to be tried had not finished their imports", "A longer job will try them."
    ),
    "workers_start_slowly": Kind(
        "under {method} a worker takes seconds to start, more than this loader has yet lost",
        "A longer job will try them.",
    ),
    "seeds_once": Kind(
        "loading seeds a generator in its first batch alone, so each later one draws on from the one before",
        "Seed in every sample, from its index.",
    ),
    "draws_under_exact": Kind(
        "the dataset draws from {generator}, and other workers would draw differently",
        "Raise num_workers yourself, or leave out --exact and torch's deterministic mode if you use them.",
    ),
    # What could help a step that is the limit
    "float32_without_tf32": Kind(
        "it multiplies in float32, with neither autocast nor TF32",
        'Try torch.autocast, or torch.set_float32_matmul_precision("high"); both change the results a little.',
    ),
    "float32_without_autocast": Kind(
        "it multiplies float32 tensors without autocast", "Try torch.autocast, which changes the results a little."
    ),
    "copy_blocks": Kind("the copy from pinned memory at {place} blocks", "Pass non_blocking=True."),
    "vram_has_room": Kind(
        "VRAM peaked at {share:.0%}", "There is room for a larger batch, which changes the training."
    ),
}
