"""Joining webdataset's neighbouring stages into one function, so that a decoded image never has to travel."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from autotune import patches
from autotune.imports import when_imported

# Each turns one sample into one or none, and keeps nothing.
_OF_ONE_SAMPLE = ("_decode", "_map", "_map_dict", "_map_tuple", "_rename", "_select", "_to_tuple")
_reading = threading.local()


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """Pipelines that this thread starts meanwhile are joined."""
    _patch()
    earlier, _reading.is_on = getattr(_reading, "is_on", False), True
    try:
        yield
    finally:
        _reading.is_on = earlier


@functools.cache
def _patch() -> None:
    when_imported("webdataset.pipeline", lambda module: patches.surround(module.DataPipeline, "iterator1", _start))


def _start(original: Any, pipeline: Any) -> Any:
    if not getattr(_reading, "is_on", False):
        return original(pipeline)
    source, stages = pipeline.invoke(pipeline.pipeline[0]), pipeline.pipeline[1:]
    for is_of_one_sample, run in groupby(stages, _is_of_one_sample):
        if is_of_one_sample:
            source = pipeline.invoke(functools.partial(_joined, list(run)), source)
            continue
        for stage in run:
            source = pipeline.invoke(stage, source)
    return source


def _is_of_one_sample(stage: Any) -> bool:
    filters = sys.modules["webdataset.filters"]
    is_filter = type(stage) is filters.FilterFunction
    return is_filter and any(stage.f is getattr(filters, name, None) for name in _OF_ONE_SAMPLE)


def _joined(stages: list[Any], source: Any) -> Iterator[Any]:
    for sample in source:
        if (results := decode_and_map(sample, *stages)) is None:
            return
        yield from results


def decode_and_map(sample: Any, *stages: Any) -> list[Any] | None:
    """None if an error handler has ended the stream. Such a stage does not ask for another sample."""
    source = one = _Once(sample)
    for stage in stages:
        source = stage(source)
    results = list(source)
    if not one.was_asked_again:
        return None
    return results


class _Once:
    """A source of one sample."""

    def __init__(self, sample: Any) -> None:
        self._sample = sample
        self.was_asked_again = False

    def __iter__(self) -> Iterator[Any]:
        yield self._sample
        self.was_asked_again = True
