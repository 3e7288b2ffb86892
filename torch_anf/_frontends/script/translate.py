"""TorchScript graphs, as the Python that they mean. Its branches and loops are then staged."""

import ast
import functools
import math
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import scopes
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.syntax import Definition, define
from torch_anf._frontends.source.values import MISSING, Intrinsic

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine

_BINARY = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%"},
    **{"pow": "**", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    **{"__and__": "&", "__or__": "|", "__is__": "is", "__isnot__": "is not"},
}
# For operators on numbers and containers, by name and count of operands.
_ON_VALUES = {
    **{(name, 2): f"{{0}} {sign} {{1}}" for name, sign in _BINARY.items()},
    **{
        (name, 1): f"math.{name}({{0}})"
        for name in ("sqrt", "exp", "log", "sin", "cos", "floor", "ceil")
    },
    ("neg", 1): "-{0}",
    ("abs", 1): "abs({0})",
    ("min", 2): "min({0}, {1})",
    ("max", 2): "max({0}, {1})",
    ("add_", 2): "operator.iadd({0}, {1})",
    ("__range_length", 3): "len(range({0}, {1}, {2}))",
    ("__derive_index", 3): "{1} + {0} * {2}",
    ("slice", 4): "{0}[{1}:{2}:{3}]",
    ("list", 1): "list({0})",
    **{(name, 1): f"{name}({{0}})" for name in ("min", "max", "sum", "any", "all")},
}
# For those that mean the same whether or not they are given tensors.
_ON_ANYTHING = {
    **{(name, 1): "{0}" for name in ("unchecked_cast", "_unwrap_optional")},
    **{(name, 1): "{0}.item()" for name in ("item", "ScalarImplicit")},
    **{(name, 1): "int({0})" for name in ("Int", "IntImplicit")},
    **{(name, 1): "float({0})" for name in ("Float", "FloatImplicit")},
    **{(name, 1): f"{{0}}.{name}" for name in ("device", "data", "requires_grad", "is_cuda")},
    ("dtype", 1): "dtype_code({0}.dtype)",
    ("get", 2): "{0}.get({1})",
    ("get", 3): "{0}.get({1}, {2})",
    ("requires_grad_", 2): "{0}.requires_grad_({1})",
    ("Enter", 1): "{0}.__enter__()",
    ("Exit", 1): "{0}.__exit__(None, None, None)",
    ("set_grad_enabled", 1): "torch.set_grad_enabled({0})",
    ("is_grad_enabled", 0): "torch.is_grad_enabled()",
    **{(name, 1): f"list({{0}}.{name}())" for name in ("keys", "values", "items", "size")},
    **{(name, 2): "{0}[{1}]" for name in ("__getitem__", "TupleIndex")},
    ("Bool", 1): "bool({0})",
    ("__not__", 1): "not {0}",
    ("__is__", 2): "{0} is {1}",
    ("__isnot__", 2): "{0} is not {1}",
    ("__contains__", 2): "{1} in {0}",
    ("len", 1): "len({0})",
    ("size", 2): "{0}.size({1})",
    ("dim", 1): "{0}.dim()",
    ("numel", 1): "{0}.numel()",
    ("append", 2): "{0}.append({1}) or {0}",
    ("extend", 2): "{0}.extend({1})",
    ("pop", 2): "{0}.pop({1})",
    ("_set_item", 3): "operator.setitem({0}, {1}, {2}) or {0}",
    (
        "NumToTensor",
        1,
    ): "torch.tensor({0}, dtype=torch.float64 if isinstance({0}, float) else None)",
    ("Uninitialized", 0): "None",
    ("warn", 2): "None",
    ("grad", 6): "list(torch.autograd.grad({0}, {1}, {2}, {3}, {4}, allow_unused={5}))",
}
_DISPLAYS = {"ListConstruct": "[{}]", "TupleConstruct": "({})", "Print": "print({})"}


for _function in (_compat.dtype_code, _compat.dtype_of):
    intrinsic(_function)(lambda m, x, function=_function: function(m.fixed(x)))


def _name(value: Any) -> str:
    return f"v{value.unique()}"


def _names(values: Any) -> str:
    return "".join(f"{_name(value)}, " for value in values)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {
            "__name__": __name__,
            "torch": torch,
            "math": math,
            "operator": operator,
            "dtype_code": _compat.dtype_code,
            "dtype_of": _compat.dtype_of,
        }

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def block(self, block: Any, indent: str, targets: str) -> None:
        for node in block.nodes():
            self._node(node, indent)
        self.lines.append(f"{indent}({targets}) = ({_names(block.outputs())})")

    def _node(self, node: Any, indent: str) -> None:
        inputs, outputs = list(node.inputs()), list(node.outputs())
        kind, inner = node.kind(), indent + " "

        def write(line: str) -> None:
            self.lines.append(indent + line)

        if kind == "prim::If":
            for header, block in zip((f"if {_name(inputs[0])}:", "else:"), node.blocks()):
                write(header)
                self.block(block, inner, _names(outputs))
        elif kind == "prim::Loop":
            (body,) = node.blocks()
            counter, *carried = body.inputs()
            go = f"go{counter.unique()}, "
            write(f"({go}{_names(carried)}) = ({_names(inputs[1:])})")
            if (
                inputs[1].toIValue() is True
                and next(body.outputs()).toIValue() is True
                and not _compat.is_endless(inputs[0])
            ):
                write(f"for {_name(counter)} in range({_name(inputs[0])}):")
            else:
                write(f"{_name(counter)} = -1")
                write(f"while {go[:-2]} & ({_name(counter)} + 1 < {_name(inputs[0])}):")
                write(f" {_name(counter)} += 1")
            self.block(body, inner, go + _names(carried))
            write(f"({_names(outputs)}) = ({_names(carried)})")
        elif kind == "prim::RaiseException":
            write(f"raise torch.jit.Error({_name(inputs[0])})")
        elif kind == "prim::SetAttr":
            write(f"setattr({_name(inputs[0])}, {node.s('name')!r}, {_name(inputs[1])})")
        else:
            is_unpacked = len(outputs) > 1 or kind.endswith("Unpack")
            targets = (
                f"({_names(outputs)})" if is_unpacked else _name(outputs[0]) if outputs else "_"
            )
            write(f"{targets} = {self._expression(node, inputs)}")

    def _expression(self, node: Any, inputs: list[Any]) -> str:
        name, operands = node.kind().partition("::")[2], [_name(value) for value in inputs]
        if name == "Constant":
            is_function = node.output().type().kind() == "FunctionType"
            value = None if is_function else node.output().toIValue()
            return (
                f"list({self.constant(tuple(value))})"
                if isinstance(value, list)
                else self.constant(value)
            )
        if name == "GetAttr":
            return f"getattr({operands[0]}, {node.s('name')!r})"
        if name in ("TupleUnpack", "ListUnpack"):
            return operands[0]
        if name in _DISPLAYS:
            return _DISPLAYS[name].format(_names(inputs))
        if name == "DictConstruct":
            return f"dict(zip([{_names(inputs[::2])}], [{_names(inputs[1::2])}]))"
        if name == "CreateObject" and _compat.is_scripted_no_grad(node.output()):
            return "torch.no_grad()"
        if name == "tensor" and len(inputs) == 4:
            data, dtype, device, flag = operands
            where = f"dtype=dtype_of({dtype}), device={device}"
            return f"torch.tensor({data}, {where}, requires_grad={flag})"
        if name == "format":
            return f"{operands[0]}.format({_names(inputs[1:])})"
        has_tensor = any(value.type().kind() == "TensorType" for value in inputs)
        key = name, len(inputs)
        if form := _ON_ANYTHING.get(key) or (None if has_tensor else _ON_VALUES.get(key)):
            is_float = name in _BINARY and node.output().type().kind() == "FloatType"
            # Unlike Python, it gives a float for a power of ints.
            return form.format(*(f"float({x})" if is_float else x for x in operands))
        if (op := _compat.operator_of_node(node)) is None:
            raise Unsupported(f"TorchScript's {node.kind()}")
        arguments = zip(_compat.schema(op).arguments, operands)
        listed = ", ".join(f"{a.name}={x}" if a.kwarg_only else x for a, x in arguments)
        return f"{self.constant(op)}({listed})"


def _converted(given: str, declared: Any) -> str:
    """An argument as TorchScript takes it: an int becomes a float if one is declared."""
    if declared.kind() == "FloatType":
        return f"float({given})"
    if declared.kind() in ("OptionalType", "ListType"):
        inner = _converted("x", declared.getElementType())
        if inner != "x" and declared.kind() == "ListType":
            return f"[{inner} for x in {given}]"
        if inner != "x":
            return f"[None if x is None else {inner} for x in [{given}]][0]"
    if declared.kind() == "IntType":
        return f"(dtype_code({given}) if isinstance({given}, torch.dtype) else {given})"
    return given


@functools.lru_cache(maxsize=64)
def _translate(owner: Any, name: str) -> tuple[Definition, types.FunctionType]:
    scripted = getattr(owner, name) if name else owner
    graph, writer = scripted.inlined_graph, _Writer()
    parameters = []
    for value, argument in zip(graph.inputs(), scripted.schema.arguments):
        default = (
            f"={writer.constant(argument.default_value)}" if argument.has_default_value() else ""
        )
        parameters.append(argument.name.replace(".", "_") + default)
        given = parameters[-1].partition("=")[0]
        writer.lines.append(f" {_name(value)} = {_converted(given, value.type())}")
    writer.block(graph, " ", "result,")
    text = "\n".join([f"def scripted({', '.join(parameters)}):", *writer.lines, " return result"])
    tree: Any = ast.parse(text).body[0]
    return define(tree), types.FunctionType((lambda: None).__code__, writer.constants)


def call(m: "Machine", owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """A scripted module's method or, without a name, a scripted function."""
    m.outside.pin(owner)
    definition, home = _translate(owner, name)
    nothing = Definition("", definition.arguments, [], frozenset(), frozenset(), False)
    names = map(ast.unparse, definition.arguments.defaults)
    defaults = tuple(m.outside.adopt(home.__globals__[name]) for name in names)
    function = Closure(definition, scopes.new_scope(m, nothing, None, home), defaults)
    return m.call(function, *[owner] * bool(name), *args, **kwargs)


@functools.cache
def _getter(name: str) -> Any:
    return lambda module: getattr(module, name, MISSING)


def attribute(m: "Machine", module: torch.jit.ScriptModule, name: str) -> Any:
    """A scripted module keeps its state in C++, so it is asked again on every call."""
    if isinstance(getattr(module, name, None), torch.ScriptMethod):
        return Intrinsic(functools.partial(call, m, module, name))
    return m.outside.result_of(_getter(name), module)
