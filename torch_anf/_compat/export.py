"""torch.export's tracer, and the operators that stand for control flow in its graphs."""

import builtins
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx import _symbolic_trace
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

# Export replaces these while it traces.
_ORIGINALS = [(builtins, "max", max), (builtins, "min", min), (math, "pow", math.pow)]
_EXPORT_FLAGS = "_is_compiling_flag", "_is_exporting_flag"


def is_exporting_python() -> bool:
    """Whether export is running the user's code, which is its default, and Dynamo is not."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


@contextlib.contextmanager
def outside_export(keeps_flags: bool) -> Iterator[None]:
    """Undoes all that the tracer has set up. Its flags are what `is_exporting()` reads."""
    settings: list[tuple[Any, str, Any]] = [
        *_ORIGINALS,
        *((torch.compiler, flag, keeps_flags) for flag in _EXPORT_FLAGS),
    ]
    with contextlib.ExitStack() as stack:
        # A default device is at the bottom of the stack, and stays.
        modes = torch.overrides._get_current_function_mode_stack()
        for _ in range(sum(not isinstance(mode, DeviceContext) for mode in modes)):
            stack.callback(torch.overrides._push_mode, torch.overrides._pop_mode())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(no_python_dispatcher())
        stack.enter_context(torch._guards.tracing(None))
        stack.enter_context(_symbolic_trace._maybe_revert_all_patches())
        if not_tracing := getattr(_symbolic_trace, "_is_fx_tracing_context", None):  # From 2.14.
            stack.enter_context(not_tracing(False))
        else:
            settings.append((_symbolic_trace, "_is_fx_tracing_flag", False))
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def traced_cond(test: Any, bodies: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    """As torch.cond, which would hand the bodies to Dynamo."""
    return torch.ops.higher_order.cond(test, *bodies, tuple(operands))


def traced_while(
    test: Callable[..., Any], body: Callable[..., Any], carries: Sequence[Any], rest: Sequence[Any]
) -> Any:
    return torch.ops.higher_order.while_loop(test, body, tuple(carries), tuple(rest))


def check_tensor(holds: torch.Tensor, message: str) -> None:
    torch.ops.aten._assert_async.msg(holds, message)


def check_sizes(holds: torch.SymBool, message: str) -> None:
    torch._check(holds, lambda: message)


def enum_of(argument: torch.Argument, code: Any) -> Any:
    """The layout or memory format that an int stands for, if that is what the argument takes."""
    kind = str(argument.real_type)
    if type(code) is int and "MemoryFormat" in kind:
        formats = torch.contiguous_format, torch.preserve_format
        return (*formats, torch.channels_last, torch.channels_last_3d)[code]
    return torch.strided if type(code) is int and "Layout" in kind else code
