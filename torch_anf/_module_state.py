"""What a recording of a module depends on, and copies of a module that hold other tensors."""

from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from torch_anf import _torch
from torch_anf._fallback import Unsupported

Module = TypeVar("Module", bound=nn.Module)

_TABLES = ("_parameters", "_buffers")
_IMMUTABLE = (int, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format)


def describe_tensor(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.layout, tensor.is_nested
    kind = type(tensor), _torch.is_transformed(tensor), tensor.is_conj(), tensor.is_neg()
    history = tensor.requires_grad, tensor.is_leaf
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, history, kind


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, (*_IMMUTABLE, float, complex))


def describe_constant(value: Any) -> tuple[Any, ...]:
    """Equal only for values that behave alike, which 1, 1.0 and True do not."""
    if value is None or isinstance(value, _IMMUTABLE):
        return type(value), value
    if isinstance(value, float | complex):
        return type(value), repr(value)  # Tells the zeros apart, and makes NaN equal itself.
    if isinstance(value, list | tuple):
        return type(value), *map(describe_constant, value)
    if isinstance(value, slice):
        return slice, describe_constant((value.start, value.stop, value.step))
    if value is Ellipsis or (callable(value) and _torch.is_tensor_function(value)):
        return (value,)
    raise Unsupported(f"a value of type {type(value).__name__}")


def _attributes(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each attribute that a recording may read, with the dict that holds it."""
    fields = vars(module)
    for table in _TABLES:
        for name, value in fields[table].items():
            yield fields[table], name, value
    # Tracers leave objects of their own on a graph module, and a graph may read none of them.
    is_graph = isinstance(module, fx.GraphModule)
    for name, value in fields.items():
        is_read = is_constant(value) if is_graph else not name.startswith("_")
        if is_read or isinstance(value, Tensor) or name == "forward":
            yield fields, name, value


def read_state(root: fx.GraphModule) -> tuple[list[Tensor], Hashable]:
    """A module's tensors as they are now, and a key for everything else about it."""
    tensors: list[Tensor] = []
    key: list[Any] = []
    for path, module in root.named_modules(remove_duplicate=False):
        key += path, type(module), type(module).forward
        if module is not root:
            _check_submodule(path, module)
        for _, name, value in _attributes(module):
            if isinstance(value, Tensor):
                tensors.append(value)
                key += name, describe_tensor(value)
            else:
                key += name, describe_constant(value)
    return tensors, tuple(key)


def _check_submodule(path: str, module: nn.Module) -> None:
    """Refuses Python code that may read or change something else on each call."""
    if _torch.has_global_module_hooks() or any(vars(module)[table] for table in _torch.HOOK_TABLES):
        raise Unsupported(f"the hook on the submodule {path}")
    if not type(module).__module__.startswith(("torch.nn.", "torch.fx.")):
        raise Unsupported(f"the submodule {path}, a {type(module).__name__} that FX did not trace")


def with_tensors(module: Module, tensors: Iterator[Tensor]) -> Module:
    """A shallow copy that holds `tensors` in the places that `read_state` took its own from."""
    copy = object.__new__(type(module))
    fields = vars(copy)
    fields.update(vars(module))
    fields.update({table: dict(fields[table]) for table in _TABLES})
    for holder, name, value in list(_attributes(copy)):
        if isinstance(value, Tensor):
            holder[name] = next(tensors)
    children = fields["_modules"].items()
    fields["_modules"] = {n: m if m is None else with_tensors(m, tensors) for n, m in children}
    return copy
