"""What the C++ side asks of Python: result types, native gradients, and running eagerly.

It may ask during a backward that a `torch.compile`d frame started, where Dynamo would go on to
compile our own code. So each way in is `untraced`.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import llvm
from torch_anf._capture.fallback import Location, Reporter
from torch_anf._capture.inference import infer
from torch_anf._capture.operators import is_inexact, operator_named, tensors_in
from torch_anf._capture.trace import map_operands

if TYPE_CHECKING:
    from torch_anf._C import TypeSpec

# Runs a refused call through PyTorch, given the line to blame, if any, and the arguments.
Eager = Callable[[Location | None, Sequence[Any]], Any]


class Host:
    def __init__(self, eager: Eager, reporter: Reporter, location: Location) -> None:
        self._eager = eager
        self._reporter = reporter
        self._location = location
        self.loop_memory = min(reporter.loop_memory, sys.maxsize)

    @_compat.untraced
    def infer(self, op: str, args: list[Any]) -> "TypeSpec":
        return infer(operator_named(op), args)

    @_compat.untraced
    def native(self, op: str, file: str, line: int) -> "Cut":
        location = self._place(file, line)
        return Cut(operator_named(op), lambda: self._reporter.report(no_rule(op), location))

    @_compat.untraced
    def vector_bytes(self) -> int:
        return llvm.vector_bytes()

    @_compat.untraced
    def compile(self, llvm_ir: str) -> llvm.MachineCode | None:
        return llvm.compile_module(llvm_ir)

    def fall_back(
        self, reason: str, file: str, line: int, args: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        # DDP calls each compiled piece on fakes, only to learn the types of the next one's inputs.
        if not any(isinstance(arg, _compat.FakeTensor) for arg in args):
            self._reporter.report(reason, self._place(file, line))
        return tuple(self._eager(Location(file, line) if file else None, args))

    def _place(self, file: str, line: int) -> Location:
        return Location(file, line) if file else self._location


def no_rule(op: str) -> str:
    return f"the gradient of the operator {op}, which has no rule"


class Cut:
    """Stands for an operator that has no rule, or for a derivative of one, in native autograd."""

    def __init__(self, function: Callable[..., Any], report: Callable[[], None]) -> None:
        self._function = function
        self._report = report

    @_compat.untraced
    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    @_compat.untraced
    def vjp(self, needs: list[bool]) -> "Cut":
        def pullback(*args: Any) -> tuple[Any, ...]:
            self._report()
            return self._pull_back(args[:-1], args[-1], needs)

        return Cut(pullback, self._report)

    def _pull_back(self, args: Sequence[Any], dout: Any, needs: list[bool]) -> tuple[Any, ...]:
        # Only the pullback of a higher order passes tensors that have a history.
        is_inner = any(tensor.requires_grad for tensor in tensors_in([args, dout]))
        variables: list[Tensor] = []

        def watch(item: Any) -> Any:
            if not isinstance(item, Tensor) or not is_inexact(item):
                return item
            fresh = item.view_as(item) if item.requires_grad else item.detach().requires_grad_()
            variables.append(fresh)
            return fresh

        with torch.enable_grad(), _compat.no_autocast():
            args = [map_operands(watch, [a])[0] if need else a for a, need in zip(args, needs)]
            pairs = list(_live_pairs(self._function(*args), dout))
            found: dict[int, Tensor | None] = {}
            if pairs and variables:
                ys, douts = zip(*pairs)
                grads = torch.autograd.grad(
                    ys, variables, douts, create_graph=is_inner, allow_unused=True
                )
                found = dict(zip(map(id, variables), grads))
        gradients = map_operands(lambda item: found.get(id(item)), args)
        return tuple(gradient if need else None for gradient, need in zip(gradients, needs))


def _live_pairs(result: Any, dout: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each differentiable part of a result that has a dout, with that dout."""
    if isinstance(result, list | tuple) and dout is not None:
        for part, part_dout in zip(result, dout, strict=True):
            yield from _live_pairs(part, part_dout)
    elif isinstance(result, Tensor) and result.requires_grad and dout is not None:
        yield result, dout
