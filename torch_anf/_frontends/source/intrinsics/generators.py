"""Making a torch.Generator, and seeding, reading and setting its state."""

from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.pure_draws import seeded_state
from torch_anf._frontends.source.draws import MadeGenerator, own_state, set_state
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic


@intrinsic(torch.Generator)
def _make(m: Machine, device: Any = "cpu") -> Any:
    made = m.heap.born(m.run_outside(MadeGenerator, m.fixed(device)))
    with _compat.without_modes():
        state = made.get_state()
    m.heap.born(vars(made))["state"] = m.recorder.faked(state)
    return made


@intrinsic(torch.Generator.manual_seed)
def _manual_seed(m: Machine, generator: Any, seed: Any) -> Any:
    if type(seed) is int and 2**63 <= seed < 2**64:
        seed -= 2**64  # PyTorch takes both for the same seed, and only this one fits an operand.
    given = own_state(m, generator), m.attribute(generator, "device"), seed
    return set_state(m, generator, m.run_torch(seeded_state().overload, *given))


@intrinsic(torch.Generator.get_state)
def _get_state(m: Machine, generator: Any) -> Any:
    return m.run_torch(Tensor.clone, own_state(m, generator))


@intrinsic(torch.Generator.set_state)
def _restore(m: Machine, generator: Any, state: Tensor) -> Any:
    old = own_state(m, generator)
    if (state.dtype, state.device, state.shape) != (old.dtype, old.device, old.shape):
        raise Unsupported("a generator's state of another form")
    return set_state(m, generator, m.run_torch(Tensor.clone, state))
