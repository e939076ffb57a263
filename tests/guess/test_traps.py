"""Code with traps runs as before within the branches that are spared, and raises at any other."""

import contextlib
import types
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.dataset.traps import Trap, with_traps, without_traps
from autotune.guess.branches import branches_run
from autotune.guess.state.recording import Recording


def conditions(number, note):
    if number % 2:
        note("odd")
    elif number % 3 == 0 and number > 6:
        note("large")
    return note("five") if number == 5 else number < 9 or note("nine")


def loops(number, note):
    for step in range(number % 4):
        if step == 2:
            note("break")
            break
        note("for")
    while number > 8:
        number -= 1
        note("while")
    return [note("within") for one in range(number) if one == 6]


def handlers(number, note):
    try:
        with contextlib.nullcontext():
            return [1][number % 3] // (number % 2)
    except IndexError as error:
        note(type(error).__name__)
    except:  # noqa: E722
        note("bare")
    finally:
        if number == 7:
            note("finally")


def generators(number, note):
    def inner():
        yield from range(number % 3)
        if number > 5:
            yield note("inner")

    return list(inner()), (lambda: note("lambda"))() if number % 4 == 0 else None


def cases(number, note):
    match divmod(number, 4):
        case (0, _):
            note("first")
        case (_, 1) | (_, 2):
            note("middle")


def outcome_of(function, number):
    return function(number, (notes := []).append), notes


@pytest.mark.parametrize("function", [conditions, loops, handlers, generators, cases])
@given(rehearsed=st.integers(0, 12), later=st.integers(0, 12))
def test_a_run_does_nothing_that_the_recorded_one_did_not(function, rehearsed, later):
    recording, entered, notes = Recording(), [], []
    _, allowed = recording.of(partial(outcome_of, function, rehearsed))
    code = with_traps(function.__code__, branches_run(recording), entered.append)
    trapped = types.FunctionType(code, globals())
    assert (outcome_of(trapped, rehearsed), entered) == (outcome_of(function, rehearsed), [])
    with contextlib.suppress(Trap):
        result = trapped(later, notes.append)
    assert set(notes) <= set(allowed)
    assert entered or (result, notes) == outcome_of(function, later)
    assert without_traps(code) is function.__code__
