"""`backward()`, as an inner gradient that is added to the `.grad` of each leaf that it reaches.

Where PyTorch's engine would do more than that, as when a parameter has hooks, the program is split
at the call, and the engine makes it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture import history
from torch_anf._capture.fallback import Split, Unsupported
from torch_anf._capture.gradients import Request
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import Raised


@intrinsic(Tensor.backward)
def _tensor_backward(
    m: Machine,
    tensor: Tensor,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    inputs: Any = None,
) -> None:
    _backward(m, tensor, gradient, retain_graph, create_graph, inputs=inputs)


@intrinsic(torch.autograd.backward)
def _backward(
    m: Machine,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    *,
    inputs: Any = None,
) -> None:
    recorder = m.recorder
    if recorder.rule or recorder.recompute:
        raise Unsupported("backward() in a backward, a hook or a checkpoint")
    retain_graph, create_graph = m.fixed((retain_graph, create_graph))
    ys = _tensors(m, tensors)
    douts = [None] * len(ys) if grad_tensors is None else _tensors(m, grad_tensors, or_none=True)
    if len(douts) != len(ys) or not all(y.requires_grad for y in ys):
        raise Raised(RuntimeError("backward() needs one gradient for each tensor with a history"))
    xs = _leaves_to_fill(m, ys, None if inputs is None else _tensors(m, inputs))
    if not xs:
        return
    request = Request(ys, xs, douts, bool(create_graph), allow_unused=True, shows_none=True)
    for leaf, gradient in zip(xs, Engine.of(m).for_backward(request)):
        if gradient is not None:
            _accumulate(m, leaf, gradient, request.create_graph)
    if not (create_graph if retain_graph is None else retain_graph) and not m.regions:
        m.grads.freed |= _edges_passed(m, ys, xs)


def _tensors(m: Machine, given: Any, or_none: bool = False) -> list[Any]:
    items = [given] if isinstance(given, Tensor) else list(m.iterate(given))
    if not items or not all(isinstance(x, Tensor) or (or_none and x is None) for x in items):
        raise Unsupported("backward() with something other than tensors")
    return [m.for_torch(item) for item in items]


def _leaves_to_fill(m: Machine, ys: list[Tensor], inputs: list[Tensor] | None) -> list[Tensor]:
    """Raises Split unless adding to their `.grad` is all that the engine would do."""
    recorder, reached = m.recorder, history.leaves_behind(ys)
    for key in reached.keys() & recorder.leaves.keys():
        source = Engine.of(m).input_at(recorder.leaves[key])
        if not source.real.is_leaf:
            raise Split("backward() through work from before the call")
        m.identities.note(source.stand_in)
    if inputs is None:
        # The others were made in a staged body, and ended with it.
        inputs = [x for x in reached.values() if x.requires_grad and recorder.is_bound(id(x))]
    elif not all(x.is_leaf and x.requires_grad for x in inputs):
        raise Split("backward() for inputs that are no leaves")
    leaves = list({id(x): x for x in inputs}.values())
    for leaf in leaves:
        m.grads.get(leaf)
        given = m.outside.input_for(m.for_torch(leaf))
        if _compat.has_hooks(leaf) or (
            given and m.outside.result_of_slot(_C.needs_engine, given.slot)
        ):
            raise Split("backward() to a parameter that has hooks")
    return leaves


def _accumulate(m: Machine, leaf: Tensor, gradient: Tensor, create_graph: bool) -> None:
    with torch.set_grad_enabled(create_graph):
        if (old := m.grads.get(leaf)) is not None:
            total = m.run_torch(Tensor.add if create_graph else Tensor.add_, old, gradient)
        elif create_graph or _compat.is_surely_contiguous(leaf):
            total = gradient
        else:  # A new grad is laid out as its leaf is.
            total = m.run_torch(lambda: _laid_out_as(leaf).copy_(gradient))
    m.grads.set(leaf, total)


def _laid_out_as(leaf: Tensor) -> Tensor:
    blank = torch.empty_like(leaf)
    return blank if blank.stride() == leaf.stride() else leaf.new_empty(leaf.shape)


def _edges_passed(m: Machine, ys: Sequence[Tensor], xs: Sequence[Tensor]) -> set[history.Edge]:
    """Those that the gradient surely passes. Behind a join it may pass only some."""
    starts = history.edges_of(ys)
    between = history.nodes_between(starts, history.edges_of(xs))
    passed = history.edges_behind(starts, stops=m.recorder.joins.keys())
    return {edge for edge in passed if edge[0] in between}
