"""What autograd must see at the edge of a compiled program: its inputs' and results' histories."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.host import Host
from torch_anf._capture.interpreter import Runner
from torch_anf._capture.recorder import Recorder


def requires_grad_of(recorder: Recorder, result: Any) -> bool | None:
    if not isinstance(result, Tensor):
        return None
    if result.requires_grad and result.is_leaf and not recorder.is_input(result):
        raise Unsupported("a result that is a new leaf which requires a gradient")
    if _compat.has_hooks(result):  # The caller's own hooks and gradients would come before it.
        raise Unsupported("a hook on a tensor that leaves the graph")
    return None if result.requires_grad and recorder.overstated else result.requires_grad


def guarded(function: Callable[..., Any], host: Host, runner: Runner) -> Callable[..., Any]:
    """The function, which falls back where an inner gradient would miss part of its path."""
    gradients = runner.gradients.with_respect_to_inputs
    if not gradients:
        return function

    def call(*args: Any) -> Any:
        for gradient in gradients:
            if any(gradient.outside_paths(args)):
                reason = "autograd.grad for an input that has a hook or that another depends on"
                return host.fall_back(reason, *gradient.location, args)
        return function(*args)

    return call
