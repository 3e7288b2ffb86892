"""The thread's modes, and the dispatcher's state."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import (
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
)
from torch.utils._python_dispatch import _disable_current_modes

_FAKE_LOG = logging.getLogger(FakeTensorMode.__module__)

enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast


def choose_attention(*args: Any) -> None:
    torch.nn.attention._sdpa_kernel(*args)


def keep_attention_choice() -> contextlib.AbstractContextManager[Any]:
    return torch.nn.attention.sdpa_kernel(torch.nn.attention._cur_sdpa_kernel_backends())


@contextlib.contextmanager
def keep_modes() -> Iterator[None]:
    """Puts back what an abandoned recording has entered and not left."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keep_attention_choice())
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        nesting = torch.autocast_increment_nesting()
        yield
        while torch.autocast_decrement_nesting() >= nesting:
            pass


def ambient_modes() -> tuple[Any, ...]:
    """The settings that decide which operators a torch function calls."""
    autocast = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    device = torch._C._len_torch_function_stack() and torch.get_default_device()
    attention = torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()
    return torch.is_grad_enabled(), torch.get_default_dtype(), device, *autocast, *attention


def is_checked_mode(reader: Any) -> bool:
    """Whether `Reader` itself checks, on every call, the setting that this function reads."""
    return reader in (
        torch.is_grad_enabled,
        torch.get_default_dtype,
        torch.is_inference_mode_enabled,
    )


def hidden_settings() -> dict[Any, Any]:
    """Those that `faking` changes, each under the function that reads it."""
    readers = (
        torch.is_inference_mode_enabled,
        torch.is_autocast_cache_enabled,
        torch.is_anomaly_enabled,
        torch.is_anomaly_check_nan_enabled,
        torch._C._is_multithreading_enabled,
        torch._C._len_torch_dispatch_stack,
    )
    return {reader: reader() for reader in readers}


def function_modes(_: object) -> list[Any]:
    """Those that are active, with a default device as itself."""
    stack = torch.overrides._get_current_function_mode_stack()
    return [getattr(mode, "device", type(mode)) for mode in stack]


def without_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_current_modes()


def below_modes() -> contextlib.AbstractContextManager[Any]:
    """Quicker than `without_modes`, for calls on plain tensors."""
    return torch._C._DisableTorchDispatch()


TAPE_KEY = "DeferredInit"  # As kTapeKey in csrc/autograd/versions.h.


def below_tape() -> contextlib.AbstractContextManager[Any]:
    key = torch._C._parse_dispatch_key(TAPE_KEY)
    assert key is not None
    return torch._C._SetExcludeDispatchKeyGuard(key, True)


def no_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


@contextlib.contextmanager
def faking(shapes: ShapeEnv) -> Iterator[None]:
    """Runs on fake tensors alone, out of sight of the user's modes and saved-tensor hooks."""
    grad_enabled, cache_enabled = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        # Inference mode would skip the step that breaks composite operators up.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        hide_hooks = torch._C._autograd._saved_tensors_hooks_set_tracing
        stack.callback(hide_hooks, hide_hooks(True))
        stack.callback(torch.set_autocast_cache_enabled, cache_enabled)
        torch.set_autocast_cache_enabled(False)
        # PyTorch logs a traceback for each call that fails on fakes, even one that we then retry.
        stack.callback(setattr, _FAKE_LOG, "disabled", _FAKE_LOG.disabled)
        _FAKE_LOG.disabled = True
        stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        mode.allow_scalar_outputs = True  # Passing a 0-d tensor as a Scalar calls item().
        stack.enter_context(mode)
        yield


@contextlib.contextmanager
def autograd_dispatch(has_grad: bool = True) -> Iterator[None]:
    """Turns autograd back on inside a dispatch mode."""
    exclude = torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(DispatchKey.AutogradFunctionality, False),
        exclude(DispatchKey.ADInplaceOrView, False),
        torch.set_grad_enabled(has_grad),
    ):
        yield


def is_traced() -> bool:
    """Whether jit.trace, export, make_fx or FX is recording, or the user is running on fakes.

    For those that take real tensors, is_traced in csrc/python/reader.cpp has every variant fail.
    """
    keys, mode_of = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    if mode_of(keys.FAKE) and not torch._guards.TracingContext.try_get():
        return True
    is_exported = torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    is_symbolic = torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    return bool(mode_of(keys.PROXY) or is_exported or is_symbolic or torch._C._is_tracing())
