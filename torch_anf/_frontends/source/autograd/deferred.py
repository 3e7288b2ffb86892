"""Backwards and hooks that are compiled when they run, as functions of their own.

Such a one is a real autograd.Function or hook. It may do whatever a compiled function may, and it
sees the grad mode and the Python state of the time when backward runs, as in eager.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_anf import _compat
from torch_anf._capture.fallback import Location, Reporter, describe

# Makes the cache of a callable. The front end that links a variant supplies itself.
Compiler = Callable[[str, Location, Reporter], Any]

NODE = "_anf_node"  # The attribute of our `ctx` that has the real one, while backward runs.

# Every variant of a function shares what has been compiled for each of its backwards.
_shared: weakref.WeakKeyDictionary[Reporter, weakref.WeakValueDictionary[Any, Any]]
_shared = weakref.WeakKeyDictionary()


class Later:
    """Compiles and calls the backwards and hooks of one variant."""

    # These are set when the variant is linked.
    reporter: Reporter
    compiler: Compiler

    def __init__(self) -> None:
        self._variants: dict[Any, Any] = {}

    def compiled(self, function: Any, site: Any) -> Callable[..., Any]:
        if site not in self._variants:
            shared = _shared.setdefault(self.reporter, weakref.WeakValueDictionary())
            variants = shared.get(site) or self.compiler(*describe(function), self.reporter)
            self._variants[site] = shared[site] = variants
        return lambda *args: self._variants[site].call(function, args, {})


def gradients_of(name: str, found: Any, count: int) -> Sequence[Any]:
    """What a backward returned, as one item for each argument of its forward."""
    found = found if isinstance(found, tuple) else (found,)
    if len(found) < count or any(extra is not None for extra in found[count:]):
        raise RuntimeError(
            f"function {name}Backward returned an incorrect number of gradients "
            f"(expected {count}, got {len(found)})"
        )
    return tuple(found[:count])


@dataclass
class Application:
    """The step that applies a real Function to results that a piece has computed."""

    name: str
    tensors: Sequence[int]  # The positions of the results that are tensors.
    count: int  # Of all results.
    constant: Sequence[int]  # The rest count among the tensors.
    saved_outputs: dict[int, int]  # From a position among the saved tensors.
    fills_in: bool

    def __post_init__(self) -> None:
        self._function: Any = type(self.name, (_Function,), {})  # Its nodes get the user's name.

    def __call__(self, values: list[Any], args: list[Any], saved: list[Any]) -> tuple[Any, ...]:
        """The last value is a placeholder, for the node."""
        outputs = [value.detach() for value in values[:-1]]
        for position, output in self.saved_outputs.items():
            saved[position] = outputs[output]
        self._function.apply(*args, (self, outputs, saved))
        return *outputs, next((y.grad_fn for y in outputs if y.grad_fn), None)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        application, outputs, saved = args[-1]
        ctx.application, ctx.run = application, None
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(outputs[i] for i in application.constant))
        ctx.set_materialize_grads(False)
        ctx.kinds = [(y.shape, y.dtype, y.device) for y in outputs]
        return tuple(outputs)

    @staticmethod
    @_compat.untraced
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        application, needs = ctx.application, ctx.needs_input_grad[:-1]
        # A gradient that the call itself takes, before `run` is set, has this backward written in.
        # And one of our nodes may have an edge that eager's have not, along which nothing comes.
        if ctx.run is None or all(dout is None for dout in douts):
            return (None,) * (len(needs) + 1)
        given = dict(zip(application.tensors, douts))
        for i, (shape, dtype, device) in zip(application.tensors, ctx.kinds):
            if given[i] is None and application.fills_in:
                given[i] = torch.zeros(shape, dtype=dtype, device=device)
        ctx.state.saved_tensors, ctx.state.needs_input_grad = ctx.saved_tensors, needs
        vars(ctx.state)[NODE] = ctx
        try:
            found = ctx.run(ctx.state, *map(given.get, range(application.count)))
        finally:
            ctx.state.saved_tensors, vars(ctx.state)[NODE] = (), None
        return *gradients_of(application.name, found, len(needs)), None


def installer(later: Later, site: Any) -> Callable[[Any, Any, Any], None]:
    """The effect that gives a node its backward, and its `ctx` as the call has left it."""

    def install(node: Any, backward: Any, state: Any) -> None:
        if node is None:  # On the path that was taken, no input needed a gradient.
            return
        is_once = _compat.is_once_differentiable(backward)
        run = later.compiled(backward.__wrapped__ if is_once else backward, site)
        node.run, node.state = once_differentiable(run) if is_once else run, state

    return install


_handles: weakref.WeakSet[Any] = weakref.WeakSet()


def is_ours(handle: Any) -> bool:
    """Whether a compiled function has registered this hook. A module's has the same class."""
    return handle in _handles


def registrar(later: Later, site: Any) -> Callable[..., Any]:
    """The function that registers a hook after a run, and gives its handle."""

    def register(earlier: Any, tensor: Tensor, hook: Any, is_removed: bool) -> Any:
        run = _compat.untraced(later.compiled(hook, site))
        # As for a Function, nothing may come along an edge that only our nodes have.
        handle = tensor.register_hook(lambda dout: None if dout is None else run(dout))
        _handles.add(handle)
        if is_removed:
            handle.remove()
        return handle

    return register
