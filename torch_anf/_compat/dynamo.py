"""Dynamo, and the graphs that it and export make."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor, fx
from torch._compile import _disable_dynamo
from torch._functorch.eager_transforms import grad_and_value_impl
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
)
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import _broadcast_to_and_flatten, tree_leaves

from torch_anf._compat.modes import without_modes
from torch_anf._compat.tensors import Symbolic, aten

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# The calls that the interpreter carries out itself, by name since their modules vary by version.
MARKERS = {
    "_set_grad_enabled": "set_grad_mode",
    "_enter_inference_mode": "enter_inference_mode",
    "_exit_inference_mode": "set_grad_mode",
    "_enter_autocast": "enter_autocast",
    "_exit_autocast": "exit_autocast",
    "_sdpa_kernel": "choose_attention",
    "_get_data_attr": "data",
    "_grad_increment_nesting": "enter_transform",
    "_grad_decrement_nesting": "exit_transform",
    "_wrap_for_grad": "wrap",
    "_unwrap_for_grad": "unwrap",
    "_set_tensor_requires_grad": "watch",
    "_autograd_grad": "transform_grad",
    "lazy_load_decompositions": "ignore",
    "_vmap_increment_nesting": "enter_vmap",
    "_vmap_decrement_nesting": "exit_vmap",
    "is_batchedtensor": "ignore",
    "_add_batch_dim": "sample",
    "_remove_batch_dim": "batch",
    "_maybe_load_decompositions": "ignore",
    "_jvp_increment_nesting": "enter_jvp",
    "_jvp_decrement_nesting": "exit_jvp",
    "_enter_dual_level": "enter_dual_level",
    "_exit_dual_level": "exit_dual_level",
    "_make_dual": "make_dual",
    "_unpack_dual": "unpack_dual",
    "_set_fwd_grad_enabled": "set_forward_mode",
    "_saved_tensors_hooks_disable": "ignore",
    "_saved_tensors_hooks_enable": "ignore",
    "set_inplace_requires_grad_allowed": "ignore",
    "_log_api_usage_once": "ignore",
    "_record_function_enter_new": "ignore",
    "_record_function_exit": "ignore",
    "_record_function_exit._RecordFunction": "ignore",
    "_record_function_enter_new.default": "ignore",
    "autograd_function_apply": "apply_function",
    "register_hook": "register_hook",
    "tag_activation_checkpoint": "checkpoint",
    "one_hot": "one_hot",
    "one_hot.default": "one_hot",
}
# Other transforms keep their state in these, where the recorder cannot see it.
TRANSFORM_MODULES = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")
TRANSFORMS = ("hessian", "jacfwd", "jacrev", "linearize", "vmap", "jvp", "dual_level")
DUAL_OPERATORS = (torch._make_dual, torch._unpack_dual)
# What the functions that torch.func's transforms return go on to call.
VMAP_CALL = "torch._functorch.vmap.vmap_impl"
GRAD_CALL = grad_and_value_impl
# Those functions themselves, and the variables in which they keep their transform's arguments.
JACREV_CLOSURE = "torch._functorch.eager_transforms.jacrev.<locals>.wrapper_fn"
JACREV_VARIABLES = ("func", "argnums", "has_aux", "chunk_size")
JACFWD_CLOSURE = "torch._functorch.eager_transforms.jacfwd.<locals>.wrapper_fn"
JACFWD_VARIABLES = ("func", "argnums", "has_aux", "randomness")
# The vmap that torch.autograd.functional uses.
LEGACY_VMAP = "torch._vmap_internals._vmap"
broadcast_tree = _broadcast_to_and_flatten
HARMLESS = {torch._check, torch._assert, torch._check_is_size, torch.is_grad_enabled}
CHECKS = (torch._check, torch._assert, aten._assert_scalar.default)
# The control-flow operators, and the public functions that have the same arguments.
COND = ("torch.cond", "torch._higher_order_ops.cond.cond")
WHILE_LOOP = ("torch.while_loop", "torch._higher_order_ops.while_loop.while_loop")
SCAN = ("torch.scan",)
MAP = ("torch.map_impl",)


def is_control_operator(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and f"torch.{target.__name__}" in (
        *COND,
        *WHILE_LOOP,
        *SCAN,
        *MAP,
    )


def keep_whole_in_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo puts a call of it in its graph, and never looks at the frames that it runs."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    torch.compiler.allow_in_graph(function)


def is_dynamo_example(tree: Any) -> bool:
    """Whether these are the fakes on which Dynamo learns types."""
    has_fake = any(type(leaf) is FakeTensor for leaf in tree_leaves(tree))
    return has_fake and torch._guards.TracingContext.try_get() is not None


def real_example(fake: Any) -> Any:
    """Dynamo guards the sizes and numbers that this reads."""
    if isinstance(fake, Symbolic):
        return fake.node.pytype(fake)
    if not isinstance(fake, Tensor):
        return fake
    sizes, strides = [int(n) for n in fake.shape], [int(n) for n in fake.stride()]
    with without_modes():
        made = torch.empty_strided(sizes, strides, dtype=fake.dtype, device=fake.device)
        return made.requires_grad_(fake.requires_grad)


def break_graph() -> NoReturn:
    raise DataDependentOutputException(aten._local_scalar_dense.default)


def traced_function() -> tuple[str, int, str] | None:
    """The file, first line and name of the function that Dynamo is compiling."""
    context = torch._guards.TracingContext.try_get()
    if context is None or not context.traced_code:
        return None
    code = context.traced_code[0]
    return code.co_filename, code.co_firstlineno, code.co_name


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """As torch.compiler.disable, but Dynamo is imported only at the first call."""
    return _disable_dynamo(function)


def import_dynamo() -> None:
    """The first dispatch mode would, and it takes seconds."""
    importlib.import_module("torch._dynamo")


def placeholder_values(module: fx.GraphModule, arguments: Sequence[Any]) -> Sequence[Any]:
    """What the placeholders hold when `forward` gets these arguments, one for each parameter."""
    layout = getattr(module.graph._codegen, "pytree_info", None)
    if layout is None:
        return arguments
    parts = layout.in_spec.children()
    if layout.in_spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
        count = parts[0].num_children  # Export's form: the positional ones, then the named.
        named = dict(zip(parts[1].context, arguments[count:]))
        return tree_flatten_spec((list(arguments[:count]), named), layout.in_spec)
    return tree_flatten_spec(list(arguments), layout.in_spec)


def checks_export_inputs(module: Any) -> bool:
    """Its forward is generated, and only asserts what export assumed of the sizes."""
    return type(module).__module__ == "torch.export._unlift" and type(module).__name__ == "GuardsFn"


def takes_trees(module: fx.GraphModule) -> bool:
    return getattr(module.graph._codegen, "pytree_info", None) is not None


def is_lazy(module: fx.GraphModule) -> bool:
    return type(module).forward.__name__ == "_lazy_forward"


def generate_code(module: fx.GraphModule) -> None:
    """Dynamo puts this off until the first call."""
    _LazyGraphModule.force_recompile(module)
