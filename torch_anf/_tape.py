"""The eager tape. Recording and backward are in C++; this handles trees and flags."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture.fallback import Location, Reporter, caller_location
from torch_anf._capture.host import Host
from torch_anf._capture.operators import is_inexact, tensors_in
from torch_anf._capture.user_rules import REGISTERED, with_rule

_reporter = Reporter(strict=False)


class _SharedHost(Host):
    """Serves every tape, so it has no program and no line of its own."""

    def __init__(self) -> None:
        self._reporter = _reporter

    def _place(self, file: str, line: int) -> Location:
        return caller_location()


caches = _C.TapeCaches(_SharedHost())


def _report(node: str) -> None:
    _reporter.report(f"the gradient {node}, which the tape has no record of", caller_location())


@functools.cache
def _listen_for(op: _compat.OpOverload) -> torch.library.Library:
    """While a tape is open, an operator runs with the rule that the user registered for it."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _compat.below_tape():
            # Fakes belong to a compilation, which applies the rule itself.
            if any(isinstance(arg, _compat.FakeTensor) for arg in args) or op not in REGISTERED:
                return op(*args, **kwargs)
            if any(
                x.requires_grad for arg in args if isinstance(arg, list) for x in tensors_in(arg)
            ):
                raise NotImplementedError(f"a tape cannot apply the rule of {op} to a list")
            return with_rule(functools.partial(op, **kwargs), REGISTERED[op], *args)

    library = torch.library.Library(op.namespace, "IMPL")
    library.impl(op, kernel, _compat.TAPE_KEY)
    return library


def _flatten(trees: tuple[Any, ...], role: str) -> tuple[list[Tensor], Any]:
    """The tensors, and their layout if they are nested. Flattening a tree is slow."""
    if all(isinstance(tree, Tensor) for tree in trees):
        return list(trees), None
    leaves, layout = _compat.tree_flatten(trees)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"a tape's {role} must be tensors, but one is a {type(leaf).__name__}")
    return leaves, layout


def _unflatten(leaves: list[Tensor], layout: Any) -> Any:
    return tuple(leaves) if layout is None else _compat.tree_unflatten(leaves, layout)


class Tape:
    """Records the operators that run inside `with`, for code that no front end can read.

    `inputs` and `weights` are tensors, or tuples, lists and dicts of them. They need not require
    gradients. Grad mode is on inside the block, and `no_grad` there stops gradients as usual.
    """

    __module__ = "torch_anf"

    def __init__(self, *inputs: Any, weights: Iterable[Any] = ()) -> None:
        if isinstance(weights, Tensor | dict):
            raise TypeError(f"a tape's weights must be in a list, not a {type(weights).__name__}")
        self._inputs, self._input_layout = _flatten(inputs, "inputs")
        self._weights, self._weight_layout = _flatten(tuple(weights), "weights")
        self._tape: _C.Tape | None = None

    def __enter__(self) -> Self:
        if self._tape is not None:
            raise RuntimeError("a tape records only once: make a new one for each step")
        if torch.is_inference_mode_enabled():
            raise RuntimeError("a tape cannot record in inference mode")
        for op in REGISTERED:
            _listen_for(op)
        sources = self._inputs + self._weights
        # The tape follows autograd's graph, so that has to reach every source.
        self._lent = [x for x in sources if not x.requires_grad and is_inexact(x)]
        if any(x.is_inference() for x in self._lent):
            raise RuntimeError("a tape cannot follow an inference tensor: pass a clone of it")
        for tensor in self._lent:
            tensor.requires_grad_()
        self._had_grad = torch.is_grad_enabled()
        _compat.set_grad_enabled(True)
        self._tape = _C.Tape(caches, sources)
        return self

    def __exit__(self, *error: object) -> None:
        assert self._tape is not None
        self._tape.close()
        _compat.set_grad_enabled(self._had_grad)
        for tensor in self._lent:
            tensor.requires_grad_(False)

    def pullback(
        self, out: Any, grad_inputs: bool = True, grad_weights: bool = True
    ) -> Callable[..., Any]:
        """A function from the sensitivity of `out`, by default ones, to `(dinputs, dweights)`.

        With one flag off it gives only the other tuple. An unused source gets zeros. In grad mode
        the results can be differentiated again.
        """
        if self._tape is None:
            raise RuntimeError("this tape has recorded nothing: use it in a `with` statement")
        if not grad_inputs and not grad_weights:
            raise ValueError("a pullback needs grad_inputs or grad_weights")
        outputs, layout = _flatten((out,), "outputs")
        count = len(self._inputs) if grad_inputs else 0
        end = len(self._inputs) + (len(self._weights) if grad_weights else 0)
        run = self._tape.pullback(outputs, len(self._inputs) - count, end)

        def pullback(sens: Any = None) -> Any:
            douts = None
            if sens is not None:
                douts, given = _flatten((sens,), "sensitivities")
                if given != layout:
                    raise TypeError("a sensitivity must be nested as the output is")
            gradients = run(douts, _report)
            if not grad_weights:
                return _unflatten(gradients, self._input_layout)
            dweights = _unflatten(gradients[count:], self._weight_layout)
            if not grad_inputs:
                return dweights
            return _unflatten(gradients[:count], self._input_layout), dweights

        return pullback
