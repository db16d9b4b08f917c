"""Finds the arguments of a call that is about to happen. `sys.monitoring` reports only the first."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from inspect import getattr_static
from types import CodeType, FrameType, MemberDescriptorType

_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")


def iter_named_arguments(frame: FrameType, offset: int) -> Iterator[object]:
    """Yield the values of the variables and attributes in the call at `offset` of `frame`. No user code is run."""
    for variable, *attributes in _list_dotted_names(frame.f_code, offset):
        value = frame.f_locals.get(variable, frame.f_globals.get(variable))
        for attribute in attributes:
            owner, value = value, getattr_static(value, attribute, None)
            if isinstance(value, MemberDescriptorType):  # A slot.
                value = getattr(owner, attribute, None)
        yield value


@lru_cache(maxsize=256)
def _list_dotted_names(code: CodeType, offset: int) -> list[list[str]]:
    """Return each name such as `self.log` within the source span of the call at `offset`, split at its dots."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.offset <= offset]
    call_start, names, is_in_name = _get_start(instructions[-1]), list[list[str]](), False
    for instruction in instructions:
        if instruction.opname.startswith(_VARIABLE_LOADS) or instruction.opname == "STORE_FAST_LOAD_FAST":
            loaded = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            if is_in_name := _get_start(instruction) >= call_start:
                names += [[name] for name in loaded]
        elif is_in_name and instruction.opname == "LOAD_ATTR":
            names[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_name = False
    return names


def _get_start(instruction: dis.Instruction) -> tuple[int, int]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno or 0, positions.col_offset or 0
