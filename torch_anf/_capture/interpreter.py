"""Runs an FX graph under the recorder, and carries out itself what the dispatcher never sees."""

import contextlib
import functools
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_anf import _compat
from torch_anf._capture import rewrites, rules
from torch_anf._capture.batches import Batches
from torch_anf._capture.fallback import Location, Unsupported, user_location
from torch_anf._capture.gradients import Gradients
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.tangents import Tangents
from torch_anf._capture.user_rules import REGISTERED

# Methods and attributes that read or change what is no part of a tensor's value.
OUTSIDE_THE_IR = {
    "_base",
    "_version",
    "backward",
    "data_ptr",
    "grad",
    "grad_fn",
    "is_leaf",
    "numpy",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "retain_grad",
    "share_memory_",
    "storage",
    "storage_offset",
    "untyped_storage",
}


def _name(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return str(getattr(node.target, "__name__", node.target))


def _users_name(nodes: list[fx.Node], location: Location) -> str:
    """For the first node. Dynamo writes a transform as several private calls."""
    home = getattr(nodes[0].target, "__module__", None) or ""
    if home.startswith(_compat.TRANSFORM_MODULES):
        for text in (linecache.getline(*location), *map(_name, nodes)):
            if len(names := [name for name in _compat.TRANSFORMS if name in text]) == 1:
                return names[0]
    return _name(nodes[0]).strip("_")


def _is_torch(target: Any) -> bool:
    return (getattr(target, "__module__", None) or "").partition(".")[0] == "torch"


def _is_transparent(node: fx.Node, trusts_functions: bool) -> bool:
    """Whether the operators that a call runs are all that it does."""
    target: Any = node.target
    if node.op == "call_method" or target is getattr:
        return _name(node) not in OUTSIDE_THE_IR
    if node.op != "call_function" or isinstance(
        target, _compat.OpOverload | _compat.OpOverloadPacket
    ):
        return True
    home = getattr(target, "__module__", None) or ""
    if isinstance(target, _compat.HigherOrderOperator) or home.startswith(
        _compat.TRANSFORM_MODULES
    ):
        return False
    if _compat.is_tensor_function(target) or target in _compat.HARMLESS:
        return True
    if _is_torch(target):  # One that is called only for its effect changes some setting.
        return bool(node.users) or torch.overrides.is_tensor_method_or_property(target)
    if home == "builtins":
        return bool(node.users)
    return trusts_functions or home in ("_operator", "operator", "math")


class Runner:
    """What the interpreters of a graph and of the graphs inside it share."""

    def __init__(self, recorder: Recorder, trusts_functions: bool) -> None:
        """Dynamo's graphs hold a user's function only if the user has vouched for it."""
        self.recorder = recorder
        self.batches = batches = Batches(recorder)
        self.gradients = gradients = Gradients(recorder, batches)
        self.tangents = tangents = Tangents(recorder, gradients)
        self.trusts_functions = trusts_functions
        self._settings = contextlib.ExitStack()
        self._autocasts: list[Any] = []
        self._is_symbolic = False
        self._markers: dict[str, Callable[..., Any]] = {
            "set_grad_mode": _compat.set_grad_enabled,
            "enter_inference_mode": self._enter_inference_mode,
            "enter_autocast": self._enter_autocast,
            "exit_autocast": self._exit_autocast,
            "choose_attention": self._choose_attention,
            "data": recorder.data_of,
            "enter_transform": gradients.enter_transform,
            "exit_transform": gradients.exit_transform,
            "wrap": gradients.wrap,
            "unwrap": gradients.unwrap,
            "watch": gradients.watch,
            "transform_grad": gradients.transform_grad,
            "enter_vmap": batches.enter,
            "exit_vmap": batches.exit,
            "sample": batches.sample,
            "batch": lambda tensor, level, size, dim: batches.batch(tensor, dim),
            "enter_jvp": tangents.enter_jvp,
            "exit_jvp": tangents.exit_jvp,
            "enter_dual_level": tangents.enter_dual_level,
            "exit_dual_level": tangents.exit_dual_level,
            "make_dual": tangents.make_dual,
            "unpack_dual": tangents.unpack_dual,
            "set_forward_mode": tangents.set_forward_mode,
            "ignore": lambda *args: None,
            "apply_function": self._apply_function,
            "register_hook": functools.partial(rules.register_hook, recorder, self.run),
            "checkpoint": self._checkpoint,
            "one_hot": rewrites.one_hot,
        }

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        # A recording that is abandoned has not reached the nodes that restore the settings.
        while self._autocasts:
            self._exit_autocast(self._autocasts[-1])
        self._settings.close()

    def run(self, module: fx.GraphModule, *args: Any, owner: torch.nn.Module | None = None) -> Any:
        """Records a graph, with one argument for each placeholder and attributes from `owner`."""
        for node in module.graph.nodes:
            if not self.marker(node) and not _is_transparent(node, self.trusts_functions):
                # Dynamo's own calls have no line, but lead into one that has.
                nodes = list(module.graph.nodes)
                after = nodes[nodes.index(node) :]
                self.locate(next((x for x in after if x.meta.get("stack_trace")), node))
                raise Unsupported(f"a call of {_users_name(after, self.recorder.location)}")
        placeholders = module.graph.find_nodes(op="placeholder")
        interpreter = _Interpreter(self, owner or module, module.graph)
        return interpreter.run(initial_env=dict(zip(placeholders, args, strict=True)))

    def marker(self, node: fx.Node) -> Callable[..., Any] | None:
        if node.target is torch.autograd.grad:
            return self.gradients.grad
        if node.op != "call_function" or not _is_torch(node.target):
            return None
        return self._markers.get(_compat.MARKERS.get(_name(node), ""))

    def locate(self, node: fx.Node) -> None:
        found = user_location(node.meta.get("stack_trace") or "")
        self.recorder.location = found or self.recorder.location

    def follow_symbols(self) -> None:
        """Keeps to eager's own dispatch for as long as every size is a number."""
        if self.recorder.symbols.has_sizes and not self._is_symbolic:
            self._is_symbolic = True
            self._settings.enter_context(_compat.symbolic_dispatch())

    def _apply_function(self, *args: Any, **kwargs: Any) -> Any:
        if self.batches.is_open:  # The graph does not say whether it has a vmap rule of its own.
            raise Unsupported("an autograd.Function under vmap")
        return rules.apply_function(self.recorder, self.run, *args, **kwargs)

    def _enter_inference_mode(self, enabled: bool) -> bool:
        self.tangents.set_forward_mode(not enabled)
        before = torch.is_grad_enabled()
        _compat.set_grad_enabled(not enabled)
        return before

    def _enter_autocast(self, device: str, dtype: Any, enabled: bool, cache: Any) -> Any:
        self._autocasts.append(_compat.enter_autocast(device, dtype, enabled, False))
        return self._autocasts[-1]

    def _exit_autocast(self, context: Any) -> None:
        self._autocasts.remove(context)
        _compat.exit_autocast(context)

    def _choose_attention(self, *args: Any) -> None:
        self._settings.enter_context(_compat.keep_attention_choice())
        _compat.choose_attention(*args)

    def _checkpoint(self, body: fx.GraphModule, *args: Any, **options: Any) -> Any:
        self.recorder.recompute += 1
        results = self.run(body, *args)
        self.recorder.recompute -= 1
        return results


class _Interpreter(fx.Interpreter):
    def __init__(self, runner: Runner, owner: torch.nn.Module, graph: fx.Graph) -> None:
        super().__init__(owner, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False
        self._runner = runner
        self._recorder = runner.recorder

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return super().run(*args, enable_io_processing=False, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.op == "output":
            return args[0]
        if node.op == "get_attr":
            value = self.fetch_attr(str(node.target))
            if not isinstance(value, Tensor | fx.GraphModule):
                self._recorder.operand(value)  # Refuses an object that may hide anything.
            return value
        self._runner.locate(node)
        self._runner.follow_symbols()
        first = args[0] if args and isinstance(args[0], _compat.FakeTensor) else None
        required_grad = first is not None and first.requires_grad
        marker, gradients = self._runner.marker(node), self._runner.gradients
        if marker == gradients.unwrap:
            # An auxiliary result is the tensor itself, from which the gradients were computed.
            users = map(self._runner.marker, node.all_input_nodes[0].users)
            result = gradients.unwrap(args[0], args[1], gradients.transform_grad in users)
        elif marker:
            result = marker(*args, **kwargs)
        elif _compat.is_custom(node.target) and (
            rule := REGISTERED.get(_compat.only_overload(node.target))
        ):

            def call(*given: Any) -> Any:
                with self._recorder.step():
                    return self._call(node, given, kwargs)

            result = rules.apply_rule(self._recorder, call, rule, rule.__name__, args)
        else:
            with self._recorder.step():
                result = self._call(node, args, kwargs)
        if first is not None and first.requires_grad != required_grad:
            self._recorder.follow_requires_grad(first)
        return result

    def _call(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _name(node) == "data" and isinstance(args[0], Tensor):
            return self._recorder.data_of(args[0])
        result = getattr(self, node.op)(node.target, args, kwargs)
        if isinstance(result, _compat.Symbolic) and not any(result is x for x in args):
            self._recorder.symbols.follow_call(_name(node), args, result)
        if node.meta.get("unbacked_bindings"):
            # Dynamo's symbols for data-dependent sizes carry what torch._check has told it.
            _compat.rebind_unbacked(_compat.traced_shapes(), node, result)
        return result
