"""A PyTorch compiler with gradients of any order, built on a functional ANF IR."""

from torch_anf._api import compile
from torch_anf._fallback import FallbackWarning, UnsupportedError

__all__ = ["FallbackWarning", "UnsupportedError", "compile"]
