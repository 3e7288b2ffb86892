"""Tensors' attributes, methods and indexing, with run-time numbers and inputs' sizes."""

import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.interpreter import OUTSIDE_THE_IR
from torch_anf._capture.trace import Value
from torch_anf._frontends.source import numbers, windows
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING, Number

# These do not depend on a tensor's sizes.
_ATTRIBUTES = {"dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu"}
_ATTRIBUTES |= {"is_sparse"}
# A fake cannot answer for these.
_OF_THE_OBJECT = {
    *("is_inference", "is_pinned", "is_shared", "retains_grad", "output_nr", "const_data_ptr"),
    *("_is_view", "_cdata", "_backward_hooks", "apply_", "map_", "map2_", "__dict__", "__array__"),
    *("__dlpack__", "__repr__", "__str__", "__format__", "__hash__", "__reduce_ex__"),
}
_INTRINSICS = ("backward", "register_hook")
_METHODS = {
    "dim",
    "is_floating_point",
    "is_complex",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_empty",
}


def attribute(m: Machine, tensor: Tensor, name: str) -> Any:
    if name in _OF_THE_OBJECT or (name in OUTSIDE_THE_IR and name not in _INTRINSICS):
        raise Unsupported(f"a tensor's {name}")
    found = getattr(Tensor, name, MISSING)
    if found is MISSING:
        given = m.outside.input_for(tensor)
        fields = m.outside.result_of_slot(vars, given.slot) if given else None
        return MISSING if fields is None else m.outside.entry(fields, name)
    if name == "__class__":
        return m.call(type, tensor)
    if callable(found):
        return types.MethodType(found, tensor)
    if name == "requires_grad" and (site := m.recorder.join_behind(tensor)):
        raise m.hints.unstage(site)  # It may depend on the path taken.
    transforms = m.runner.batches, m.runner.tangents
    if name == "requires_grad" and any(x.hides_flag_of(tensor) for x in transforms):
        raise Unsupported("reading requires_grad under vmap or jvp, or of a tangent")
    if name == "requires_grad":
        m.recorder.use(tensor)  # It may have been set under another name.
    if name == "device":
        return _compat.device_of(tensor)
    if name in _ATTRIBUTES:
        return getattr(tensor, name)
    if name == "data":
        m.data_reads[_compat.storage_id(tensor)] = m.recorder.location
        return m.run_torch(m.recorder.data_of, tensor)
    return m.run_torch(getattr, tensor, name)


def size(m: Machine, tensor: Tensor, dim: Any) -> Any:
    """An input's size is a number like an argument's: it is guarded only if its value is needed."""
    given, dim = m.outside.input_for(tensor), m.fixed(dim)
    if given is None or type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
        m.outside.pin_sizes(tensor)
        return m.run_python(operator.getitem, tensor.shape, dim)
    dim %= tensor.dim()
    if isinstance(known := tensor.shape[dim], torch.SymInt):
        return known
    return Number(
        m.recorder.emit("size", [given.value, dim], int), int, known, frozenset([(given, dim)])
    )


def call_method(m: Machine, method: Any, tensor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if name == "size" and len(args) + len(kwargs) == 1:
        return size(m, tensor, *args, **kwargs)
    if name in ("item", "__float__", "__int__", "__bool__", "tolist"):
        found = _to_list(m, tensor) if name == "tolist" else numbers.item(m, tensor)
        return (
            m.call({"f": float, "i": int, "b": bool}[name[2]], found) if name[0] == "_" else found
        )
    if name == "requires_grad_" and m.outside.input_for(tensor):
        return _require_grad(m, tensor, *m.fixed(args), **m.fixed(kwargs))
    if name in ("__getitem__", "__setitem__"):
        return item(m, tensor, *args) if name == "__getitem__" else set_item(m, tensor, *args)
    if name in _METHODS and m.outside.input_for(tensor):
        # A stand-in of no size keeps the input's own out of it.
        like = m.run_torch(torch.empty, 0, dtype=tensor.dtype, device=tensor.device)
        return (
            m.run_torch(method, like, *args, **kwargs) if name.startswith("new") else method(tensor)
        )
    return m.run_torch(method, tensor, *args, **kwargs)


def _to_list(m: Machine, tensor: Tensor) -> Any:
    if not tensor.dim():
        return numbers.item(m, tensor)
    return m.heap.born([_to_list(m, row) for row in m.iterate(tensor)])


def _require_grad(m: Machine, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """The real input gains the flag just before each run, unseen by what has read it so far."""
    given = m.outside.input_for(tensor)
    if given is None or requires_grad == tensor.requires_grad:
        return tensor
    if not requires_grad or m.regions:
        raise Unsupported("this change to an input's requires_grad")
    m.record(lambda: tensor.requires_grad_(), (), {})
    old, given.value, given.gains_grad = given.value, Value("x"), True
    old.op, old.args = "detach", [given.value]
    m.recorder.root.calls.insert(0, old)
    m.recorder.leaves[id(tensor)] = next(i for i, x in enumerate(m.recorder.inputs) if x is tensor)
    m.recorder.bind(tensor, given.value)
    return tensor


def _is_position(part: Any) -> bool:
    is_scalar = (
        isinstance(part, Tensor) and not part.dim() and part.dtype in (torch.int64, torch.int32)
    )
    return is_scalar or numbers.kind_of(part) is int


def _dims_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is ... or numbers.kind_of(part) is bool else 1


def _select(m: Machine, tensor: Tensor, dim: int, index: Any) -> Tensor:
    """The result's type is the same for any index, so it is recorded for one that is in range."""
    index = numbers.item(m, index) if isinstance(index, Tensor) else numbers.as_number(m, index)
    if not isinstance(index, Number):
        known: Tensor = m.record(Tensor.select, (tensor, dim, index), {})
        return known
    result: Tensor = m.record(Tensor.select, (tensor, dim, 0), {})
    call = m.recorder.operand(result)
    call.args = [*call.args[:2], index.value]
    m.indexed_storages.add(_compat.storage_id(tensor))
    if given := m.outside.input_for(tensor):
        given.walked.add(dim)
    return result


def _read_bounds(m: Machine, index: Any) -> Any:
    """The index, with numbers in the place of tensors that bound its slices."""
    if type(index) is tuple:
        return tuple(_read_bounds(m, part) for part in index)
    if type(index) is not slice:
        return index
    bounds = index.start, index.stop, index.step
    return slice(
        *(numbers.item(m, x) if isinstance(x, Tensor) and _is_position(x) else x for x in bounds)
    )


def _take_positions(m: Machine, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Applies the parts of an index that are ints, and gives the rest."""
    parts = list(index) if type(index) is tuple else [index]
    spare = tensor.dim() - sum(map(_dims_taken, parts))
    if (
        spare < 0
        or any(isinstance(part, list) for part in parts)
        or not any(map(_is_position, parts))
    ):
        return tensor, index
    selected, rest, dim = [], [], 0
    for part in parts:
        if _is_position(part):
            selected.append((dim, part))
        else:
            rest.append(part)
        dim += spare if part is ... else _dims_taken(part)
    given = m.outside.input_for(tensor)
    if given:
        given.selected &= {selected[0][0]}
    for done, (dim, part) in enumerate(selected):
        tensor = _select(m, tensor, dim - done, part)
    return tensor, tuple(rest)


def _take_windows(m: Machine, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Applies the slices of an index that move with a loop's counter, and gives the rest."""
    parts = list(index) if type(index) is tuple else [index]
    spare, dim, view = tensor.dim() - sum(map(_dims_taken, parts)), 0, tensor
    if spare < 0 or any(isinstance(part, list) for part in parts):
        return tensor, index
    for i, part in enumerate(parts):
        if type(part) is slice and (length := windows.length_of(m, part, tensor.shape[dim])):
            view, parts[i] = windows.take(m, view, dim, part, length), slice(None)
        dim += spare if part is ... else _dims_taken(part)
    return (tensor, index) if view is tensor else (view, tuple(parts))


def item(m: Machine, tensor: Tensor, index: Any) -> Any:
    view, rest = _take_windows(m, *_take_positions(m, tensor, _read_bounds(m, index)))
    is_done = view is not tensor and all(
        x is ... or (type(x) is slice and x == slice(None)) for x in rest
    )
    return view if is_done else m.run_torch(operator.getitem, view, rest)


def set_item(m: Machine, tensor: Tensor, index: Any, value: Any) -> None:
    m.outside.pin_sizes(tensor)
    view, rest = _take_windows(m, *_take_positions(m, tensor, _read_bounds(m, index)))
    if isinstance(value, Number) and not m.can_pin(value):
        value = m.run_torch(torch.full, (), value, dtype=tensor.dtype, device=tensor.device)
    m.run_torch(operator.setitem, view, ... if type(rest) is tuple and not rest else rest, value)


def from_data(m: Machine, function: Any, data: Any, *args: Any, **options: Any) -> Any:
    """torch.tensor and torch.as_tensor, which may be given run-time numbers and tensors."""
    leaves: list[Any] = []
    if not isinstance(data, Tensor):
        if options.get("dtype") is None:
            data = m.convert(data, functools.partial(numbers.of_one_kind, m))
        data = m.convert(data, lambda x: leaves.append(x) or x)  # type: ignore[func-returns-value]
    is_late = [
        isinstance(x, Tensor) or (numbers.is_dynamic(x) and not m.can_pin(x)) for x in leaves
    ]
    if not any(is_late):
        if any(numbers.numpy_flag(x) and numbers.kind_of(x) for x in leaves) and not args:
            options["dtype"] = options.get("dtype") or _dtype_of(m, data)
        return m.run_torch(function, data, *args, **options)
    options = {k: x for k, x in options.items() if x is not None}
    options["dtype"] = options.get("dtype") or _dtype_of(m, data)
    requires_grad = options.pop("requires_grad", False)

    def build(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return m.run_torch(torch.stack, [build(x) for x in part])
        if isinstance(part, Tensor):
            return m.run_torch(lambda: part.detach().reshape(()).to(**options, copy=True))
        return m.run_torch(
            torch.full,
            (),
            numbers.converted(m, part, int) if numbers.kind_of(part) is bool else part,
            **options,
        )

    return m.run_torch(Tensor.requires_grad_, build(data), requires_grad)


def _dtype_of(m: Machine, data: Any) -> Any:
    """The one that torch.tensor gives."""

    def sample(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.zeros((), dtype=leaf.dtype)
        return numbers.class_of(m, leaf)(0) if numbers.is_dynamic(leaf) else leaf

    with _compat.without_modes():
        return m.run_python(torch.tensor, m.convert(data, sample)).dtype
