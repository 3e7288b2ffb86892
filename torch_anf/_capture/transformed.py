"""A compiled program that torch.func's transforms, and dual tensors, can be applied to.

Each transform asks an autograd.Function for its rule, and each rule calls a transformed copy of the
program, which is compiled in turn. A derivative's program runs the forward again, so the program
must draw nothing and write to no input.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_anf import _compat
from torch_anf._capture.operators import is_inexact
from torch_anf._capture.trace import Trace, Value, map_operands

Flags = tuple[bool, ...]
# Compiles a trace. `is_late` says that the call which made it may be over, as in a backward.
Compile = Callable[[Trace, bool], Callable[..., Any]]


def substituted(trace: Trace, new: dict[Any, Any]) -> Trace:
    """A copy of a trace and its bodies, which reads `new[value]` in the place of each value."""

    def operand(item: Any) -> Any:
        if isinstance(item, Trace):
            return new[item] if item in new else substituted(item, new)
        return new.get(item, item) if isinstance(item, Value) else item

    copy = new[trace] = replace(trace, calls=[])
    for call in trace.calls:
        new[call] = replace(call, args=map_operands(operand, call.args))
        copy.calls.append(new[call])
    copy.results = map_operands(operand, trace.results)
    return copy


class _Wrapper:
    """Builds the trace of a transformed program."""

    def __init__(self, name: str, inner: Trace) -> None:
        self._inner = inner
        self.trace = Trace(f"{name}_{inner.name}")
        self.arguments = [self.trace.parameter(x.op) for x in inner.parameters]

    def emit(self, op: str, *args: Any) -> Value:
        self.trace.calls.append(Value(op, args))
        return self.trace.calls[-1]

    def mark(self, flags: Flags, op: str, *args: Any) -> list[Value]:
        """Puts each flagged argument through a call, and gives those calls."""
        pairs = zip(self.arguments, flags)
        self.arguments = [self.emit(op, x, *args) if flag else x for x, flag in pairs]
        return _chosen(self.arguments, flags)

    def call_inner(self) -> Sequence[Any]:
        body = substituted(self._inner, dict(zip(self._inner.parameters, self.arguments)))
        self.trace.calls += body.calls
        return body.results

    def give_items(self, values: Value, count: int) -> None:
        self.trace.results = [self.emit("getitem", values, i) for i in range(count)]


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _spread(items: Sequence[Any], flags: Flags) -> tuple[Any, ...]:
    """The inverse of `_chosen`, with None in the other places."""
    found = iter(items)
    return tuple(next(found) if flag else None for flag in flags)


class Program:
    def __init__(
        self,
        trace: Trace,
        are_tensors: Flags,
        compile: Compile,
        depth: int = 0,
        is_late: bool = False,
    ) -> None:
        """`are_tensors` says which results are tensors."""
        self._trace, self.are_tensors, self._compile = trace, are_tensors, compile
        self._depth, self._is_late = depth, is_late
        self._transformed: dict[Hashable, Program] = {}

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        """On plain tensors."""
        return self._compile(self._trace, self._is_late)

    def __call__(self, *args: Any) -> Any:
        if _compat.is_under_transform() or _compat.has_tangent(args):
            return _Call.apply(self, *args)
        return self.run(*args)

    def transformed(self, build: Callable[..., tuple[Trace, Flags]], *flags: Flags) -> "Program":
        if (key := (build.__name__, flags)) not in self._transformed:
            is_late = self._is_late or build == self.pullback
            made = Program(*build(*flags), self._compile, self._depth + 1, is_late)
            self._transformed[key] = made
        return self._transformed[key]

    def vmap(self, are_batches: Flags) -> tuple[Trace, Flags]:
        outer = _Wrapper("vmap", self._trace)
        size = outer.emit("size", _chosen(outer.arguments, are_batches)[0], 0)
        level = -1 - self._depth  # The recording's own levels count up from 0.
        outer.mark(are_batches, "sample_of", size, level)
        outer.trace.results = [
            outer.emit("batch_of", y, size, level) if is_tensor else y
            for y, is_tensor in zip(outer.call_inner(), self.are_tensors)
        ]
        return outer.trace, self.are_tensors

    def jvp(self, have_tangents: Flags, are_wanted: Flags) -> tuple[Trace, Flags]:
        """(arguments..., tangents...) -> the wanted results' tangents"""
        outer = _Wrapper("jvp", self._trace)
        xs = outer.mark(have_tangents, "alias")
        tangents = [outer.trace.parameter("tangent") for _ in xs]
        ys = _chosen(outer.call_inner(), are_wanted)
        outer.give_items(outer.emit("jvp", ys, xs, tangents), len(ys))
        return outer.trace, (True,) * len(ys)

    def pullback(self, are_wanted: Flags, have_douts: Flags) -> tuple[Trace, Flags]:
        """(arguments..., douts...) -> the wanted arguments' gradients"""
        outer = _Wrapper("pullback", self._trace)
        xs = outer.mark(are_wanted, "alias")
        ys = _chosen(outer.call_inner(), have_douts)
        douts = [outer.trace.parameter("dout") for _ in ys]
        outer.give_items(outer.emit("grad", ys, xs, douts), len(xs))
        return outer.trace, (True,) * len(xs)


def _are_given(items: Sequence[Any]) -> Flags:
    return tuple(isinstance(item, Tensor) and is_inexact(item) for item in items)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(program: Program, *args: Any) -> Any:
        return program.run(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.program, *args = inputs
        ctx.others = [None if isinstance(x, Tensor) else x for x in args]
        ctx.are_inexact = _are_given(output)
        tensors = [x if isinstance(x, Tensor) else None for x in args]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        are_wanted, have_douts = (
            tuple(x is True for x in ctx.needs_input_grad[1:]),
            _are_given(douts),
        )
        program = ctx.program.transformed(ctx.program.pullback, are_wanted, have_douts)
        args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others)]
        return None, *_spread(program(*args, *_chosen(douts, have_douts)), are_wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        have_tangents = _are_given(tangents)
        program = ctx.program.transformed(ctx.program.jvp, have_tangents, ctx.are_inexact)
        # PyTorch has turned forward mode off, which would lose the tangents of an outer jvp.
        with _compat.forward_mode_on():
            args = [
                other if x is None else forward_ad.unpack_dual(x).primal
                for x, other in zip(ctx.saved_tensors, ctx.others)
            ]
            return _spread(program(*args, *_chosen(tangents, have_tangents)), ctx.are_inexact)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], program: Program, *args: Any) -> Any:
        are_batches = tuple(isinstance(dim, int) for dim in in_dims[1:])
        given = [x.movedim(d, 0) if isinstance(d, int) else x for x, d in zip(args, in_dims[1:])]
        results = program.transformed(program.vmap, are_batches)(*given)
        return results, tuple(0 if is_tensor else None for is_tensor in program.are_tensors)
