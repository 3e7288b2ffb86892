"""Runs a program of the IR as calls of torch, so that a tracer sees plain ATen operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.operators import operator_named, tensors_in
from torch_anf._capture.traced_numbers import Boxed, box, compute, unbox

# ("value", its place among a graph's parameters and calls), ("graph", its place in the listing),
# ("size", an expression in symbols), ("tuple", operands) or ("constant", itself).
Operand = tuple[str, Any]
# A primitive's name, its operands, the dtype of a tensor result, and the user's line.
Call = tuple[str, list[Operand], torch.dtype | None, str]

_SIZE_FUNCTIONS = {"div": lambda a, b: a // b, "min": torch.sym_min, "max": torch.sym_max}
_FUNCTIONAL = "functional::"
# PyTorch takes a number as their second tensor.
_TAKE_NUMBERS = ("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor")
# PyTorch has no gradient for these, so a program that called them could not be trained further.
_WITHOUT_GRADIENT = ("silu_backward", "mish_backward")


class Listing(NamedTuple):
    """What csrc/python/listing.cpp gives."""

    graphs: list[tuple[list[Call], Operand]]  # The calls and the output. The first is the entry.
    # Where each symbol is read: an argument's position, "size", "stride" or "", and a dimension.
    symbols: dict[str, tuple[int, str, int]]
    written: list[int]  # The arguments whose final values come after the results.

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        symbols = {
            name: getattr(arguments[i], method)(dim) if method else arguments[i]
            for name, (i, method, dim) in self.symbols.items()
        }
        results = [*unbox(_Frame(self, symbols).run(0, arguments))]
        finals = [results.pop() for _ in self.written][::-1]
        targets = [arguments[position] for position in self.written]
        by_final = {id(final): target for final, target in zip(finals, targets)}
        # A final value may be a view of another argument's old one.
        for target, final in zip(targets, [x.clone() for x in finals]):
            (target.detach() if target.is_leaf and target.requires_grad else target).copy_(final)
        return [by_final.get(id(result), result) for result in results]


class _Frame:
    def __init__(self, listing: Listing, symbols: dict[str, Any]) -> None:
        self._listing = listing
        self._symbols = symbols
        self._values: list[Any] = []

    def run(self, graph: int, arguments: Sequence[Any]) -> Any:
        calls, output = self._listing.graphs[graph]
        self._values += arguments
        for call in calls:
            self._values.append(self._call(*call))
        return self._read(output)

    def _read(self, operand: Operand) -> Any:
        kind, content = operand
        if kind == "size":
            return eval(content, dict(_SIZE_FUNCTIONS), self._symbols)
        if kind == "tuple":
            return [*map(self._read, content)]
        return self._values[content] if kind == "value" else content

    def _call(self, op: str, operands: list[Operand], dtype: torch.dtype | None, line: str) -> Any:
        if op == "bind":
            value, dim = unbox(self._read(operands[0])), self._read(operands[2])
            self._symbols[operands[1][1]] = value if dim is None else value.size(dim)
            return None
        args = [*map(self._read, operands)]
        if op.startswith("num."):
            return compute(op.removeprefix("num."), args)
        match op:
            case "tuple":
                return args
            case "getitem":
                return args[0][unbox(args[1])]
            case "after":
                return args[0]
            case "size":
                return args[0].size(args[1])
            case "stop":
                return args[0].detach()
            case "attach":
                attached = args[1].clone()
                attached.detach().copy_(args[0].detach())
                return attached
            case "exit":
                return _check(args[0], f"the check at {line} failed")
            case "_local_scalar_dense":
                return Boxed.of(args[0])
            case "invoke":
                return _Frame(self._listing, self._symbols).run(args[0], args[1:])
            case "branch":
                return self._branch(args[0], args[1:3], args[3:])
            case "loop":
                return self._loop(args[0], args[1:])
        return _call_operator(op, unbox(args), dtype)

    def _body(self, graph: int, given: "_Packing", made: list["_Packing"]) -> Callable[..., Any]:
        """A function of tensors and sizes. It notes in `made` how its results were packed."""

        def body(*flat: Any) -> tuple[Tensor, ...]:
            values, count = given.unpack(flat), len(self._symbols)
            symbols = dict(zip(self._symbols, values[len(values) - count :]))
            results = _Frame(self._listing, symbols).run(graph, values[: len(values) - count])
            made.append(_Packing(results, varying=len(results)))
            # A branch that only checks something could not be saved without a result.
            return tuple(made[-1].flat) or (torch.zeros(()),)

        return body

    def _branch(self, test: Any, graphs: list[int], args: list[Any]) -> list[Any]:
        given, made = _Packing([*args, *self._symbols.values()], varying=0), list[_Packing]()
        bodies = [self._body(graph, given, made) for graph in graphs]
        flat = _compat.traced_cond(box(test).tensor.bool(), bodies, given.flat)
        return made[0].unpack(flat)

    def _loop(self, graph: int, args: list[Any]) -> list[Any]:
        count = _count_results(self._listing.graphs[graph])
        given, made = _Packing([*args, *self._symbols.values()], count), list[_Packing]()
        carries = sum(x is not None for x in args[:count])
        flat = _compat.traced_while(
            lambda go, *_: go.clone(),
            self._body(graph, given, made),
            given.flat[:carries],
            given.flat[carries:],
        )
        return made[0].unpack(flat)


def _count_results(graph: tuple[list[Call], Operand]) -> int:
    """A loop's body ends by making a tuple of them, unless they are all constants."""
    calls, (kind, content) = graph
    return len(content if kind == "tuple" else calls[-1][1])


class _Packing:
    """Values as PyTorch's control flow takes them: tensors and sizes, with constants left out.

    The first `varying` differ from one path or trip to another. Each is passed as a new contiguous
    tensor, since PyTorch allows no alias there, nor a change of layout.
    """

    def __init__(self, values: Sequence[Any], varying: int) -> None:
        self.flat: list[Any] = []
        self._readers = [self._add(value, i < varying) for i, value in enumerate(values)]

    def _add(self, value: Any, varies: bool) -> Callable[[Sequence[Any]], Any]:
        is_traced = isinstance(value, Tensor | Boxed | _compat.Symbolic)
        if value is None or not (varies or is_traced):
            return lambda _: value
        is_boxed = not isinstance(value, Tensor if varies else Tensor | torch.SymInt)
        passed, place = box(value).tensor if is_boxed else value, len(self.flat)
        self.flat.append(passed.clone(memory_format=torch.contiguous_format) if varies else passed)
        return lambda flat: Boxed(flat[place]) if is_boxed else flat[place]

    def unpack(self, flat: Sequence[Any]) -> list[Any]:
        return [read(flat) for read in self._readers]


def _check(holds: Any, message: str) -> None:
    if isinstance(holds, torch.SymBool):
        _compat.check_sizes(holds, message)
    elif holds is not True:
        _compat.check_tensor(box(holds).tensor, message)


def _call_operator(name: str, args: list[Any], dtype: torch.dtype | None) -> Any:
    # The IR's `view` copies where the layout requires it.
    is_reshape = name in ("view", "_unsafe_view")
    op = operator_named("reshape" if is_reshape else name.removeprefix(_FUNCTIONAL))
    for i, (argument, value) in enumerate(zip(op.arguments, args)):
        is_number = isinstance(value, int | float | complex | _compat.Symbolic)
        if is_number and str(argument.type) == "Tensor" and (name not in _TAKE_NUMBERS or i == 0):
            args[i] = _as_operand(value, args, dtype)
        else:
            args[i] = _compat.enum_of(argument, value)
    if name in _WITHOUT_GRADIENT:
        return op.call(_compat.decomposition_table[op.overload], args)
    if not name.startswith(_FUNCTIONAL):
        return op(*args)
    for i in op.written:
        args[i] = _compat.tree_map(lambda x: x if x is None else x.clone(), args[i])
    results = op(*args)
    results = results if isinstance(results, tuple) else [results] if op.has_results else []
    returns = _compat.schema(op.overload).returns
    results = [x for x, declared in zip(results, returns) if not declared.alias_info]
    results += [args[i] for i in op.written]
    return results if len(results) > 1 else results[0]


def _as_operand(number: Any, args: Sequence[Any], dtype: torch.dtype | None) -> Tensor:
    """A number in a tensor's place, with a dtype that leaves the result's as it is."""
    tensors = tensors_in(args)
    if dtype is None or dtype == torch.bool:
        dtypes = [x.dtype for x in tensors if x.is_floating_point()]
        dtype = (
            functools.reduce(torch.promote_types, dtypes) if dtypes else box(number).tensor.dtype
        )
    return torch.scalar_tensor(number, dtype=dtype, device=tensors[0].device if tensors else None)
