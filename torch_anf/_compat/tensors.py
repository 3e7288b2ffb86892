"""Tensors, their fakes, and operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
)
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
)

aten = torch.ops.aten
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def is_undecidable(error: Exception) -> bool:
    """Whether an error says that fakes cannot do something, and not that the program is wrong."""
    limits = DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException
    return isinstance(error, (*limits, GuardOnDataDependentSymNode))


def is_custom(target: Any) -> bool:
    if isinstance(target, OpOverloadPacket):
        return not target._qualified_op_name.startswith("aten::")
    return isinstance(target, OpOverload) and target.namespace != "aten"


def declares_effect(op: OpOverload) -> bool:
    """Whether PyTorch's compilers have been told never to drop or merge its calls."""
    return torch._library.simple_registry.singleton.find(op.name()).effect.effect is not None


def is_collective(op: OpOverload) -> bool:
    return "c10d" in op.namespace


def only_overload(op: Any) -> Any:
    return getattr(op, op.overloads()[0]) if isinstance(op, OpOverloadPacket) else op


def random_state(values: Sequence[Any]) -> list[tuple[torch.Generator, Tensor]]:
    devices = {x.device.index for x in values if isinstance(x, Tensor) and x.is_cuda}
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)]
    return [(generator, generator.get_state()) for generator in generators]


def generator_id(generator: Any) -> int:
    """A dispatch mode is handed a new Python object for the same generator."""
    return int(generator._cdata)


def restore_random_state(states: list[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether autograd sees only the operators that this one calls."""
    return bool(op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd))


def kind_of_tensor(x: Any) -> tuple[Any, ...]:
    """What decides whether it can be an input at all."""
    if not isinstance(x, Tensor):
        return ()
    return type(x), x.layout, x.is_nested, x.is_quantized, is_transformed(x)


def is_blank_fake(x: Any) -> bool:
    """Whether it is a dense fake tensor, whose values PyTorch is not keeping track of."""
    return type(x) is FakeTensor and x.constant is None and x.layout == torch.strided


def new_fake(like: FakeTensor, sizes: Sequence[int]) -> Tensor:
    with torch._C._DisableTorchDispatch():
        blank = torch.empty(sizes, dtype=like.dtype, device="meta")
        return FakeTensor(like.fake_mode, blank, like.fake_device)


def fake_beside(
    other: Any, dtype: torch.dtype, device: torch.device, geometry: Sequence[Any], is_view: bool
) -> Tensor:
    """A fake with this offset, these sizes and these strides: in the other's memory, or its own."""
    with torch._C._DisableTorchDispatch():
        blank = torch.empty_strided(*geometry[1:], dtype=dtype, device="meta")
        if is_view:
            blank.set_(other.untyped_storage(), *geometry)
        return FakeTensor(other.fake_mode, blank, device)


def stop_caching_results(fake: Any) -> None:
    """With symbolic sizes, PyTorch's cache of fake results costs more to fill than it saves."""
    fake.fake_mode.cache_enabled = False


def device_of(tensor: Tensor) -> torch.device:
    """A fake's `device` is a call through every dispatch mode."""
    return tensor.fake_device if type(tensor) is FakeTensor else tensor.device


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def copy_lazy_bits(source: Tensor, target: Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def copy_float_symbol(source: Tensor, target: Any) -> None:
    """Dynamo passes a float that varies as a 0-d tensor, whose item() is a symbol it can guard."""
    number = getattr(source, "item_memo", None)
    if isinstance(number, torch.SymFloat) and number.node.has_hint():
        target.item_memo = number
