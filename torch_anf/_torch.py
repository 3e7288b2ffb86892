"""Every private or version-dependent name of torch that the package uses."""

import contextlib
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._compile import _disable_dynamo
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.fx._pytree import tree_flatten_spec
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    rebind_unbacked,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "ShapeEnv",
    "TorchDispatchMode",
    "decomposition_table",
    "rebind_unbacked",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]

aten = torch.ops.aten
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# What Dynamo puts in its graphs

set_grad_enabled = torch._C._set_grad_enabled
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast

# The calls that the interpreter carries out itself, by name since their modules vary by version.
MARKERS = {
    "_set_grad_enabled": "set_grad_mode",
    "_enter_inference_mode": "enter_inference_mode",
    "_exit_inference_mode": "set_grad_mode",
    "_enter_autocast": "enter_autocast",
    "_exit_autocast": "exit_autocast",
    "_sdpa_kernel": "choose_attention",
    "_get_data_attr": "detach",
    "_grad_increment_nesting": "enter_transform",
    "_grad_decrement_nesting": "exit_transform",
    "_wrap_for_grad": "wrap",
    "_unwrap_for_grad": "unwrap",
    "_set_tensor_requires_grad": "watch",
    "_autograd_grad": "transform_grad",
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
}
# The other transforms keep their state in these, where the recorder cannot see it.
TRANSFORM_MODULES = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")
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
    """Whether these are the fakes on which Dynamo learns types, and nothing records the call."""
    is_recorded = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    has_fake = any(type(leaf) is FakeTensor for leaf in tree_leaves(tree))
    return has_fake and not is_recorded and torch._guards.TracingContext.try_get() is not None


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


def is_under_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_tensor_function(target: Any) -> bool:
    """Whether all that a torch function does is to call operators."""
    name = getattr(target, "__name__", "")
    homes = (torch._C._VariableFunctions, torch._C._nn, torch.nn.functional, torch.Tensor)
    return any(getattr(home, name, None) is target for home in homes)


def choose_attention(*args: Any) -> None:
    torch.nn.attention._sdpa_kernel(*args)


def keep_attention_choice() -> contextlib.AbstractContextManager[Any]:
    return torch.nn.attention.sdpa_kernel(torch.nn.attention._cur_sdpa_kernel_backends())


def traced_shapes() -> ShapeEnv:
    """The symbols of the graph that Dynamo is compiling. Guards added to it become Dynamo's."""
    context = torch._guards.TracingContext.try_get()
    return (context and context.fake_mode and context.fake_mode.shape_env) or ShapeEnv()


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


def is_recompilation() -> bool:
    compile_id = torch._guards.CompileContext.current_compile_id()
    return bool(compile_id and compile_id.frame_compile_id)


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


# Modules

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global{table}") for table in FORWARD_HOOKS + BACKWARD_HOOKS
)


def call_with_hooks(module: Any, args: Any, kwargs: Any) -> Any:
    """A module's call, as the source front end compiles it."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for key, hook in module._forward_hooks.items():
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result


# Functions

# Their Python functions only call operators, whatever they are given.
_OPERATOR_MODULES = {
    *("torch.nn.functional", "torch.functional", "torch._tensor", "torch._jit_internal"),
    *("torch.nn.init", "torch.nn.utils.rnn", "torch.nn.modules.utils", "torch._lowrank"),
    *("torch.nn._reduction", "torch.overrides", "torch.signal.windows.windows"),
}
_QUESTIONS = ("is_", "_is_", "get_", "_get_", "_has_", "_are_", "_len_", "_log_api", "_check_")
_SETTINGS = ("_set_grad_enabled", "set_autocast_", "autocast_", "clear_autocast", "_set_sdp_")
_VALUES = (torch.device, torch.finfo, torch.iinfo, torch.FloatTensor, torch.LongTensor)


def is_recordable(function: Any) -> bool:
    """Whether a torch function can run on fakes: it calls operators, or reads or sets a mode."""
    if isinstance(function, type):
        return function in _VALUES
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__") in _OPERATOR_MODULES
    home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if getattr(torch._C._VariableFunctions, name, None) is function:
        return True
    if home in ("torch", "torch._C", "torch._C._functorch"):
        return name.startswith(_QUESTIONS + _SETTINGS) or name in ("from_numpy", "_jit_is_tracing")
    return home in ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")


def is_undecidable(error: Exception) -> bool:
    """Whether an error says that fakes cannot do something, and not that the program is wrong."""
    limits = DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException
    return isinstance(error, (*limits, GuardOnDataDependentSymNode))


def is_custom(target: Any) -> bool:
    if isinstance(target, OpOverloadPacket):
        return not target._qualified_op_name.startswith("aten::")
    return isinstance(target, OpOverload) and target.namespace != "aten"


def only_overload(op: Any) -> Any:
    return getattr(op, op.overloads()[0]) if isinstance(op, OpOverloadPacket) else op


def operator_of_node(node: Any) -> OpOverload | None:
    """The operator that a TorchScript node calls."""
    if node.schema() == "(no schema)":
        return None
    signature = torch._C.parse_schema(node.schema())
    namespace, _, name = signature.name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), name)
    found: OpOverload = getattr(packet, signature.overload_name or "default")
    return found


def is_endless(trips: Any) -> bool:
    """Whether a TorchScript loop's bound is the one that `while` gets."""
    return bool(trips.toIValue() == 2**63 - 1)


def random_state(values: Sequence[Any]) -> list[tuple[torch.Generator, Tensor]]:
    devices = {x.device.index for x in values if isinstance(x, Tensor) and x.is_cuda}
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)]
    return [(generator, generator.get_state()) for generator in generators]


def restore_random_state(states: list[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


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


# Tensors and operators


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether autograd sees only the operators that this one calls."""
    return bool(op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd))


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


def kind_of_tensor(x: Any) -> tuple[Any, ...]:
    """What decides whether it can be an input at all."""
    if not isinstance(x, Tensor):
        return ()
    return type(x), x.layout, x.is_nested, x.is_quantized, is_transformed(x)


def is_blank_fake(x: Any) -> bool:
    """Whether it is a dense fake tensor, whose values PyTorch is not keeping track of."""
    return type(x) is FakeTensor and x.constant is None and x.layout == torch.strided


def new_fake(like: FakeTensor, sizes: Sequence[int]) -> Tensor:
    with torch._C._DisableTorchDispatch():
        blank = torch.empty(sizes, dtype=like.dtype, device="meta")
        return FakeTensor(like.fake_mode, blank, like.fake_device)


def device_of(tensor: Tensor) -> torch.device:
    """A fake's `device` is a call through every dispatch mode."""
    return tensor.fake_device if type(tensor) is FakeTensor else tensor.device


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def nodes_behind(start: Sequence[Any]) -> Iterator[Any]:
    """The autograd nodes that these lead to, themselves included."""
    seen, todo = set(), list(start)
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [child for child, _ in node.next_functions]
            yield node


def leaves_behind(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of the leaves that these tensors' gradients would reach."""
    nodes = nodes_behind([tensor.grad_fn for tensor in tensors])
    found = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return found | {id(tensor) for tensor in tensors if tensor.requires_grad and tensor.is_leaf}


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def copy_lazy_bits(source: Tensor, target: Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def copy_float_symbol(source: Tensor, target: Any) -> None:
    """Dynamo passes a float that varies as a 0-d tensor, whose item() is a symbol it can guard."""
    number = getattr(source, "item_memo", None)
    if isinstance(number, torch.SymFloat) and number.node.has_hint():
        target.item_memo = number


def is_user_function(grad_fn: Any) -> bool:
    """Whether a node is an autograd.Function's, other than those that torch.library generates."""
    python = isinstance(grad_fn, torch.autograd.function.BackwardCFunction)
    return python and not type(grad_fn).__name__.startswith("GeneratedBackwardFor")


def ambient_modes() -> tuple[Any, ...]:
    """The settings that decide which operators a torch function calls."""
    autocast = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    device = torch._C._len_torch_function_stack() and torch.get_default_device()
    attention = torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()
    return torch.is_grad_enabled(), torch.get_default_dtype(), device, *autocast, *attention


# Dispatcher state


def function_modes(_: object) -> list[Any]:
    """Those that are active, with a default device as itself."""
    stack = torch.overrides._get_current_function_mode_stack()
    return [getattr(mode, "device", type(mode)) for mode in stack]


def without_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_current_modes()


TAPE_KEY = "DeferredInit"  # As kTapeKey in csrc/torch/versions.h.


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
