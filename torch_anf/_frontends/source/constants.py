"""Decides a condition as the program is recorded, when only constant tensors go into it.

A solver asks `if alpha[i] == 1` of its table of coefficients in every step. Staged, that would be a
branch in the middle of the loop, and one whose paths often cannot be joined. So inside a loop, a
small tensor that the function holds is treated as a number is: it is a constant, under a guard,
until it has been seen to vary.
"""

import marshal
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import Value, is_own, map_operands, values_in
from torch_anf._frontends.source.guards import Input
from torch_anf._frontends.source.machine import Machine

MAX_CALLS = 32  # Behind one condition.
MAX_ELEMENTS = 256  # Of a tensor that is compared with its old values on every call.


def truth(m: Machine, tensor: Tensor) -> bool | None:
    """None, unless it is the same on every call that passes the guards."""
    if not m.hints.folds_constants:
        return None
    result = m.recorder.operand(m.recorder.faked(tensor))
    reals = dict(zip(m.recorder.root.parameters, m.recorder.constants))
    inputs = {x.value: x for x in m.outside.inputs}
    values = _behind(result, {*reals, *inputs})
    held = [inputs[value] for value in values if value in inputs]
    if not values or not all(_is_held(m, x) for x in held) or not are_unwritten(m, values):
        return None
    with _compat.without_modes(), _compat.no_autocast(), torch.no_grad():
        if any([_has_varied(m, x) for x in held]):
            return None
        try:
            known = bool(_evaluate(result, reals | {x.value: x.real for x in held}))
        except (RuntimeError, IndexError):  # The run raises it, if it gets here.
            return None
        for given in held:
            m.outside.pin_sizes(given.stand_in)
            m.outside.result_of_slot(_contents, given.slot)
    m.folded += values
    return known


def are_unwritten(m: Machine, values: list[Value]) -> bool:
    """Any two inputs may overlap, so a write to one counts against them all."""
    inputs = {x.value for x in m.outside.inputs}
    values = [*values, *inputs] if inputs.intersection(values) else values
    return not any(map(m.recorder.is_written, values))


def _behind(result: Value, sources: set[Value]) -> list[Value]:
    """All that the result is computed from. Nothing, unless that is a few plain operators."""
    values = [result]
    for value in values:
        if value not in sources:
            if len(values) > MAX_CALLS or not _is_repeatable(value):
                return []
            values += {x: None for x in values_in(value.args) if x not in values}
    return values


def _is_repeatable(call: Value) -> bool:
    if call.location is None or is_own(call.op):  # A parameter has no location.
        return call.location is not None and call.op == "getitem"
    op = operator_named(call.op)
    return not (op.is_random or op.is_custom or op.written or "empty" in op.name)


def _is_held(m: Machine, given: Input) -> bool:
    real = given.real
    is_small = isinstance(real, Tensor) and real.numel() <= MAX_ELEMENTS
    is_state = is_small and not real.requires_grad and not m.outside.is_argument(given.slot)
    return is_state and bool(m.recorder.loop_starts)


def _contents(tensor: Tensor) -> bytes:
    return marshal.dumps(tensor.tolist(), 2)  # This version's bytes depend on the values alone.


def _has_varied(m: Machine, given: Input) -> bool:
    return m.outside.guards.has_varied(Input(given.slot, _contents(given.real), given.value))


def _evaluate(value: Any, known: dict[Value, Any]) -> Any:
    if not isinstance(value, Value):
        return value
    if value not in known:
        args = map_operands(lambda x: _evaluate(x, known), value.args)
        is_item = value.op == "getitem"
        known[value] = args[0][args[1]] if is_item else operator_named(value.op)(*args)
    return known[value]
