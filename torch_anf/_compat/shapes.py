"""Symbolic sizes."""

import contextlib
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
    statically_known_false,
    statically_known_true,
)

from torch_anf._compat.tensors import aten

_PLACEHOLDER = re.compile(r"L\['(t\d+)'\]")


def traced_shapes() -> ShapeEnv:
    """The symbols of the graph that Dynamo is compiling. Guards added to it become Dynamo's."""
    context = torch._guards.TracingContext.try_get()
    return (context and context.fake_mode and context.fake_mode.shape_env) or ShapeEnv()


class OwnShapes(ShapeEnv):
    """These serve only PyTorch's logs, and their first search of the stack imports Inductor."""

    on_guard: Callable[[Any], None] | None = None  # Is given each sympy relation that is guarded.

    def _get_user_frame(self) -> types.FrameType:
        return sys._getframe()

    def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _log_guard(self, prefix: str, g: Any, *args: Any, **kwargs: Any) -> None:
        if self.on_guard:
            self.on_guard(g)


def unknown_int(shapes: ShapeEnv, is_size: bool) -> torch.SymInt:
    number = shapes.create_unbacked_symint()
    if is_size:
        torch._check(number >= 0)
    return number


def unknown_number(shapes: ShapeEnv, kind: type) -> torch.SymInt | torch.SymFloat:
    return shapes.create_unbacked_symint() if kind is int else shapes.create_unbacked_symfloat()


def count_unknowns(shapes: ShapeEnv) -> int:
    """How many ints with no hint have been made so far. Each is named by its place: u0, u1."""
    return shapes.unbacked_symint_counter


def is_older(expr: Any, count: int) -> bool:
    """Whether a size or a relation holds only inputs' sizes and the first `count` unknown ints."""
    unknowns = free_unbacked_symbols(expr)
    return all(x.is_integer and int(x.name.removeprefix("u")) < count for x in unknowns)


def assume(fact: Any) -> None:
    if isinstance(fact, torch.SymBool) and isinstance(fact.node.expr, sympy.Eq):
        # PyTorch won't let a symbol that it has marked as a size be found to be 0 or 1.
        fact.node.shape_env.size_like -= fact.node.expr.free_symbols
    torch._check(fact)


def varying_size(shapes: ShapeEnv, size: int, name: str) -> int | torch.SymInt:
    from torch._dynamo.source import ConstantSource

    symbol = shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=ConstantSource(name))


def size_test(shapes: ShapeEnv, sizes: Sequence[Any]) -> Callable[..., bool]:
    """A function of these sizes' values: whether what was recorded for them holds."""
    text = shapes.produce_guards_expression(sizes, ignore_static=False) or "True"
    names = ", ".join(f"t{i}" for i in range(len(sizes)))
    source = f"lambda {names}: bool({_PLACEHOLDER.sub(lambda found: found[1], text)})"
    test: Callable[..., bool] = eval(compile(source, "<size guards>", "eval"), dict(SYMPY_INTERP))
    return test


def has_symbols(tensor: torch.Tensor) -> bool:
    return bool(tensor._has_symbolic_sizes_strides)


def shapes_of(tensor: torch.Tensor) -> ShapeEnv | None:
    return getattr(getattr(tensor, "fake_mode", None), "shape_env", None)


def own_symbol(size: int | torch.SymInt) -> Any:
    """The sympy expression that it was made with, before any was found to equal another."""
    return size.node._expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def least_value(size: torch.SymInt) -> int:
    """2 or 0, whichever is proved."""
    return 2 if size.node.shape_env.bound_sympy(size.node.expr).lower >= 2 else 0


def known_truth(condition: Any) -> bool | None:
    """With no guard. None unless it follows from what is known."""
    if statically_known_true(condition):
        return True
    return False if statically_known_false(condition) else None


def open_question(shapes: ShapeEnv, error: BaseException | None) -> torch.SymBool | None:
    """The condition on sizes that PyTorch could not decide, if that is what the error is about."""
    condition = error.cond if isinstance(error, GuardOnDataDependentSymNode) else None
    if not getattr(condition, "is_Relational", False):
        return None
    question: torch.SymBool = shapes.create_symboolnode(condition)
    return question


def is_surely_contiguous(tensor: torch.Tensor) -> bool:
    """With no guard on its sizes."""
    step: Any = 1
    padded: Any = 1  # PyTorch's own strides count an empty dimension as 1.
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1]):
        if not known_truth(size == 1):
            if not (known_truth(stride == step) or known_truth(stride == padded)):
                return not has_symbols(tensor) and tensor.numel() == 0
            step, padded = stride * size, stride * torch.sym_max(size, 1)
    return True


def assumed_equalities(shapes: ShapeEnv) -> list[Any]:
    """The sympy equations, on sizes with no hint, that fake kernels have taken on trust."""
    asserts = (x.expr for listed in shapes.deferred_runtime_asserts.values() for x in listed)
    return [expr for expr in asserts if expr.has(sympy.Eq)]


def failed_guard() -> str:
    """Why Dynamo is compiling this frame again. It is empty the first time."""
    from torch._dynamo.utils import guard_failures

    context = torch._guards.TracingContext.try_get()
    compile_id = torch._guards.CompileContext.current_compile_id()
    if not (context and context.traced_code and compile_id and compile_id.frame_compile_id):
        return ""
    failures = guard_failures.get(context.traced_code[0])
    return str(failures[-1]).partition("\n")[0].strip() if failures else "a guard failed"


# The Python dispatcher would replace these with other operators than eager runs. Its dropout draws
# in another layout, and copies where eager returns its argument.
_KEPT_AS_IN_EAGER = (
    aten.dropout.default,
    aten.native_batch_norm.default,
    *(
        getattr(aten, f"{kind}{rank}d").default
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    ),
    aten.upsample_bilinear2d.default,
    aten.upsample_bicubic2d.default,
)


@contextlib.contextmanager
def symbolic_dispatch() -> Iterator[None]:
    """Lets composite operators take symbolic sizes, which many of their C++ versions refuse."""

    def install(op: OpOverload, kernels: dict[DispatchKey, Callable[..., Any]]) -> None:
        op.py_kernels = kernels
        op._dispatch_cache.clear()

    with contextlib.ExitStack() as stack:
        for op in _KEPT_AS_IN_EAGER:
            stack.callback(install, op, op.py_kernels)
            install(op, {key: f for key, f in op.py_kernels.items() if key == DispatchKey.Meta})
        stack.enter_context(enable_python_dispatcher())
        yield
