"""Operators as the IR names them, their arguments in schema order, and their result types."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf._capture.fake_results import FAKE_RESULTS
from torch_anf._capture.fallback import Unsupported
from torch_anf._compat import FakeTensor, OpOverload, device_of, is_collective, schema

if TYPE_CHECKING:
    from torch_anf._C import TypeSpec

_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split.Tensor", "unsafe_split_with_sizes")
_NUMBERS: dict[type, type[complex]] = {
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
    **{kind: kind for kind in (int, float, bool, complex)},
}


class Operator:
    """What the front end needs to know of an overload's schema."""

    def __init__(self, overload: OpOverload) -> None:
        signature = schema(overload)
        self.overload = overload
        self.name = overload.name().removeprefix("aten::")
        self.arguments = signature.arguments
        self.has_results = bool(signature.returns)
        self.written = [i for i, a in enumerate(self.arguments) if a.is_write]
        self.outs = [i for i, a in enumerate(self.arguments) if a.is_out]
        self.is_view = self.name in _UNDECLARED_VIEWS or any(
            result.alias_info and not result.alias_info.is_write for result in signature.returns
        )
        self.is_custom = overload.namespace not in ("aten", "prim")
        # Whether running it a second time would show outside its tensors.
        self.has_effect = is_collective(overload) or (
            not self.has_results and not self.written and (self.is_custom or self.name == "_print")
        )
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.is_pointwise = torch.Tag.pointwise in overload.tags
        self.reads_data = torch.Tag.data_dependent_output in overload.tags
        self.sizes_from_data = torch.Tag.dynamic_output_shape in overload.tags
        self.changes_metadata = torch.Tag.inplace_view in overload.tags

    def positional(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A call's arguments in schema order, without the trailing defaults."""
        rest = self.arguments[len(args) :]
        while rest and rest[-1].name not in kwargs:
            rest.pop()
        return [*args, *(kwargs.get(a.name, a.default_value) for a in rest)]

    def __call__(self, *args: Any) -> Any:
        if self.name in FAKE_RESULTS and isinstance(args[0], FakeTensor):
            return FAKE_RESULTS[self.name](*args)
        return self.call(self.overload, args)

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Calls a function that has this operator's signature on arguments in schema order."""
        count = sum(not a.kwarg_only for a in self.arguments)
        keywords = {a.name: value for a, value in zip(self.arguments[count:], args[count:])}
        return function(*args[:count], **keywords)

    @functools.cached_property
    def functional(self) -> "Operator | None":
        """The operator that returns what this one writes: `add` for `add_` and `add.out`."""

        def inputs(op: Operator) -> list[tuple[str, str]]:
            return [(a.name, str(a.type)) for a in op.arguments if not a.is_out]

        name = self.overload.overloadpacket.__name__
        namespace = getattr(torch.ops, self.overload.namespace)
        packet = getattr(namespace, name if self.outs else name.removesuffix("_"), None)
        for overload in packet.overloads() if packet else ():
            twin = operator_of(getattr(packet, overload))
            if not twin.written and inputs(twin) == inputs(self):
                return twin
        return None


@functools.cache
def operator_of(overload: OpOverload) -> Operator:
    return Operator(overload)


def operator_named(name: str) -> Operator:
    namespace, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(torch.ops, namespace or "aten"), packet)
    return operator_of(getattr(found, overload or "default"))


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of an argument or a result, in order."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _known(size: int | torch.SymInt) -> int:
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else -1
    return size


def type_of(value: Any, convert: Callable[[Any], Any] = _known) -> "TypeSpec":
    """`convert` gives the IR's form of each size and stride."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise Unsupported("a sparse, nested or quantized tensor")
        sizes, strides = tuple(map(convert, value.shape)), tuple(map(convert, value.stride()))
        return value.dtype, device_of(value), sizes, None if -1 in sizes + strides else strides
    if isinstance(value, list | tuple):
        return [type_of(item, convert) for item in value]
    if value is not None and type(value) not in _NUMBERS:
        raise Unsupported(f"a result of type {type(value).__name__}")
    return _NUMBERS.get(type(value))
