"""Reading from a function's bytecode which names it uses, and how."""

import dis
import functools
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Literal

Use = Literal["adds", "looks up", "reads all"]

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_WAYS_TO_A_MODULE = ("import_module", "__import__", "modules")
_SEEDINGS = (("random", "seed"), ("random", "manual_seed"), ("torch", "manual_seed"))
NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")


@functools.lru_cache(8192)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yield it, and the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner(constant)


@functools.lru_cache(8192)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the attributes and globals that it can name, also in strings."""
    names: list[str] = []
    for one in with_inner(code):
        names += one.co_names
        names += [constant for constant in one.co_consts if type(constant) is str and constant.isidentifier()]
    return tuple(dict.fromkeys(names))


@functools.lru_cache(8192)
def globals_in(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_operands(code, _GLOBAL_OPERATIONS)))


def takes_attribute(code: CodeType, name: str) -> bool:
    """Unlike `names_in`, this tells `time.time` from `time.sleep`."""
    steps = (step for one in with_inner(code) for step in instructions_of(one))
    return any(step.argval == name and step.opname not in (*_GLOBAL_OPERATIONS, "IMPORT_NAME") for step in steps)


@functools.lru_cache(8192)
def seedings_in(code: CodeType) -> tuple[int, ...]:
    """Return the offsets at which it seeds a global generator."""
    if not any(name in code.co_names for _, name in _SEEDINGS):
        return ()
    return tuple(step.offset for owner, step in pairwise(instructions_of(code)) if _is_a_seeding(owner, step))


def _is_a_seeding(owner: dis.Instruction, step: dis.Instruction) -> bool:
    return step.opname in NAMED_LOADS and (owner.argval, step.argval) in _SEEDINGS


@functools.lru_cache(8192)
def assigned_in(code: CodeType) -> tuple[str, ...]:
    """Return the attributes that it can set."""
    if "setattr" in (names := names_in(code)):
        return names
    return tuple(_operands(code, ("STORE_ATTR",)))


@functools.lru_cache(8192)
def imports_in(code: CodeType) -> tuple[str, ...]:
    return tuple(_operands(code, ("IMPORT_NAME",)))


@functools.lru_cache(8192)
def packages_asked_for(code: CodeType) -> frozenset[str] | None:
    """Return those that it imports by a call or takes from `sys.modules`, or None if it may work out a name."""
    packages = set()
    for one in with_inner(code):
        steps = [step for step in instructions_of(one) if step.opname != "PUSH_NULL"]
        for asking, argument, following in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
            if asking.argval not in _WAYS_TO_A_MODULE:
                continue
            is_the_only_argument = "CALL" in following.opname or following.opname == "BINARY_SUBSCR"
            if not (argument.opname == "LOAD_CONST" and is_the_only_argument):
                return None
            packages.add(str(argument.argval).partition(".")[0])
    return frozenset(packages)


def _operands(code: CodeType, operations: tuple[str, ...]) -> Iterator[str]:
    """Faster than `dis` by ten times, which counts over the hundreds of functions of a library."""
    wanted = {dis.opmap[name] for name in operations}
    shifted = dis.opmap["LOAD_GLOBAL"] if sys.version_info >= (3, 11) else None
    for one in with_inner(code):
        raw, extension = one.co_code, 0
        for operation, low in zip(raw[::2], raw[1::2], strict=True):
            operand, extension = extension | low, 0
            if operation == dis.EXTENDED_ARG:
                extension = operand << 8
            elif operation == dis.opmap["IMPORT_NAME"] and operation in wanted:
                yield from (step.argval for step in instructions_of(one) if step.opname == "IMPORT_NAME")
            elif operation in wanted:
                yield one.co_names[operand >> (operation == shifted)]


def uses_of(name: str, code: CodeType) -> Iterator[Use]:
    """Yield what it does with the container that goes by this name, each time that it takes hold of it."""
    for one in with_inner(code):
        if name not in one.co_names + one.co_freevars + one.co_cellvars:
            continue
        for step, following in pairwise(instructions_of(one)):
            if step.opname in NAMED_LOADS and step.argval == name:
                yield _use(following)


def _use(following: dis.Instruction) -> Use:
    if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        if following.argval in ("append", "extend", "add"):
            return "adds"
        if following.argval in ("get", "setdefault"):
            return "looks up"
        return "reads all"
    is_key_next = following.opname.startswith("LOAD_")
    if is_key_next or following.opname == "CONTAINS_OP" or "NONE" in following.opname:
        return "looks up"
    return "reads all"


def catches_everything(code: CodeType) -> bool:
    """Whether it has a bare `except`, or the like, in which `NewCode` would run code that was never checked."""
    if "BaseException" in names_in(code):
        return True
    for one in with_inner(code):
        steps = instructions_of(one)
        handlers = {step.argval for step in steps if step.opname == "SETUP_FINALLY"}  # Python 3.10
        for earlier, step in pairwise(steps):
            if step.opname == "POP_TOP" and (earlier.opname == "PUSH_EXC_INFO" or step.offset in handlers):
                return True
    return False
