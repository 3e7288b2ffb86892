"""What torch's own functions do."""

import types
from typing import Any

import torch


def is_tensor_function(target: Any) -> bool:
    """Whether all that a torch function does is to call operators."""
    name = getattr(target, "__name__", "")
    homes = (torch._C._VariableFunctions, torch._C._nn, torch.nn.functional, torch.Tensor)
    return any(getattr(home, name, None) is target for home in homes)


# Their Python functions only call operators, whatever they are given.
_OPERATOR_MODULES = {
    *("torch.nn.functional", "torch.functional", "torch._tensor", "torch._jit_internal"),
    *("torch.nn.init", "torch.nn.modules.utils", "torch._lowrank"),
    *("torch.nn._reduction", "torch.overrides", "torch.signal.windows.windows"),
}
_SETTING_HOMES = ("torch", "torch._C", "torch._C._functorch")
_READERS = ("is_", "_is_", "get_", "_get_", "_are_", "_len_")
_QUESTIONS = (*_READERS, "_has_", "_log_api", "_check_")
# They read or share memory that no tensor of the program holds.
_FROM_MEMORY = ("from_file", "frombuffer", "from_numpy", "asarray")
_SETTINGS = ("_set_grad_enabled", "set_autocast_", "autocast_", "clear_autocast", "_set_sdp_")
_VALUES = (torch.device, torch.finfo, torch.iinfo, torch.FloatTensor, torch.LongTensor)


def is_setting_reader(function: Any) -> bool:
    """Whether a function of torch's, when it is given no tensor, reads a global setting."""
    home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    return home in _SETTING_HOMES and name.startswith(_READERS)


def has_tensors(tree: Any) -> bool:
    return any(isinstance(x, torch.Tensor) for x in torch.utils._pytree.tree_leaves(tree))


def is_recordable(function: Any) -> bool:
    """Whether a torch function can run on fakes: it calls operators, or reads or sets a mode."""
    if isinstance(function, type):
        return function in _VALUES
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__") in _OPERATOR_MODULES
    home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if getattr(torch._C._VariableFunctions, name, None) is function:
        return name not in _FROM_MEMORY
    if home in _SETTING_HOMES:
        return name.startswith(_QUESTIONS + _SETTINGS) or name == "_jit_is_tracing"
    return home in ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")


pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
einsum_along = torch._C._VariableFunctions.einsum  # type: ignore[attr-defined]


def contraction_path(equation: str, shapes: list[tuple[int, ...]]) -> list[int] | None:
    """The one that torch.einsum takes for operands of these shapes."""
    planner: Any = torch.backends.opt_einsum
    if not planner.enabled or not planner.is_available():
        return None
    plan = planner.get_opt_einsum().contract_path
    steps, _ = plan(equation, *shapes, shapes=True, optimize=planner.strategy)
    return [position for step in steps for position in step]
