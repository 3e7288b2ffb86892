"""What each node of a TorchScript graph means. One that is not known here is refused."""

import builtins
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.interpreter import OUTSIDE_THE_IR
from torch_anf._frontends.script import boundary, members, scalars
from torch_anf._frontends.source import numbers, text
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING, Raised

# It takes the machine, the node and the operands. It declines by giving MISSING.
Meaning = Callable[..., Any]

_MEANINGS: dict[str, list[Meaning]] = {}
_SCALARS = {"IntType", "FloatType", "BoolType", "NumberType", "ComplexType", "StringType"}
_SCALARS |= {"NoneType", "DeviceObjType"}
_CONTAINERS = ("ListType", "TupleType", "DictType", "OptionalType", "UnionType")
# The interpreter's own, which do nothing but call ATen.
_CALL_OPERATORS = {
    *("to", "cpu", "cuda", "index", "index_put", "index_put_", "_index_put_impl_", "copy_"),
    *("split", "numpy_T", "mT", "mH", "matrix_H", "__interpolate", "_pack_sequence"),
    *(f"_no_grad_{name}_" for name in ("fill", "zero", "normal", "uniform", "embedding_renorm")),
}


def run(m: Machine, node: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """One value for each of the node's outputs."""
    for meaning in (*_MEANINGS.get(node.kind(), ()), _by_schema):
        if (result := meaning(m, node, *operands)) is not MISSING:
            break
    else:
        raise Unsupported(f"TorchScript's {node.kind()}")
    if node.outputsSize() > 1 or node.kind().endswith("Unpack"):
        return tuple(result)
    return [result] * node.outputsSize()


def _is_plain(declared: Any) -> bool:
    if declared.kind() in _CONTAINERS:
        return all(map(_is_plain, declared.containedTypes()))
    return declared.kind() in _SCALARS


def _by_schema(m: Machine, node: Any, *operands: Any) -> Any:
    if (signature := _compat.signature_of(node.schema())) is None:
        return MISSING
    home, _, name = node.kind().partition("::")
    op, values = _compat.operator_of_schema(node.schema()), [*node.inputs(), *node.outputs()]
    is_plain = all(_is_plain(value.type()) for value in values)
    if op and (_compat.is_dispatched(op) or (name in _CALL_OPERATORS and _has_tensor(operands))):
        named = {a.name: x for a, x in zip(signature.arguments, operands) if a.kwarg_only}
        result = m.call(op, *operands[: len(operands) - len(named)], **named)
        return _compat.dtype_code(result) if isinstance(result, torch.dtype) else result
    is_pure = operands and node.outputsSize() and not signature.is_mutable
    if is_plain and is_pure and home in ("aten", "prim"):
        return scalars.compute(m, node, operands)
    return MISSING


def _has_tensor(operands: Sequence[Any]) -> bool:
    return bool(operands) and isinstance(operands[0], Tensor)


def _means(*kinds: str, on: Any = object) -> Callable[[Meaning], Meaning]:
    """Registers a meaning, for the calls whose first operand is an instance of `on`."""

    def register(meaning: Meaning) -> Meaning:
        def chosen(m: Machine, node: Any, *operands: Any) -> Any:
            fits = not operands or isinstance(operands[0], on)
            return meaning(m, node, *operands) if fits else MISSING

        for kind in kinds:
            _MEANINGS.setdefault(kind if "::" in kind else f"aten::{kind}", []).append(chosen)
        return meaning

    return register


def _call_of(function: Callable[..., Any]) -> Meaning:
    return lambda m, node, *operands: m.call(function, *operands)


def _member(m: Machine, node: Any, owner: Any, *operands: Any) -> Any:
    """The Python attribute or method that has the node's name."""
    found = m.attribute(owner, node.kind().partition("::")[2])
    return m.call(found, *operands) if callable(found) else found


# Constants and types


@_means("prim::Constant")
def _constant(m: Machine, node: Any) -> Any:
    if node.output().type().kind() == "FunctionType":  # Its calls have been inlined.
        return None
    value = node.output().toIValue()
    return m.heap.born(value) if _is_plain(node.output().type()) else m.outside.adopt(value)


_means("prim::unchecked_cast", "prim::unchecked_unwrap_optional")(lambda m, node, x: x)
_means("prim::EnumName")(lambda m, node, x: m.attribute(x, "name"))
_means("prim::EnumValue")(lambda m, node, x: m.attribute(x, "value"))
_means("is_scripting")(lambda m, node: True)
_means("has_torch_function", "_get_tracing_state")(lambda m, node, *_: False)


@_means("_unwrap_optional")
def _unwrap(m: Machine, node: Any, value: Any) -> Any:
    if value is None:
        raise Raised(RuntimeError("Unwrapping null optional"))
    return value


@_means("prim::isinstance")
def _isinstance(m: Machine, node: Any, value: Any) -> Any:
    declared = node.input().type()
    if declared.kind() == "OptionalType":
        actual = torch.NoneType.get() if value is None else declared.getElementType()
    elif declared.kind() == "UnionType":
        actual = boundary.member_for(m, value, declared.containedTypes())
    elif declared.kind() in ("AnyType", "NumberType"):  # It is no container.
        is_simple = numbers.kind_of(value) or isinstance(value, Tensor | str | None)
        return bool(boundary.member_for(m, value, node.tys("types"))) if is_simple else MISSING
    else:
        actual = declared
    return any(actual.isSubtypeOf(wanted) for wanted in node.tys("types"))


@_means("__is__", "__isnot__", "eq", "ne")
def _same(m: Machine, node: Any, a: Any, b: Any, *rest: Any) -> Any:
    is_positive = node.kind() in ("aten::__is__", "aten::eq")
    if node.inputsAt(0).type().kind() == "EnumType":
        return (a is b) == is_positive
    by_identity = a is None or b is None or (isinstance(a, Tensor) and isinstance(b, Tensor))
    if node.kind() in ("aten::__is__", "aten::__isnot__") and by_identity:
        return m.call(operator.is_, a, b) == is_positive
    return MISSING


# Tuples, lists and dicts


_means("prim::TupleConstruct")(lambda m, node, *items: items)
_means("prim::TupleUnpack")(lambda m, node, items: items)
_means("prim::ListConstruct")(lambda m, node, *items: m.heap.born(list(items)))
_means("prim::DictConstruct")(lambda m, node, *x: m.call(dict, tuple(zip(x[::2], x[1::2]))))
_means("prim::TupleIndex")(_call_of(operator.getitem))
_means("__getitem__", "select", on=list | dict)(_call_of(operator.getitem))
_means("len", on=list | dict | Tensor)(_call_of(len))
_means("list", "Size", on=list)(_call_of(list))
_means("dict")(_call_of(dict))
_means("add", on=list)(_call_of(operator.add))
_means("mul", on=list)(_call_of(operator.mul))
_means("any", on=list)(_call_of(any))
_means("all", on=list)(_call_of(all))
_means("copy", "get", on=list | dict)(_member)
_means("keys", "values", "items", on=dict)(lambda m, *x: m.call(list, _member(m, *x)))
_means("slice", on=list)(lambda m, node, items, *x: m.call(operator.getitem, items, slice(*x)))


@_means("prim::ListUnpack")
def _unpack(m: Machine, node: Any, items: Any) -> Any:
    if len(found := list(m.iterate(items))) != node.outputsSize():
        raise Raised(RuntimeError(f"Expected {node.outputsSize()} elements in a list"))
    return found


@_means("__contains__", on=dict)
def _has_key(m: Machine, node: Any, table: Any, key: Any) -> Any:
    return m.call(dict.__contains__, table, key)


def _changed(m: Machine, container: Any) -> Any:
    if m.outside.owns(container):  # Arguments are copied, so this is a copy of the module's own.
        raise Unsupported("a change to a list or dict that a scripted module holds")
    return container


@_means("clear", "extend", "insert", "pop", "reverse", "setdefault", "update", on=list | dict)
def _change(m: Machine, node: Any, container: Any, *operands: Any) -> Any:
    return _member(m, node, _changed(m, container), *operands)


def _changing(method: str) -> Meaning:
    """For the operators that give their container."""

    def meaning(m: Machine, node: Any, container: Any, *operands: Any) -> Any:
        m.call(m.attribute(_changed(m, container), method), *operands)
        return container

    return meaning


_means("append", on=list)(_changing("append"))
_means("add_", on=list)(_changing("extend"))
_means("_set_item", on=list | dict)(_changing("__setitem__"))
_means("Delete", on=list | dict)(_changing("__delitem__"))


@_means("popitem", on=dict)
def _pop_first(m: Machine, node: Any, table: Any) -> Any:
    """Python's takes the last."""
    key = m.call(next, m.call(iter, _changed(m, table)))
    return key, m.call(dict.pop, table, key)


@_means("sort", "remove", on=list)
def _change_by_values(m: Machine, node: Any, items: Any, operand: Any) -> Any:
    if str(node.inputsAt(0).type()) not in ("List[int]", "List[str]", "List[bool]"):
        return MISSING
    if node.kind() == "aten::sort":
        return m.call(list.sort, _changed(m, items), reverse=operand)
    return m.call(list.remove, _changed(m, items), operand)


# Objects


class _Instance:
    """Of a scripted class."""


@_means("prim::CreateObject")
def _create(m: Machine, node: Any) -> Any:
    if _compat.is_scripted_no_grad(node.output().type()):
        return m.call(torch.no_grad)
    return m.new_instance(_Instance)


_means("prim::Enter", on=torch.no_grad)(lambda m, node, x: m.call(m.attribute(x, "__enter__")))
_means("prim::Exit", on=torch.no_grad)(
    lambda m, node, x: m.call(m.attribute(x, "__exit__"), None, None, None)
)


@_means("prim::GetAttr")
def _get(m: Machine, node: Any, owner: Any) -> Any:
    if isinstance(owner, _compat.ScriptObject):
        return members.read(m, owner, node.s("name"))
    return m.attribute(owner, node.s("name"))


@_means("prim::SetAttr")
def _set(m: Machine, node: Any, owner: Any, value: Any) -> Any:
    if not m.outside.owns(owner):
        return m.call(setattr, owner, node.s("name"), value)
    # A container would be copied, where TorchScript shares it.
    is_simple = numbers.kind_of(value) or isinstance(value, Tensor | str | None)
    if not is_simple or not isinstance(owner, _compat.ScriptObject):
        raise Unsupported(f"setting the attribute {node.s('name')} of a scripted object")
    return members.write(m, owner, node.s("name"), value)


@_means("prim::PythonOp")
def _call_python(m: Machine, node: Any, *operands: Any) -> Any:
    """A function that is marked `torch.jit.ignore`, or a traced `autograd.Function`."""
    values = (boundary.to_python(m, x, value.type()) for x, value in zip(operands, node.inputs()))
    constants = map(m.outside.adopt, node.scalar_args())
    given = [next(values if sort == "d" else constants) for sort in node.cconv()]
    result = m.call(m.outside.adopt(node.pyobj()), *given)
    return boundary.to_script(m, result, node.output().type())


# Tensors


_means("dim", "numel", "item", "requires_grad_", "element_size", on=Tensor)(_member)
_means(*OUTSIDE_THE_IR, "retains_grad", "output_nr", "set_data", "prim::grad", on=Tensor)(
    lambda m, node, *_: _refuse(f"a tensor's {node.kind().partition('::')[2]} in TorchScript")
)
_ATTRIBUTES = "data device requires_grad itemsize nbytes is_cpu is_cuda is_meta is_mps is_xpu"
_ATTRIBUTES += " is_nested is_quantized is_sparse is_sparse_csr is_mkldnn"
_means(*(f"prim::{name}" for name in _ATTRIBUTES.split()), on=Tensor)(_member)
_means("prim::dtype")(lambda m, node, x: _compat.dtype_code(x.dtype))
_means("prim::layout")(lambda m, node, x: 0)  # Strided, since no other is an input or a result.
_means("prim::abs", on=Tensor)(_call_of(torch.abs))
_means("Bool", on=Tensor)(_call_of(bool))
_means("Float", on=Tensor)(_call_of(float))
_means("is_grad_enabled")(_call_of(torch.is_grad_enabled))
_means("set_grad_enabled")(_call_of(torch.set_grad_enabled))
_means("is_autocast_enabled")(_call_of(torch.is_autocast_enabled))
_means("manual_seed", on=int)(_call_of(torch.manual_seed))
_means("prim::NumToTensor")(lambda m, node, x: scalars.as_tensor(m, x))
_means("Int", on=Tensor)(_call_of(int))


def _refuse(construct: str) -> None:
    raise Unsupported(construct)


@_means("size", "stride", on=Tensor)
def _sizes(m: Machine, node: Any, tensor: Tensor, *dim: Any) -> Any:
    found = _member(m, node, tensor, *dim)
    return found if dim else m.call(list, found)


@_means("IntImplicit", "FloatImplicit", "ScalarImplicit")
def _implicit(m: Machine, node: Any, tensor: Tensor) -> Any:
    """A tensor that is passed where a number is declared."""
    is_int = node.kind() == "aten::IntImplicit"
    is_inexact = tensor.is_floating_point() or tensor.dtype == torch.bool
    if tensor.dim() or (is_int and is_inexact) or m.attribute(tensor, "requires_grad"):
        raise Raised(RuntimeError("this tensor cannot be passed as a number"))
    number = numbers.item(m, tensor)
    return m.call(float, number) if node.kind() == "aten::FloatImplicit" else number


@_means("prim::tolist")
def _to_list(m: Machine, node: Any, tensor: Tensor, rank: int, item: int) -> Any:
    """`item` is 0, 1 or 2, for a list that is declared to hold ints, floats or bools."""
    actual = 2 if tensor.dtype == torch.bool else 1 if tensor.is_floating_point() else 0
    if tensor.is_complex():
        return MISSING
    if (rank, item) != (tensor.dim(), actual):
        raise Raised(RuntimeError("the list's annotation does not fit the tensor"))
    return m.call(m.attribute(tensor, "tolist"))


@_means("tensor", "as_tensor")
def _from_data(m: Machine, node: Any, data: Any, code: Any, device: Any, *flag: Any) -> Any:
    dtype = None if code is None else _compat.dtype_of(m.fixed(code))
    if isinstance(data, Tensor):
        return m.call(torch.as_tensor, data, dtype=dtype, device=device or data.device)
    declared = node.inputsAt(0).type()
    while declared.kind() == "ListType":  # Even an empty list has a type.
        declared = declared.getElementType()
    defaults = {"IntType": torch.int64, "BoolType": torch.bool}
    if declared.kind() not in (*defaults, "FloatType"):
        return MISSING
    dtype = dtype or defaults.get(declared.kind(), torch.get_default_dtype())
    options = {"dtype": dtype, "device": device or "cpu", "requires_grad": any(m.fixed(flag))}
    return m.call(torch.tensor, data, **options)


@_means("grad")
def _grad(m: Machine, node: Any, *operands: Any) -> Any:
    return m.call(list, m.call(torch.autograd.grad, *operands[:5], allow_unused=operands[5]))


# Text and effects


class _Shown(tuple[Any, ...]):
    """A scripted function that gives a string, and its arguments. It runs if it is formatted."""

    __slots__ = ()

    def __format__(self, spec: str) -> str:
        return str(self[0](*self[1:]))


def _as_text(m: Machine, kind: str, values: Sequence[Any], operands: Sequence[Any]) -> Any:
    """TorchScript writes floats, lists and tensors in its own way."""
    function = scalars.function_of(kind, [x.type() for x in values], [torch.StringType.get()])
    copies = [boundary.to_python(m, x, value.type()) for x, value in zip(operands, values)]
    return text.native_field(m, _Shown((m.outside.adopt(function), *copies)))


@_means("format", "percentFormat", "str")
def _format(m: Machine, node: Any, *operands: Any) -> Any:
    return _as_text(m, node.kind(), list(node.inputs()), operands)


@_means("prim::Print")
def _print(m: Machine, node: Any, *operands: Any) -> Any:
    show = functools.partial(_as_text, m, "aten::str")
    return m.call(builtins.print, *(show([v], [x]) for v, x in zip(node.inputs(), operands)))


_means("warn")(lambda m, node, message, *_: m.call(warnings.warn, message))


@_means("prim::RaiseException")
def _raise(m: Machine, node: Any, message: Any, kind: Any = None) -> Any:
    parts = [f"{kind}: " if kind else "", text.field(m, message)]
    raise Raised(torch.jit.Error(text.joined(parts)))
