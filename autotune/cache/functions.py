"""Keeping the results of the user's own functions: those that are marked, and those that are found to be pure."""

import functools
import inspect
import math
import os
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from autotune.cache import place
from autotune.cache.candidates import candidates
from autotune.cache.effects import OPENCV_DRAWS, READS_UNSEEN, conduct_seen, process_settings
from autotune.cache.estimate import Survey, hit_seconds
from autotune.cache.file_arguments import FileArguments
from autotune.cache.files import Stamps, announce_read, changed_file, files_read, may_change_unseen
from autotune.cache.inputs import Inputs, Unknowable
from autotune.cache.openers import patch_openers
from autotune.cache.parts import Parts, Terms, costs, current, forget_output, serving
from autotune.cache.slowdown import Slowdown
from autotune.cache.store import Store, shared_store
from autotune.cache.values import editable_parts, key_of, pack_exactly
from autotune.dataset.contents import MISSING, Opaque
from autotune.dataset.digest import digest
from autotune.dataset.generators import global_generators, marks, states_kept
from autotune.dataset.summary import length_of
from autotune.patches import restore_in_place, surround, surround_in_place
from autotune.stamps import stamp_of

# These read through a map of their own, which nothing shows.
_UNSEEN_READERS = {"safe_open", "memory_map", "lmdb"}
# A first call may import, or open what later ones use.
_MOST_STRIKES = 3
# Native code may draw unseen, as a tokenizer's dropout does, and only now and then change a result by that.
_REPEATED_CALLS, _REPEATED_SECONDS = 8, 0.05
# A helper that a tokeniser calls for each letter would be several times as slow under our patch.
_MOST_QUICK_CALLS, _QUICK_SECONDS = 64, hit_seconds(4, 0)
_VARIES = "it gives another result each time"
_TOO_QUICK = "it is too quick to gain"


@dataclass
class _Standing(Opaque):
    """What this process has seen of one function."""

    is_marked: bool
    samples: int = 0  # of its dataset
    repeats: int = 0
    repeated_seconds: float = 0
    strikes: int = 0  # calls in a row that could not be kept
    quick_calls: int = 0  # in a row, of those that were only passed on
    refusal: str | None = None
    unpatch: Callable[[], None] = lambda: None
    key_seconds: float = math.inf  # the least so far, as any one may be interrupted
    remembered: Stamps = field(default_factory=list)  # files that a package reads once, for all later calls
    file_arguments: FileArguments = field(default_factory=FileArguments)
    slowdown: Slowdown = field(default_factory=Slowdown)


class _Watching(threading.local):
    """Whether this thread is in a call whose reads are being counted."""

    is_on = False


_wrapped: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
_watching = _Watching()


def marked(function: FunctionType) -> Callable[..., Any]:
    """Return the function, with its results kept for the node."""
    if _node_store():  # now, so that it outlives the workers
        patch_openers()
    _wrapped.add(function)
    standing = _Standing(is_marked=True)

    @functools.wraps(function)
    def keeping(*arguments: Any, **options: Any) -> Any:
        parts = current()
        if parts is None and (store := _node_store()):
            parts = Parts(Terms(store, is_asked_for=True), Survey())
        return _call(parts, standing, function, arguments, options)

    return keeping


@functools.cache
def _node_store() -> Store | None:
    if os.environ.get(place.OFF_VARIABLE):
        return None
    try:
        return shared_store(may_use_ram=True)
    except OSError as error:
        warnings.warn(f"autotune.cached keeps nothing: {error}. Set TMPDIR to a folder on a local disk.", stacklevel=3)
        return None


def install(dataset: Any) -> None:
    """Each passes its calls through unless this thread loads for a cache that was asked for."""
    patch_openers()
    samples = 0
    if not isinstance(dataset, IterableDataset):  # a stream's `__len__` may read all of it
        samples = length_of(dataset) or 0
    for owner, name in candidates(dataset):
        function = vars(owner)[name] if name else owner
        if hasattr(function, "__wrapped__") or function in _wrapped or inspect.isgeneratorfunction(function):
            continue
        wrapper = partial(_try, standing := _Standing(is_marked=False, samples=samples))
        if function.__closure__:
            surround(owner, name, wrapper)
        else:
            surround_in_place(SimpleNamespace(**{function.__name__: function}), function.__name__, wrapper)
            standing.unpatch = partial(restore_in_place, function)
        _wrapped.add(inspect.unwrap(function))


def _try(standing: _Standing, function: FunctionType, /, *arguments: Any, **options: Any) -> Any:
    if standing.refusal or standing.quick_calls >= _MOST_QUICK_CALLS:
        standing.unpatch()
    elif (parts := current()) and parts.terms.is_asked_for and not _watching.is_on:
        return _call(parts, standing, function, arguments, options)
    began = time.perf_counter()
    made = function(*arguments, **options)
    is_quick = time.perf_counter() - began < _QUICK_SECONDS
    standing.quick_calls = standing.quick_calls + 1 if is_quick else 0
    return made


def _call(
    parts: Parts | None,
    standing: _Standing,
    function: FunctionType,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    make = partial(function, *arguments, **options)
    if parts is None or standing.refusal or _watching.is_on:
        return make()
    results: list[Any] = []
    try:
        with parts.store.kept_open():
            made, objection = _recall(parts, standing, make, results)
    except Exception as error:
        if any(frame.f_code is function.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        made, objection = next(iter(results), MISSING), f"autotune failed on it ({type(error).__name__}: {error})"
    standing.strikes = standing.strikes + 1 if objection else 0
    if objection and (standing.strikes >= _MOST_STRIKES or objection.startswith(("it draws", _VARIES))):
        standing.refusal = parts.survey.functions[function.__name__] = objection
        if standing.is_marked:
            warnings.warn(f"autotune.cached does not keep {function.__name__}: {objection}.", stacklevel=3)
    if made is MISSING:
        return make()
    return made


def _recall(parts: Parts, standing: _Standing, make: "partial[Any]", results: list[Any]) -> tuple[Any, str | None]:
    """Return the result, or MISSING if it was not called, and what speaks against keeping it.

    `results` gets it as soon as it is made, so that no later error has the function called twice.
    """
    began, function = time.perf_counter(), make.func
    try:
        inputs = _inputs_of(make)
    except Unknowable as error:
        return MISSING, str(error)
    if readers := inputs.names & _UNSEEN_READERS:
        return MISSING, f"it reads files through {min(readers)}, which cannot be watched"
    if inputs.names & OPENCV_DRAWS and "cv2" in inputs.names:
        return MISSING, "it draws random numbers"
    standing.key_seconds = min(standing.key_seconds, time.perf_counter() - began)
    # The first entry names the files that the call reads. Their stamps lead to the result, or to other such files.
    listed_at, listed = inputs.key, []
    while (paths := parts.get(listed_at)) is not MISSING:
        stamps = [(path, stamp_of(path)) for path in paths]
        listed_at = key_of(listed_at, stamps) or b""
        listed.append(paths)
        if (kept := parts.get(_key_with(inputs, stamps))) is not MISSING:
            for path in paths:
                announce_read(path)
            parts.survey.functions[function.__name__] = None
            return parts.checked(kept, make, is_decoded=False), None
    made, stamps, objection = _observe(parts.survey, make, inputs, standing, results)
    if not (objection or standing.is_marked or costs[function].hits_pay):
        objection = _TOO_QUICK
    source = _index_in(make, standing) or stamps
    stamps = list(dict.fromkeys(stamps + standing.remembered))
    if (
        objection
        or changed_file(stamps)
        or any(may_change_unseen(path) for path, stamp in stamps if stamp and stamp[2])
    ):
        return made, objection
    if standing.is_marked:
        forget_output()
    parts.has_new_source = bool(source) and parts.is_new(key_of(function.__name__, source) or b"")
    if standing.is_marked or parts.may_come_again(inputs.key):
        if (paths := [path for path, _ in stamps]) not in listed:
            parts.note(listed_at, paths)
        parts.keep(_key_with(inputs, stamps), made, is_decoded=False)
        parts.survey.functions[function.__name__] = None
    return made, None


def _index_in(make: "partial[Any]", standing: _Standing) -> list[int]:
    """Return its one argument, if that may be a sample's index. Like a file, it gets the benefit of the doubt."""
    given = [one for one in (*make.args, *make.keywords.values()) if not isinstance(one, Dataset)]
    if len(given) == 1 and type(given[0]) is int and 0 <= given[0] < standing.samples:
        return given
    return []


def _inputs_of(make: "partial[Any]") -> Inputs:
    assert isinstance(make.func, FunctionType)
    return Inputs(make.func, make.args, make.keywords)


def _key_with(inputs: Inputs, stamps: Stamps) -> bytes:
    return key_of(inputs.key, stamps, os.getcwd(), torch.get_default_dtype(), process_settings()) or b""


def _observe(
    survey: Survey, make: "partial[Any]", inputs: Inputs, standing: _Standing, results: list[Any]
) -> tuple[Any, Stamps, str | None]:
    generators = global_generators()
    rng_states = marks(generators)
    _watching.is_on = True
    try:
        watched = conduct_seen(follows_calls=not standing.is_marked)
        with files_read() as noted, serving(None), watched as conduct, standing.file_arguments.noted(noted):
            results.append(made := make())
    finally:
        _watching.is_on = False
    cost = costs[make.func]
    key_seconds = standing.key_seconds if cost.timings else 0  # a first key reads the code
    cost.add(conduct.seconds, key_seconds + hit_seconds(4, 0))
    stamps = list(dict.fromkeys(noted))
    if marks(generators) != rng_states:
        return made, stamps, "it draws random numbers"
    if effects := conduct.effects_that_count(is_vouched_for=standing.is_marked):
        return made, stamps, f"it {effects[0]}"
    if conduct.has_asked_a_server and not standing.is_marked:
        return made, stamps, "it asks a server"
    if conduct.has_read_beyond(stamps):
        return made, stamps, f"it {READS_UNSEEN}"
    began = time.thread_time()
    if not (objection := _objection_to(made, stamps, make, inputs, standing)):
        with serving(None):
            survey.own_seconds += standing.slowdown.watching_seconds(conduct, make)
    survey.own_seconds += time.thread_time() - began
    return made, stamps, objection


def _objection_to(made: Any, stamps: Stamps, make: "partial[Any]", inputs: Inputs, standing: _Standing) -> str | None:
    try:
        if _inputs_of(make).key != inputs.key:
            return "it changes its arguments, its object or a global"
        pack_exactly(made)
    except Exception as error:  # whatever the result's own pickling raises
        return f"its result cannot be kept ({error})"
    if standing.is_marked or standing.repeats >= _REPEATED_CALLS or standing.repeated_seconds > _REPEATED_SECONDS:
        return None
    # Seeding leaves no mark where it finds the same state. Only the main thread may move the generators to see that.
    generators = global_generators() if threading.current_thread() is threading.main_thread() else []
    with serving(None), states_kept(generators):
        for generator in generators:
            generator.draw()
        rng_states = marks(generators)
        began = time.perf_counter()
        with files_read() as read_again, FileArguments().noted(read_again):
            again = make()  # which has just been seen to have no effect
        standing.remembered += [one for one in stamps if one not in read_again]
        standing.repeated_seconds += time.perf_counter() - began
        if marks(generators) != rng_states:
            return "it draws random numbers, or seeds them"
    if digest(again) != digest(made):
        return _VARIES
    if editable_parts(made) & editable_parts(again):
        return "it returns what the dataset holds"
    standing.repeats += 1
    return None
