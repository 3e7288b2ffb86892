"""Inference mode, autocast's cache, and the flag that says whether an input requires a gradient."""

from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import type_of
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING

# A recording is never in inference mode, where fakes act otherwise. No graph is made in either.


@intrinsic(torch.inference_mode.__enter__)
def _enter_inference_mode(m: Machine, manager: Any) -> None:
    if not m.fixed(m.attribute(manager, "mode")):
        raise Unsupported("inference_mode(False)")
    m.runner.tangents.set_forward_mode(False)
    m.inference_modes.append(torch.is_grad_enabled())
    _compat.set_grad_enabled(False)


@intrinsic(torch.inference_mode.__exit__)
def _exit_inference_mode(m: Machine, manager: Any, *error: Any) -> None:
    _compat.set_grad_enabled(m.inference_modes.pop())


@intrinsic(torch.enable_grad.__enter__, torch.set_grad_enabled.__init__)
def _enable_grad(m: Machine, manager: Any, mode: Any = True) -> Any:
    is_inferring = m.inference_modes or m.hidden_settings[torch.is_inference_mode_enabled]
    if is_inferring and m.fixed(mode):
        raise Unsupported("enable_grad in inference mode")
    return MISSING


@intrinsic(torch.set_autocast_cache_enabled)
def _set_autocast_cache(m: Machine, is_enabled: Any) -> None:
    """Fakes run without the cache, so only the program's view of the setting changes."""
    m.hidden_settings[torch.is_autocast_cache_enabled] = m.fixed(is_enabled)


@intrinsic(Tensor.requires_grad_)
def _set_requires_grad(m: Machine, tensor: Tensor, requires_grad: Any = True) -> Any:
    """An input keeps its flag during the run, and loses it after. Until then, it is detached."""
    given, recorder = m.outside.input_for(tensor), m.recorder
    if given is None or m.regions or m.fixed(requires_grad) == tensor.requires_grad:
        return MISSING
    if given in m.outside.new_data:
        raise Unsupported("a change to requires_grad, after the tensor's data has been set")
    if given in m.outside.losing_grad:
        m.outside.keep_grad(given)
        return tensor
    if not tensor.requires_grad or not tensor.is_leaf:
        return MISSING
    m.outside.losing_grad[given] = recorder.writes_to(given.value)
    with recorder.paused():
        tensor.requires_grad_(False)
    recorder.bind(tensor, recorder.emit("detach", [given.value], type_of(tensor)))
    return tensor
