"""Finds where a finished recording must be cut into pieces, for autograd's sake.

After `q = x.detach().requires_grad_()`, autograd knows nothing of q, which exists only in the IR.
That will do for an inner gradient. But if q is returned, or a tensor whose only history is q, the
caller must see a real leaf. So the program is cut after that line, and PyTorch makes the leaf. A
gradient whose path then crosses a cut becomes a call of the engine, which may need more leaves.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.pieces import passes_a_list, written_by
from torch_anf._capture.trace import Trace, Value
from torch_anf._frontends.source import leaves
from torch_anf._frontends.source.autograd.engine import Engine, call_engine
from torch_anf._frontends.source.guards import Input
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.results import Template


def _new_leaf(values: Sequence[Tensor]) -> list[Tensor]:
    return [values[0].detach().requires_grad_()]


def _new_parameter(requires_grad: bool, values: Sequence[Tensor]) -> list[Tensor]:
    return [nn.Parameter(values[0].detach(), requires_grad)]


class _HiddenLeaves(torch.autograd.Function):
    """Stands for a history that leads only to leaves inside a loop, which nobody can name."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, leaf: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[None, None]:
        return None, None


def _with_hidden_leaves(values: Sequence[Tensor]) -> list[Tensor]:
    return [_HiddenLeaves.apply(values[0], torch.empty(0, requires_grad=True))]


def cut(m: Machine, template: Template) -> None:
    """Turns calls of the root into steps."""
    engine, cutter = Engine.of(m), _Cutter(m)
    engine.adopt_earlier()
    if not m.keeps_histories:
        return
    results = [x for x in template.values if x is not None]
    for result in results:
        leaves.keep_leaves_out_of_joins(m, result)
        if _compat.is_new_parameter(result):
            cutter.make_real(result, history.edges_of(results))
    orphans = cutter.give_history([*history.edges_of(results), *engine.needs_history])
    for result in results if orphans else ():
        if orphans.intersection(history.edges_of([result])):
            orphans.remove(history.edge_of(result))
            _give_hidden_history(m, template, result)
    while cutter.convert_a_gradient():
        pass
    if passes_a_list(m.recorder.root):
        engine.rules.keep_inline(*engine.rules.late)
        raise Unsupported("a list that a loop fills before autograd runs, and that is read after")
    is_rerun = any(way.error is None for way in m.exits[engine.exits_before :])
    if engine.exits_before is not None and is_rerun:
        raise Unsupported(ASSUMPTION_AFTER_ENGINE)
    if any(_has_new_history(given) for given in written_early(m)):
        raise Unsupported("a write that changes an argument's history, before autograd runs")


def _give_hidden_history(m: Machine, template: Template, result: Tensor) -> None:
    plain = m.recorder.operand(result)
    step = m.recorder.emit("step", [[plain]])
    step.step = _with_hidden_leaves
    read = m.recorder.emit("getitem", [step, 0])
    template.operands[:] = [read if operand is plain else operand for operand in template.operands]


def written_early(m: Machine) -> list[Input]:
    """The inputs that a piece before the last writes to. Leaving early must undo that."""
    root = m.recorder.root
    last_cut = max((i for i, call in enumerate(root.calls) if call.step), default=0)
    written = written_by(root, root.calls[:last_cut])
    return [given for given in m.outside.inputs if given.value in written]


def _has_new_history(given: Input) -> bool:
    node = given.stand_in.grad_fn
    return node is not None and not _compat.is_user_function(node)


# A wrong assumption runs the call again, and with it any hook in the caller's graph.
ASSUMPTION_AFTER_ENGINE = (
    "code whose form depends on a run-time value, after autograd.grad has gone through work from "
    "before the call"
)


class _Cutter:
    def __init__(self, m: Machine) -> None:
        self._m = m
        self._calls = m.recorder.root.calls
        self._real = set(m.recorder.leaves)  # The ids of the leaves that autograd will see.

    def give_history(self, edges: Sequence[history.Edge]) -> set[history.Edge]:
        """Has the real tensors with these edges require a gradient. Gives those where it cannot."""
        for leaf in history.leaves_among(edges).values():
            self.make_real(leaf, edges)
        orphans: set[history.Edge] = set()
        if self._real.issuperset(history.leaves_among(history.edges_behind(edges))):
            return orphans
        for edge in edges:
            leaves = history.leaves_among(history.edges_behind([edge]))
            if self._real.isdisjoint(leaves):
                for leaf in leaves.values():
                    if leaf.requires_grad and self._m.recorder.is_bound(id(leaf)):
                        self.make_real(leaf, edges)
            if self._real.isdisjoint(leaves):
                orphans.add(edge)
        return orphans

    def make_real(self, leaf: Tensor, held: Sequence[history.Edge]) -> None:
        """`held` are the edges of the tensors that the caller or a step gets."""
        if id(leaf) in self._real:
            return
        value = self._m.recorder.operand(leaf)
        users = history.edges_behind(held).get(history.edge_of(leaf), ())
        if any(not leaf.requires_grad or _compat.time_of(node) < value.time for node in users):
            raise Unsupported("a new leaf whose requires_grad changes after it has been used")
        self._real.add(id(leaf))
        # The value keeps its identity, so that whatever reads it now reads the leaf.
        plain = dataclasses.replace(value)
        step = Value("step", [[plain]], location=value.location, step=_new_leaf, time=value.time)
        if _compat.is_new_parameter(leaf):
            step.step = functools.partial(_new_parameter, leaf.requires_grad)
        value.op, value.args = "getitem", [step, 0]
        position = self._calls.index(value)
        self._calls[position:position] = [plain, step]

    def convert_a_gradient(self) -> bool:
        """Hands one gradient whose path crosses a cut to the engine, if there is one."""
        taken, last_cut = self._m.runner.gradients.taken, None
        for call in self._calls:
            if call.step:
                last_cut = call.time
                continue
            if last_cut is None:
                continue
            traces = Trace("", calls=[call]).all_traces()
            for grads in (inner for trace in traces for inner in trace.calls if inner in taken):
                request, ys, xs = taken[grads]
                if all(_compat.time_of(node) >= last_cut for node in history.nodes_between(ys, xs)):
                    continue
                if site := Engine.of(self._m).sites.get(grads):
                    raise self._m.hints.unstage(site)
                if grads is not call or any(
                    x.op == "present" and x.args[0] is grads for x in self._calls
                ):
                    raise Unsupported("autograd.grad through both a loop and a leaf that escapes")
                call.step = functools.partial(
                    call_engine, create_graph=request.create_graph, allow_unused=True
                )
                self.give_history([*ys, *xs])
                return True
        return False
