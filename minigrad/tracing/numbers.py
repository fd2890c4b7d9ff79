"""Finding out whether a Python float, such as that of `loss.item()`, is only returned.

A compiled function may return such a float, but must not compute or branch with it. A tracer cannot
see what Python does with a float, so this module reads the caller's bytecode. The float counts as
returned only if it reaches `return` through nothing but variables, tuples, lists and dicts.
"""

from __future__ import annotations

import dis
import functools
import types
from enum import IntEnum
from typing import Any, NamedTuple


class Fate(IntEnum):
    DROPPED = 0
    RETURNED = 1
    USED = 2  # also when the bytecode is too hard to follow


class _Instruction(NamedTuple):
    offset: int
    name: str
    argument: Any
    pushed: int  # how many more values the stack holds afterwards


# These put a value on the stack, and touch none that is there.
LOADS = {"LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_SMALL_INT", "PUSH_NULL"}
BUILDS = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"}
# These reach deeper into the stack than their net effect shows, or transfer control.
UNCLEAR = ("JUMP", "SWAP", "COPY", "ROT", "DUP", "YIELD", "FOR_ITER", "RETURN", "RAISE", "UNPACK")


def fate(frame: types.FrameType | None, caller: types.FrameType) -> Fate:
    """What happens to the result of the call that `frame` is making, until it reaches `caller`."""
    while frame and frame is not caller:
        found = _fate_in(frame.f_code, frame.f_lasti)
        if found is not Fate.RETURNED:
            return found
        frame = frame.f_back
    return Fate.RETURNED if frame else Fate.USED


@functools.lru_cache(1024)
def _fate_in(code: types.CodeType, offset: int) -> Fate:
    if "locals" in code.co_names or "vars" in code.co_names:
        return Fate.USED
    instructions = _instructions(code)
    at = max(n for n, each in enumerate(instructions) if each.offset <= offset)
    if instructions[at].name == "PRECALL":  # In Python 3.11, PRECALL may already make the call.
        at += 1
    is_call = instructions[at].name.startswith("CALL")
    return _follow(instructions, at, frozenset()) if is_call else Fate.USED


def _follow(instructions: list[_Instruction], start: int, seen: frozenset[str]) -> Fate:
    """The fate of the value that the instruction at `start` leaves on top of the stack."""
    above = 0  # how many values lie on top of it
    for _, name, argument, pushed in instructions[start + 1 :]:
        if not above and name == "POP_TOP":
            return Fate.DROPPED
        if not above and name == "RETURN_VALUE":
            return Fate.RETURNED
        if not above and name == "STORE_FAST" and argument not in seen:
            loads = [
                n
                for n, each in enumerate(instructions)
                if each.name == "LOAD_FAST" and each.argument == argument
            ]
            fates = [_follow(instructions, n, seen | {argument}) for n in loads]
            return max(fates, default=Fate.DROPPED)
        if name in BUILDS and above + pushed <= 0:  # It is now inside the container on top.
            above = 0
        elif name in LOADS or (above and above + pushed > 0):
            above += pushed
        else:
            return Fate.USED
        if any(word in name for word in UNCLEAR):
            return Fate.USED
    return Fate.USED


def _instructions(code: types.CodeType) -> list[_Instruction]:
    """The bytecode, with the differences between Python's versions evened out."""
    found = []
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "").replace("_CHECK", "").replace("_AND_CLEAR", "")
        if name.count("_FAST") == 2:  # Two instructions in one, as LOAD_FAST_LOAD_FAST is.
            for kind, variable in zip(name.split("_")[::2], each.argval):
                pushed = 1 if kind == "LOAD" else -1
                found.append(_Instruction(each.offset, f"{kind}_FAST", variable, pushed))
        elif name not in ("NOP", "EXTENDED_ARG"):
            pushed = dis.stack_effect(each.opcode, each.arg)
            found.append(_Instruction(each.offset, name, each.argval, pushed))
    return found
