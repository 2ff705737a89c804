"""Says from a function's bytecode whether a call's result only ever serves to tell things apart."""

import dis
import functools
import inspect
from collections.abc import Mapping, Set
from types import CodeType, FrameType

# Each instruction that takes a key, with the key's depth below the top of the stack.
_KEY_DEPTHS = {
    "BINARY_SUBSCR": 0,
    "CONTAINS_OP": 1,
    "DELETE_SUBSCR": 0,
    "MAP_ADD": 1,
    "SET_ADD": 0,
    "STORE_SUBSCR": 0,
}
_METHODS_OF_KEYS = {"add", "discard", "get", "pop", "setdefault"}
_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD"}
_MAKE_ONE_VALUE = _CALLS | {"BINARY_OP", "BINARY_SUBSCR", "BUILD_LIST", "BUILD_TUPLE"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_VARIABLES = {"LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
_IDLE = {"CACHE", "EXTENDED_ARG", "NOP", "PRECALL"}


def _pushed_by(step: dis.Instruction) -> int:
    """Return by how much it grows the stack. Python 3.11 splits a call's effect in two."""
    if step.opname in _IDLE:
        return 0
    extra = -(step.arg or 0) if step.opname == "CALL" and "PRECALL" in dis.opmap else 0
    return extra + dis.stack_effect(step.opcode, step.arg, jump=False)


def _receiver_of_a_lookup(steps: list[dis.Instruction], position: int) -> str | None:
    """Return the dotted name whose such method takes the value that `position` leaves, if any."""
    values = 0
    for earlier in range(position, 0, -1):
        values += _pushed_by(steps[earlier])
        if values == 1 and steps[earlier].opname not in _ATTRIBUTES:
            break
    else:
        return None
    names: list[str] = []
    for step in (step for step in reversed(steps[:earlier]) if step.opname not in _IDLE):
        names.insert(0, str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval))
        if step.opname not in _ATTRIBUTES:
            is_variable = step.opname in _VARIABLES or "LOAD_FAST" in step.opname
            return ".".join(names[:-1]) if is_variable and names[-1] in _METHODS_OF_KEYS else None
    return None


def _ends_as_a_key(
    steps: list[dis.Instruction], position: int, is_fresh: bool, receivers: list[str]
) -> bool:
    """Follow the value that the instruction at `position` has put on the stack."""
    if receiver := _receiver_of_a_lookup(steps, position):
        receivers.append(receiver)
        return True
    depth = 0
    for later, step in enumerate(steps[position + 1 :], position + 1):
        name = (
            "BINARY_SUBSCR" if step.argrepr == "[]" and step.opname == "BINARY_OP" else step.opname
        )
        if _KEY_DEPTHS.get(name) == depth:
            return True
        if name == "COMPARE_OP" and depth < 2:
            # A noted address that is compared later has to be one that lasts.
            return is_fresh and step.argval in ("==", "!=")
        if name == "BUILD_TUPLE" and depth < step.argval:
            return _ends_as_a_key(steps, later, is_fresh, receivers)
        if name == "STORE_FAST" and depth == 0:
            loads = [n for n, other in enumerate(steps) if _loads(other, step.argval)]
            return is_fresh and all(
                isinstance(steps[n].argval, str) and _ends_as_a_key(steps, n, False, receivers)
                for n in loads
            )
        loads_only = name.startswith("LOAD_") and (name not in _ATTRIBUTES or depth > 0)
        is_above = name in _MAKE_ONE_VALUE and depth + _pushed_by(step) > 0
        if not (name in _IDLE or name == "PUSH_NULL" or loads_only or is_above):
            return False
        depth += _pushed_by(step)
    return False


def _loads(step: dis.Instruction, variable: str) -> bool:
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return "LOAD_FAST" in step.opname and variable in names


@functools.lru_cache(maxsize=4096)
def _containers_if_a_key(code: CodeType, offset: int) -> list[str] | None:
    steps = list(dis.get_instructions(code))
    position = max(n for n, step in enumerate(steps) if step.offset <= offset)
    position += steps[position].opname == "PRECALL"
    callee = next(step for step in reversed(steps[:position]) if step.opname not in _IDLE)
    is_direct = steps[position].opname in _CALLS and str(callee.argval).endswith("data_ptr")
    receivers: list[str] = []
    return receivers if is_direct and _ends_as_a_key(steps, position, True, receivers) else None


def _is_container(frame: FrameType, dotted: str) -> bool:
    """A library's kernel may be called `add` too."""
    variable, *attributes = dotted.split(".")
    value = frame.f_locals.get(variable, frame.f_globals.get(variable))
    for name in attributes:
        value = inspect.getattr_static(value, name, None)
    return isinstance(value, Mapping | Set)


def is_only_a_key(frame: FrameType) -> bool:
    """Return whether the result of the frame's running call is only hashed, or compared at once.

    In doubt it is False.
    """
    receivers = _containers_if_a_key(frame.f_code, frame.f_lasti)
    return receivers is not None and all(_is_container(frame, name) for name in receivers)
