"""Immutable values from outside, for which one guard on identity or equality is enough."""

import enum
import functools
import os
import sys
import types
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._frontends.source.values import MISSING

_STANDARD_FOLDER = os.path.dirname(os.__file__)

BY_VALUE = (bool, str, bytes, complex, range, frozenset, torch.Size, torch.device)
BY_IDENTITY = (
    type,
    enum.Enum,
    types.NoneType,
    types.EllipsisType,
    types.NotImplementedType,
    types.ModuleType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.UnionType,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    _compat.OpOverload,
    _compat.OpOverloadPacket,
    _compat.HigherOrderOperator,
    type(MISSING),
)


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    """Whether a module is Python's, torch's or NumPy's. Their functions' code never changes."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in ("torch", "torch_anf", "numpy")
    file = getattr(sys.modules.get(package), "__file__", None)  # The user's may be a `wave.py`.
    return not file or not file.endswith(".py") or file.startswith(_STANDARD_FOLDER)


def is_library_function(real: Any) -> bool:
    if isinstance(real, types.BuiltinFunctionType):
        owner = real.__self__
        is_free = owner is None or type(owner).__name__.startswith(("pybind11", "PyCapsule"))
        return is_free or isinstance(owner, types.ModuleType | type)
    if isinstance(real, types.FunctionType):
        return not real.__closure__ and is_library(real.__globals__.get("__name__", ""))
    return False
