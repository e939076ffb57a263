"""What is said of streams: mostly why a stage is not run ahead, or in only one worker."""

from autotune.findings.kind import Kind

_WORKERS = "num_workers, which changes its order, once it splits itself by worker (as webdataset and Hugging Face do)."
_SPLIT = f"Or set {_WORKERS}"

KINDS = {
    "stream_has_no_stage": Kind(
        "it is a stream whose time goes to reading itself, outside any function of one item",
        f"Move the work on each item into such a function, which can then run ahead. {_SPLIT}",
    ),
    "stream_is_read_by_all": Kind(
        "it is a stream, so the trainer and each added worker read all of it, and share out only its functions' calls",
        f"Set {_WORKERS}",
    ),
    "stage_takes_no_data": Kind(
        "the stream's {stage} gets {what} in each call, so a call made ahead cannot be matched with the real one",
        f"Pass it small plain values or arrays, such as a path or an index. {_SPLIT}",
    ),
    "stage_is_brief": Kind(
        "the stream's {stage} takes under {milliseconds:g} ms a call, too little to pay for checking one made ahead",
        f"Let it take several items at once. {_SPLIT}",
    ),
    "stream_waits_for_threads": Kind(
        "the stream waits for other threads to do its work, and their calls cannot be made ahead",
        f"Do that work after them, as by putting Hugging Face's map after shuffle and interleave_datasets. {_SPLIT}",
    ),
    "stream_needs_a_fork": Kind(
        "it is a stream, which only a forked worker on Linux can read ahead, and workers start by {method} here",
        f'On Linux, call multiprocessing.set_start_method("fork"). {_SPLIT}',
    ),
    "stream_unforeseen": Kind(
        "the stream's next items depend on the loop, another thread or earlier results, so no copy can foresee them",
        f"If it draws random numbers, give it a generator of its own. {_SPLIT}",
    ),
    "stream_fails_ahead": Kind(
        "a copy of the stream cannot run ahead, as it {what}",
        f"Let it only list its items, and fetch each in a function of that item. {_SPLIT}",
    ),
    "stream_draws_unforeseen": Kind(
        "the stream and the loop both draw from {shared}, so the stream's draws cannot be made ahead",
        "Give the stream a generator of its own.",
    ),
    "own_workers_cannot_fork": Kind(
        "its workers were forked, and the error says that the dataset does not survive that",
        'Pass multiprocessing_context="spawn" and persistent_workers=True to the loader, under a main guard.',
    ),
    "stage_draws": Kind(
        "the stream's {stage} draws from {generator}, so one worker makes the plain run's draws in turn",
        f"For more workers, make a generator within it, seeded from the item. {_SPLIT}",
    ),
    "stage_state_changes": Kind(
        "{path} changes between the calls of the stream's {stage}, which calls made ahead would miss",
        f"Pass it to that function as an argument. {_SPLIT}",
    ),
    "stage_returns_state": Kind(
        "the stream's {stage} returns {path} itself, which a worker could only copy", "Return a copy of it."
    ),
    "stage_result_cannot_travel": Kind(
        "the stream's {stage} changes or returns an object that a copy cannot stand for, such as a view, set or file",
        "Let it return new tensors, arrays or plain values, and write into no array that it is given.",
    ),
}
