"""A PyTorch compiler with gradients of any order, built on a functional ANF IR."""

from torch_anf._api import compile
from torch_anf._fallback import FallbackWarning, UnsupportedError
from torch_anf._tape import Tape

__all__ = ["FallbackWarning", "Tape", "UnsupportedError", "compile"]
