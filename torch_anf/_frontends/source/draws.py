"""torch.Generator. Its state is a tensor, which each draw reads and replaces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import Operator, operator_named, tensors_in
from torch_anf._capture.pure_draws import pure_draw
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING


class MadeGenerator(torch.Generator):
    """One that the program makes. As an attribute, its state is joined as any other is."""

    state: Tensor


def _state(m: Machine, generator: Any) -> Any:
    if isinstance(generator, MadeGenerator):
        return generator.state
    m.identities.note(generator)
    return m.outside.state(generator)


def own_state(m: Machine, generator: Any) -> Any:
    if (state := _state(m, generator)) is MISSING:
        raise Unsupported("reading or setting the state of a default generator")
    return state


def set_state(m: Machine, generator: Any, state: Tensor) -> Any:
    if isinstance(generator, MadeGenerator):
        m.heap.touch(vars(generator))["state"] = state
    else:
        m.outside.write("state", generator, None, state)
    return generator


def for_torch(m: Machine, generator: torch.Generator) -> torch.Generator | None:
    """An operator draws from the default generator if it is given none."""
    m.attribute(generator, "device")  # It is a constant of each draw.
    m.generators[_compat.generator_id(generator)] = generator
    return None if _state(m, generator) is MISSING else generator


def draw(m: Machine, op: Operator, args: Sequence[Any]) -> Any:
    """Records a random operator, one of whose arguments is a generator."""
    recorder = m.recorder
    (wrapper,) = (x for x in args if isinstance(x, torch.Generator))
    if (generator := m.generators.get(_compat.generator_id(wrapper))) is None:
        raise Unsupported("a generator that torch itself holds")
    if m.runner.batches.is_open:
        raise Unsupported("a draw from a generator under vmap")
    if recorder.recompute:  # PyTorch would draw other numbers in backward.
        raise Unsupported("a draw from a generator inside a checkpoint")
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)):
        raise Unsupported(f"the gradient of {op.name} with a generator")
    strides = list(args[0].stride()) if op.written else []
    given = [_state(m, generator), generator.device, strides]
    result, state = recorder.call(pure_draw(op), [*given, *(x for x in args if x is not wrapper)])
    set_state(m, generator, state)
    return recorder.call(operator_named("copy_"), [args[0], result]) if op.written else result
