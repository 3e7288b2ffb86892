"""Turns symbolic sizes and numbers into arithmetic on the values that they came from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from torch_anf import _C
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.sizes import UNKNOWN, free_symbols, name_symbols, to_size
from torch_anf._capture.trace import Value
from torch_anf._compat import Symbolic, device_of, has_symbols

# By the name of the sympy class. More than two arguments fold from the left.
_PRIMITIVES = {
    "Add": "add",
    "Mul": "mul",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "Min": "min",
    "Max": "max",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "Equality": "eq",
    "Unequality": "ne",
    "And": "and",
    "Or": "or",
    "Not": "not",
    "Abs": "abs",
    "ToFloat": "float",
    "TruncToInt": "int",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}
_MIRRORED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}
# The IR has no primitive for these, so they are computed on a 0-d tensor.
_THROUGH_TENSOR = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "log2")
# By the name of what an FX node calls.
_CALLS = {name: name for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "neg", "abs")}
_CALLS |= {"truediv": "div", "floor": "floor", "ceil": "ceil", "__round__": "round"}
_CALLS |= {"trunc": "int", "sym_int": "int", "sym_float": "float", "sym_sqrt": "sqrt"}


class Symbols:
    """Knows where each symbol can be read: a size of some tensor, or a number that is a value."""

    def __init__(self, emit: Callable[..., Value]) -> None:
        self._emit = emit
        self._sources: dict[sympy.Basic, tuple[Symbolic, Value, int | None]] = {}
        self.has_sizes = False  # Or ints, which may become sizes.
        self._used: set[Value] = set()
        self._in_shapes: set[sympy.Basic] = set()
        self._numbers: dict[Value, Symbolic] = {}
        self._tensors: dict[Value, tuple[Any, ...]] = {}  # Their dtype, device, sizes and strides.
        self._computed: dict[int, tuple[Any, Value]] = {}  # By the id of a number's node.

    def follow_call(self, name: str, args: Sequence[Any], result: Symbolic) -> None:
        """Records arithmetic with floats as it is written.

        A symbolic expression takes floats for real numbers: it has `(x + 1) - x` as 1, and
        `1.0 // 0.1` as 10, where Python has 9.
        """
        numbers = [x for x in args if isinstance(x, Symbolic)]
        has_float = any(
            isinstance(x, torch.SymFloat) or id(x.node) in self._computed for x in numbers
        )
        are_numbers = all(isinstance(x, Symbolic | int | float) for x in args)
        rounds_to_digits = name == "__round__" and len(args) > 1
        if name in _CALLS and has_float and are_numbers and not rounds_to_digits:
            operands = [self.operand(x) if isinstance(x, Symbolic) else x for x in args]
            value = self._emit(f"num.{_CALLS[name]}", operands, result.node.pytype)
            self._computed[id(result.node)] = result.node, value

    def define_number(self, number: Symbolic, value: Value) -> None:
        if not number.node.expr.is_number:
            self._numbers[value] = number
            self.has_sizes |= isinstance(number, torch.SymInt)
            self._sources.setdefault(number.node.expr, (number, value, None))

    def define_sizes(self, tensor: Tensor, value: Value, is_input: bool = False) -> None:
        if has_symbols(tensor):
            self.has_sizes = True
            self._tensors[value] = tensor.dtype, device_of(tensor), tensor.shape, tensor.stride()
        for dim, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and not (expr := size.node.expr).is_number:
                self._in_shapes |= expr.free_symbols
                # An input's size is known when a call is planned, while an int argument is not.
                if is_input or not expr.free_symbols <= self._sources.keys():
                    known = self._sources.get(expr)
                    if known is None or known[2] is None:
                        self._sources[expr] = size, value, dim

    def varying(
        self, parameters: Sequence[Value], walked: Mapping[Value, "_C.TensorType"]
    ) -> list["_C.Varying"]:
        """What one plan should serve many of, among a graph's parameters.

        `walked` has UNKNOWN for the sizes that the recording never looked at.
        """
        tensors = {x: self._tensors[x] for x in parameters if x in self._tensors}
        symbols = name_symbols([size for tensor in tensors.values() for size in tensor[2]])
        found: list[_C.Varying] = []
        for position, value in enumerate(parameters):
            if value in tensors:
                dtype, device, sizes, strides = tensors[value]
                shape = [to_size(size, symbols) for size in sizes]
                for dim, size in enumerate(walked[value][2] if value in walked else ()):
                    shape[dim] = (
                        UNKNOWN if size == UNKNOWN and type(shape[dim]) is int else shape[dim]
                    )
                gaps_vary = not free_symbols(strides) <= free_symbols(sizes)
                found.append((position, (dtype, device, tuple(shape), None), gaps_vary))
            elif value in walked:
                found.append((position, walked[value], False))
            elif value in self._used and free_symbols([self._numbers.get(value)]) & self._in_shapes:
                found.append((position, int, False))
        return found

    def condition(self, relation: sympy.Basic) -> Any:
        return self._translate(relation)

    def operand(self, number: Symbolic) -> Any:
        if id(number.node) in self._computed:
            return self._computed[id(number.node)][1]
        result = self._translate(number.node.expr)
        return result if isinstance(result, Value) else number.node.pytype(result)

    def _read(self, expr: sympy.Basic) -> Value | None:
        if expr.is_Symbol and expr not in self._sources:
            # The shape environment renames a symbol when it learns that two are equal.
            for source in list(self._sources.values()):
                self._sources.setdefault(source[0].node.expr, source)
        if expr not in self._sources:
            return None
        _, value, dim = self._sources[expr]
        self._used.add(value)
        return value if dim is None else self._emit("size", [value, dim], int)

    def _translate(self, expr: sympy.Basic) -> Any:
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_number:
            return int(expr) if expr.is_Integer else float(expr)
        if (value := self._read(expr)) is not None:
            return value
        kind = type(expr).__name__
        if kind == "Piecewise":
            result = self._translate(expr.args[-1].expr)
            for choice, condition in reversed(expr.args[:-1]):
                operands = [self._translate(condition), self._translate(choice), result]
                result = self._emit("num.where", operands)
            return result
        if kind == "Mul" and (fraction := expr.as_coeff_Mul()[0]).is_Rational and fraction.q > 1:
            raise Unsupported(f"the symbolic expression {expr}")
        args = [self._translate(arg) for arg in expr.args]
        if kind in _MIRRORED:
            return self._emit(f"num.{_MIRRORED[kind]}", args[::-1])
        if kind in _PRIMITIVES:
            op = f"num.{_PRIMITIVES[kind]}"
            if len(args) == 1:
                return self._emit(op, args)
            return functools.reduce(lambda a, b: self._emit(op, [a, b]), args)
        if (op := kind.removeprefix("OpaqueUnaryFn_")) in _THROUGH_TENSOR:
            cpu = torch.device("cpu")
            scalar = torch.float64, cpu, (), ()
            boxed = self._emit("scalar_tensor", [*args, torch.float64, None, cpu], scalar)
            return self._emit("_local_scalar_dense", [self._emit(op, [boxed], scalar)], float)
        raise Unsupported(f"the symbolic expression {expr}")
