"""The private functions that torch.optim and the clipping of gradients are written with."""

import inspect
import types

import torch

_FOREACH = "_foreach_"

# Each function that maps an operator over lists of tensors, with that operator's name.
FOREACH = {
    function: name.removeprefix(_FOREACH)
    for name, function in vars(torch).items()
    if name.startswith(_FOREACH)
}
fused_adam = torch._fused_adam_
fused_adamw = torch._fused_adamw_
fused_adagrad = torch._fused_adagrad_
fused_sgd = torch._fused_sgd_
group_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype
# It raises if a CUDA graph is being captured, and the optimiser is not made for that.
check_graph_capture = torch.optim.Optimizer._accelerator_graph_capture_health_check
# A class's first instance calls this, which wraps the class's `step` so that hooks are run.
wrap_step = torch.optim.Optimizer._patch_step_function
LBFGS_STEP = inspect.unwrap(torch.optim.LBFGS.step)

_HIDING_WRAPPERS = {
    ("torch._compile", "_disable_dynamo.<locals>.inner"),
    ("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn"),
}


def is_lbfgs_step(function: types.FunctionType) -> bool:
    """Under any of the wrappers that torch puts round it."""
    return function.__name__ == "step" and inspect.unwrap(function) is LBFGS_STEP


def has_wrapped_step(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(type(optimizer).step, "hooked", False))


def cell_of_hidden_function(wrapper: types.FunctionType) -> int | None:
    """Its position, if all that this does is to hide a function such as `zero_grad` from Dynamo."""
    code = wrapper.__code__
    is_hiding = (wrapper.__globals__.get("__name__"), code.co_qualname) in _HIDING_WRAPPERS
    return code.co_freevars.index("fn") if is_hiding else None
