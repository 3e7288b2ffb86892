"""A PyTorch compiler with gradients of any order, built on a functional ANF IR."""

from torch_anf import _built  # noqa: F401  It must run before the extension is loaded.
from torch_anf._api import as_function, compile
from torch_anf._capture.fallback import FallbackWarning, UnsupportedError
from torch_anf._explain import explain
from torch_anf._functional import (
    GradOperation,
    grad,
    recompute,
    register_bprop,
    stop_gradient,
    value_and_grad,
    vjp,
    with_bprop,
)
from torch_anf._generic import HyperMap, MultitypeFuncGraph
from torch_anf._tape import Tape

__all__ = [
    "FallbackWarning",
    "GradOperation",
    "HyperMap",
    "MultitypeFuncGraph",
    "Tape",
    "UnsupportedError",
    "as_function",
    "compile",
    "explain",
    "grad",
    "recompute",
    "register_bprop",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "with_bprop",
]
