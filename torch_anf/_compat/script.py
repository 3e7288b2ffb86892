"""TorchScript's graphs, its objects and its interpreter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

ScriptObject = torch._C.ScriptObject  # A scripted module's state, which is held in C++.
SCRIPTED_STATE = "_c"  # The attribute of the Python module that has it.

_named_tuples: dict[Any, type] = {}


@functools.cache
def signature_of(schema: str) -> torch.FunctionSchema | None:
    return None if schema == "(no schema)" else torch._C.parse_schema(schema)


@functools.cache
def operator_of_schema(schema: str) -> OpOverload | None:
    if (signature := signature_of(schema)) is None:
        return None
    namespace, _, name = signature.name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return getattr(packet, signature.overload_name or "default", None)


def is_dispatched(op: OpOverload) -> bool:
    """The other operators are built into TorchScript's interpreter."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def interpreted(kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any]:
    """A function that has TorchScript run one node, whose operands and results have these types."""
    graph: Any = torch._C.Graph()
    given = [graph.addInput(f"x{i}").setType(declared) for i, declared in enumerate(inputs)]
    node = graph.insertNode(graph.create(kind, given, len(outputs)))
    for output, declared in zip(node.outputs(), outputs):
        graph.registerOutput(output.setType(declared))
    if len(outputs) > 1:
        graph.makeMultiOutputIntoTuple()
    function: Callable[..., Any] = torch._C._create_function_from_graph("node", graph)
    return function


def named_tuple_class(declared: Any) -> Any:
    """As TorchScript gives to Python. It is None for a type of plain tuples."""
    if declared.annotation_str.startswith("Tuple["):
        return None
    blanks = [torch.AnyType.get()] * len(declared.elements())
    sample = interpreted("prim::TupleConstruct", blanks, [declared])(*[0] * len(blanks))
    return _named_tuples.setdefault((declared.annotation_str, sample._fields), type(sample))


def is_endless(trips: Any) -> bool:
    """Whether a loop's bound is the one that `while` gets."""
    return bool(trips.toIValue() == 2**63 - 1)


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    """In TorchScript, a dtype is an int."""
    with _disable_current_modes():
        return int(torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="meta")))


@functools.cache
def dtype_of(code: int) -> torch.dtype:
    with _disable_current_modes():
        found: torch.dtype = torch.ops.aten.empty([0], dtype=code, device="meta").dtype
    return found


def is_scripted_no_grad(declared: Any) -> bool:
    return bool(declared.qualified_name() == "__torch__.torch.autograd.grad_mode.no_grad")
