"""Copies of a function's code that raise as they enter a branch. The other branches run at full speed."""

import dis
import functools
import sys
import zlib
from collections.abc import Callable, Container, Iterator
from types import CodeType
from typing import ClassVar, NamedTuple

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
# These land beyond the instruction that they name.
_SKIPPING = ("FOR_ITER", "SEND")
_ENDS_IN_AN_ERROR = ("RAISE_VARARGS", "RERAISE")
_ENDINGS = ("RETURN_VALUE", "RETURN_CONST", *_ENDS_IN_AN_ERROR)
_MOST_CONSTANTS, _TRAP_BYTES = 255, 4


class Branch(NamedTuple):
    """A run of instructions with no jump into or within it. It has the same name in every process."""

    function: str
    start: int
    end: int


class Trap(BaseException):
    """Raised in place of a branch. `except Exception` lets it pass."""

    original: ClassVar[CodeType]
    on_entry: ClassVar[Callable[[Branch], None]]

    def __init__(self) -> None:
        offset, trap = sys._getframe(1).f_lasti, type(self)
        trap.on_entry(next(one for one in branches_of(trap.original) if one.start <= offset < one.end))


def with_traps(code: CodeType, spared: Container[object], on_entry: Callable[[Branch], None]) -> CodeType:
    """Return it with a trap in every other branch, also of the functions and comprehensions within it."""
    constants = [with_traps(one, spared, on_entry) if type(one) is CodeType else one for one in code.co_consts]
    raw = bytearray(code.co_code)
    for branch in branches_of(code):
        if branch not in spared:
            trap = bytes((dis.opmap["LOAD_CONST"], len(constants), dis.opmap["RAISE_VARARGS"], 1))
            filling = bytes((dis.opmap["NOP"], 0)) * ((branch.end - branch.start - _TRAP_BYTES) // 2)
            raw[branch.start : branch.end] = trap + filling
    constants.append(type("Trap", (Trap,), {"original": code, "on_entry": on_entry}))
    return code.replace(co_code=bytes(raw), co_consts=tuple(constants), co_stacksize=code.co_stacksize + 1)


def without_traps(code: CodeType) -> CodeType:
    last = code.co_consts[-1] if code.co_consts else None
    if isinstance(last, type) and issubclass(last, Trap):
        return last.original
    return code


def branches_of(code: CodeType) -> list[Branch]:
    """Return those that have room for a trap. Any that ends in an error is left out, as errors come from real loads."""
    if len(code.co_consts) > _MOST_CONSTANTS:
        return []
    name = f"{code.co_filename}:{code.co_firstlineno}:{zlib.crc32(code.co_code)}"
    return [Branch(name, start, end) for start, end in _spans(code)]


@functools.lru_cache(1024)
def _spans(code: CodeType) -> list[tuple[int, int]]:
    steps = list(dis.get_instructions(code))
    ends = [*(step.offset for step in steps[1:]), len(code.co_code)]
    handlers = {entry.target for entry in getattr(dis.Bytecode(code), "exception_entries", ())}
    targets = {step.argval for step in steps if step.opcode in _JUMPS} | handlers
    starts, spans, start = set(_starts(steps, ends)) - handlers, [], None
    for step, end in zip(steps, ends, strict=True):
        if step.offset in starts:
            start = step.offset
        if step.opcode in _JUMPS or step.opname in _ENDINGS or end in targets or end in starts:
            if start is not None and end - start >= _TRAP_BYTES and step.opname not in _ENDS_IN_AN_ERROR:
                spans.append((start, end))
            start = None
    return spans


def _starts(steps: list[dis.Instruction], ends: list[int]) -> Iterator[int]:
    """Yield the offsets at which the body, each way out of a jump, and each `except` begin."""
    names = [step.opname for step in steps]
    if first := next((name for name in ("RESUME", "GEN_START") if name in names), None):
        yield ends[names.index(first)]
    else:
        yield 0
    for step, end in zip(steps, ends, strict=True):
        if step.opname == "PUSH_EXC_INFO" or step.opname.startswith(("POP_JUMP", "JUMP_IF", "FOR_ITER")):
            yield end
        if step.opcode in _JUMPS and step.opname not in _SKIPPING and "NO_INTERRUPT" not in step.opname:
            yield step.argval
