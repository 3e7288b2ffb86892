"""Symbolic sizes."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    ShapeEnv,
)

from torch_anf._compat.tensors import aten


def traced_shapes() -> ShapeEnv:
    """The symbols of the graph that Dynamo is compiling. Guards added to it become Dynamo's."""
    context = torch._guards.TracingContext.try_get()
    return (context and context.fake_mode and context.fake_mode.shape_env) or ShapeEnv()


class OwnShapes(ShapeEnv):
    """These serve only PyTorch's logs, and their first search of the stack imports Inductor."""

    def _get_user_frame(self) -> types.FrameType:
        return sys._getframe()

    def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _log_guard(self, *args: Any, **kwargs: Any) -> None:
        pass


def unknown_int(shapes: ShapeEnv, is_size: bool) -> torch.SymInt:
    number = shapes.create_unbacked_symint()
    if is_size:
        torch._check(number >= 0)
    return number


def unknown_number(shapes: ShapeEnv, kind: type) -> torch.SymInt | torch.SymFloat:
    return shapes.create_unbacked_symint() if kind is int else shapes.create_unbacked_symfloat()


def assume(fact: Any) -> None:
    torch._check(fact)


def varying_size(shapes: ShapeEnv, size: int, name: str) -> int | torch.SymInt:
    from torch._dynamo.source import ConstantSource

    symbol = shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=ConstantSource(name))


def size_test(shapes: ShapeEnv, sizes: Sequence[torch.SymInt]) -> Callable[[list[int]], bool]:
    """Whether what was recorded for these symbols holds when they have some values."""
    text = shapes.produce_guards_expression(sizes, ignore_static=False)
    code = compile(text or "True", "<size guards>", "eval")
    return lambda values: bool(
        eval(code, SYMPY_INTERP, {"L": {f"t{i}": n for i, n in enumerate(values)}})
    )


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
