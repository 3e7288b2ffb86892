"""Records the ATen calls that torch functions make on fake tensors, as they are and in order.

One value stands for one tensor object. Writes and views stay writes and views: the C++ side
functionalises them. The IR has no grad mode, so a call under `no_grad` reads detached operands.
"""

import contextlib
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture import interrupts, rewrites
from torch_anf._capture.assumptions import Assumptions
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.known_results import result_of
from torch_anf._capture.operators import Operator, is_inexact, operator_of, tensors_in, type_of
from torch_anf._capture.symbols import Symbols
from torch_anf._capture.trace import Trace, Value, map_operands, views_above

_PLAIN = (int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


Bound = MutableMapping[int, tuple[Tensor, Value]]


class _History(torch.autograd.Function):
    """Makes a fake input that is no leaf, so that it may be written."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return _blank_like(leaf)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        return dout


def _blank_like(tensor: Tensor, geometry: Sequence[Any] = ()) -> Tensor:
    """`geometry` has the sizes and strides to take in place of its own."""
    sizes, strides = geometry or (tensor.shape, tensor.stride())
    blank = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
    _compat.copy_lazy_bits(tensor, blank)
    return blank


def _has_other_tangent(op: Operator, args: Sequence[Any]) -> bool:
    """Whether eager's tangent differs, for some inputs, from the one that our rules give."""
    if op.name == "linalg_cholesky_ex":
        return any(args[1:2])  # The upper factor.
    names = "cholesky", "cholesky_inverse", "triangular_solve", "logcumsumexp"
    return op.name in names or "batch_norm" in op.name or op.name.startswith("max_unpool")


class Recorder(_compat.TorchDispatchMode):
    """Enter it inside `_compat.faking`, add the inputs, and call torch inside `step`."""

    def __init__(self, name: str, location: Location) -> None:
        super().__init__()
        self.root = self.trace = Trace(name)
        self.location = location
        self.recompute = 0  # How many checkpoints are open.
        self.symbols = Symbols(self.emit)
        self.assumptions = Assumptions()
        self.inputs: list[Any] = []
        self.leaves: dict[int, int] = {}  # From the id of a fake leaf to its input's position.
        self.constants: list[Tensor] = []
        self.without_rule: list[tuple[str, Location]] = []
        # By its fake node, the outputs of each Function that takes zeros for a missing gradient.
        self.filled_in: dict[Any, list[Tensor]] = {}
        self.effect: str | None = None  # The last operator that has one.
        self.open_transforms: list[str] = []  # Each vmap and jvp that is being recorded.
        self.is_transformed = False  # Any transform may be applied to the whole recording.
        self.sample_draw: Callable[[Operator, Sequence[Any]], Any] | None = None  # Under vmap.
        # The nodes of fakes that require a gradient where eager's tensors may not. See tangents.py.
        self.overstated: set[Any] = set()
        # Holds each tensor too, so that no other can take its id.
        self._values: ChainMap[int, tuple[Tensor, Value]] = ChainMap()
        self._storages: dict[Value, int] = {}
        self._writes: list[int] = []
        self._frozen: list[tuple[int, int, Unsupported]] = []
        self._paused = False
        self._in_step = False
        self._step_has_grad = True
        self._step_results: list[tuple[Tensor, bool | None]] = []
        self._callbacks: list[Callable[..., Any]] = []

    def weakly(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """The form of a callback that a fake may hold.

        Python cannot collect a cycle through autograd's graph, so a plain reference would keep the
        whole recording alive, and with it the arguments and modules of the first call.
        """
        self._callbacks.append(callback)
        proxy: Callable[..., Any] = weakref.proxy(callback)
        return proxy

    # Values

    def emit(self, op: str, args: Sequence[Any], type: "_C.TypeSpec" = None) -> Value:
        self.trace.calls.append(Value(op, args, type, self.location, self.recompute))
        return self.trace.calls[-1]

    def bind(self, result: Any, value: Value) -> None:
        """Lets `value` stand for a fake result from now on."""
        if isinstance(result, Tensor):
            self._values[id(result)] = result, value
            self._storages[value] = _compat.storage_id(result)
            self.symbols.define_sizes(result, value)
        elif isinstance(result, _compat.Symbolic):
            self.symbols.define_number(result, value)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None and id(item) not in self._values:
                    self.bind(item, self.emit("getitem", [value, index], type_of(item)))

    def operand(self, item: Any) -> Any:
        """What stands for a tensor, a symbolic number or a constant in the IR."""
        if isinstance(item, Tensor):
            if id(item) not in self._values:
                raise Unsupported("a tensor that no operator made")
            return self._values[id(item)][1]
        if isinstance(item, _compat.Symbolic):
            return self.symbols.operand(item)
        if item is None or isinstance(item, _PLAIN):
            return item
        raise Unsupported(f"an argument of type {type(item).__name__}")

    def detached(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.requires_grad:
            return self.emit(self.no_grad, [self.operand(item)], type_of(item))
        return self.operand(item)

    @property
    def no_grad(self) -> str:
        """The primitive that ends a history but passes a tangent. A rule may meet one later."""
        is_rule = self.trace is not self.root and not self.trace.is_body
        return "no_grad" if is_rule or "jvp" in self.open_transforms else "detach"

    def without_history(self, tensor: Tensor) -> Tensor:
        """As `detach`, for a tensor that keeps its tangent."""
        value = self.emit(self.no_grad, [self.operand(tensor)], type_of(tensor))
        with self.paused():
            result = tensor.detach()
        self.bind(result, value)
        return result

    def data_of(self, tensor: Tensor) -> Tensor:
        """As `tensor.data`: detached, and a write to it leaves the tensor's version alone."""
        result = tensor.detach()
        if (value := self.operand(result)).op == "detach":
            value.label = "data"
        return result

    def is_input(self, tensor: Tensor) -> bool:
        return any(tensor is given for given in self.inputs)

    def add_input(self, name: str, example: Any, like: Any) -> Any:
        """A parameter and its fake. `like` has the sizes, which may be symbolic."""
        value = self.root.parameter(name)
        if not isinstance(example, Tensor):
            self.inputs.append(like)
            self.bind(like, value)
            return like
        self.check_input(example)
        fake = self.fake_input(value, example, like=like)
        _compat.copy_float_symbol(like, fake)
        return fake

    def check_input(self, example: Tensor) -> None:
        plain = type(example) in (Tensor, torch.nn.Parameter, _compat.FakeTensor)
        if not plain or (_compat.is_transformed(example) and not self.is_transformed):
            raise Unsupported("an input that is a tensor subclass or wrapped by torch.func")
        type_of(example)

    def fake_input(
        self,
        value: Value,
        example: Tensor,
        geometry: Sequence[Any] = (),
        like: Tensor | None = None,
    ) -> Tensor:
        with self.paused(), torch.enable_grad():
            fake = _blank_like(example if like is None else like, geometry)
            is_active = is_inexact(example) if self.is_transformed else example.requires_grad
            if fake.requires_grad_(is_active).requires_grad:
                self.leaves[id(fake)] = len(self.inputs)
                fake = fake if example.is_leaf else _History.apply(fake)
        self.symbols.define_sizes(fake, value, is_input=True)
        self.inputs.append(fake)
        self.bind(fake, value)
        return fake

    def follow_requires_grad(self, tensor: Tensor) -> None:
        """After requires_grad_() or detach_(), a tensor is a new variable with no history."""
        if tensor.grad_fn is not None:
            return  # A write gave it a history.
        if self.is_input(tensor):
            raise Unsupported("a change to an input's requires_grad")
        self.bind_variable(tensor, self.emit(self.no_grad, [self.operand(tensor)], type_of(tensor)))

    def bind_variable(self, tensor: Tensor, detached: Value) -> None:
        variable = self.emit("alias", [detached], type_of(tensor))
        variable.label = "leaf" if tensor.requires_grad else None
        self.bind(tensor, variable)

    def note_gradient(self, ys: Sequence[Tensor], xs: Sequence[Tensor]) -> bool:
        """Says whether it may depend on the path taken which gradients exist."""
        return False

    def constant(self, real: Tensor) -> Value:
        """A copy of a real tensor, which reaches the graph as a parameter after the inputs."""
        self.constants.append(real)
        parameter = self.root.parameter(f"constant{len(self.constants)}")
        dtype, device, sizes = real.dtype, real.device, tuple(real.shape)
        return self.emit("clone", [parameter], (dtype, device, sizes, None))

    # Scopes

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextlib.contextmanager
    def nested(self, name: str) -> Iterator[Trace]:
        """Records into a new trace. What is bound meanwhile is forgotten afterwards."""
        with self.within(trace := Trace(name), {}):
            yield trace

    @contextlib.contextmanager
    def within(self, trace: Trace, bound: Bound) -> Iterator[None]:
        outer = self.trace, self._values, self.location
        self.trace, self._values = trace, self._values.new_child(bound)
        try:
            yield
        finally:
            self.trace, self._values, self.location = outer

    def at_root(self) -> contextlib.AbstractContextManager[None]:
        return self.within(self.root, self._values.maps[-1])

    def is_bound(self, key: int) -> bool:
        return key in self._values

    def splice(self, trace: Trace, bound: Bound) -> None:
        """Goes on as if a nested trace had been recorded here."""
        self.trace.calls += trace.calls
        self._values.update(bound)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds one call into torch, and checks that it did nothing to autograd unseen."""
        interrupts.deliver()
        self._step_has_grad, self._step_results = torch.is_grad_enabled(), []
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False
        for tensor, differentiable in self._step_results if self._step_has_grad else ():
            grad_fn = tensor.grad_fn
            if _compat.is_user_function(grad_fn) or differentiable not in (None, bool(grad_fn)):
                raise Unsupported("a call that hides an autograd.Function or a grad mode")
            if _compat.has_hooks(tensor):
                raise Unsupported("a call that hides a tensor hook")

    # Writes

    @property
    def write_count(self) -> int:
        return len(self._writes)

    def writes_to(self, value: Value) -> int:
        return self._writes.count(self._storages[value])

    def storage_of(self, value: Value) -> int | None:
        return self._storages.get(value)

    def written_since(self, count: int) -> list[int]:
        """The storages of the writes after the first `count`."""
        return self._writes[count:]

    def freeze(self, value: Value, since: int, construct: str) -> None:
        """Refuses the recording if any write after the first `since` reaches `value`'s memory."""
        if value in self._storages:
            refusal = Unsupported(construct)
            refusal.location = self.location
            self._frozen.append((self._storages[value], since, refusal))

    def finish(self, results: Sequence[Any]) -> None:
        if self.open_transforms:
            raise Unsupported(f"a {self.open_transforms[-1]} that is left open")
        last_write = {storage: index for index, storage in enumerate(self._writes)}
        for storage, since, refusal in self._frozen:
            if last_write.get(storage, -1) >= since:
                raise refusal
        self.root.results = [self.operand(self.faked(result)) for result in results]

    # Operators

    def __torch_dispatch__(
        self,
        func: _compat.OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func.namespace == "prim" or (self._paused and kwargs):
            return func(*args, **kwargs or {})
        op = operator_of(func)
        if self._paused:
            return result_of(op, args)
        return self.call(op, op.positional(args, kwargs or {}))

    def call(self, op: Operator, args: Sequence[Any]) -> Any:
        """Runs an operator on fakes, and records it or what replaces it."""
        if self.sample_draw and op.is_random:
            return self.sample_draw(op, args)
        return self.call_plainly(op, args)

    def call_plainly(self, op: Operator, args: Sequence[Any]) -> Any:
        if "jvp" in self.open_transforms and _has_other_tangent(op, args):
            raise Unsupported(f"the operator {op.name} in forward mode")
        if rewrite := rewrites.rewrite_for(op):
            return rewrite(self, op, args)
        if op.is_custom and op.has_results and _compat.declares_effect(op.overload):
            raise Unsupported(f"the operator {op.name}, which has both results and an effect")
        if op.has_effect:
            self.effect = op.name
        args = map_operands(self.faked, args)
        if self.symbols.has_sizes and self.assumptions.before(op, args):
            # The IR doesn't know what has just been decided, so it is told the result's sizes.
            op, args = operator_of(_compat.aten.view.default), [args[0], list(op(*args).shape)]
        # A custom operator's own autograd kernel turns grad mode off before it gets here.
        has_grad = self._step_has_grad if op.is_custom else torch.is_grad_enabled()
        needs_grad = has_grad and any(tensor.requires_grad for tensor in tensors_in(args))
        if needs_grad and not _C.has_rule(op.name):
            return self._call_without_rule(op, args)
        return self.call_as_is(op, rewrites.with_eagers_layout(self, op, args), has_grad)

    def call_as_is(self, op: Operator, args: Sequence[Any], has_grad: bool) -> Any:
        if op.name == "detach" and self._is_from_factory(args[0]):
            self.bind(result := op(*args), self.operand(args[0]))
            return result
        operands = map_operands(self.operand if has_grad else self.detached, args)
        if op.written and self.trace.is_body:
            self._keep_outer_histories(op, args, operands, has_grad)
        result = result_of(op, args)
        made = tensors_in(result)
        if op.has_results and not (made or op.reads_data or op.is_custom):
            return result  # A question about sizes or settings, which the guards answer.
        value = self.emit(op.name, operands, type_of(result))
        if self.symbols.has_sizes and made and (shapes := _compat.shapes_of(made[0])):
            self.assumptions.after(shapes)
        written = tensors_in([args[i] for i in op.written if i < len(args)])
        if not has_grad and "jvp" in self.open_transforms and any(x.requires_grad for x in written):
            raise Unsupported("a write under no_grad in forward mode")
        self._writes += map(_compat.storage_id, written)
        if isinstance(result, Tensor) and id(result) in self._values:
            if written:
                self._step_results.append((result, None))
                return result
            # A fake kernel may hand back its argument where the real one makes a new tensor.
            result = _compat.aten.alias(result) if op.is_view else _blank_like(result)
        self.bind(result, value)
        self._step_results += [(tensor, None if has_grad else False) for tensor in made]
        return result

    def _keep_outer_histories(
        self, op: Operator, args: Sequence[Any], operands: list[Any], has_grad: bool
    ) -> None:
        """A body may write to a tensor that was detached outside it, if it gives it no history.

        The IR cannot tell that from the operands, so such a write goes through one more detach.
        """
        if has_grad and any(tensor.requires_grad for tensor in tensors_in(args)):
            return
        if "jvp" in self.open_transforms:  # The write may give it a tangent.
            return
        for i in op.written:
            if i < len(args) and isinstance(args[i], Tensor) and not args[i].requires_grad:
                detaches = (x for x in views_above(operands[i]) if x.op == "detach")
                if any(x not in self.trace.calls for x in detaches):
                    operands[i] = self.emit("detach", [operands[i]], type_of(args[i]))

    def _is_from_factory(self, tensor: Tensor) -> bool:
        """Under a dispatch mode, a factory function may detach what it has just made."""
        made = self._step_results
        is_only = self._in_step and len(made) == 1 and made[0][0] is tensor
        return is_only and not tensor.requires_grad and not _compat.is_view(tensor)

    def faked(self, item: Any) -> Any:
        """Replaces a real tensor, which a function must have captured, with a constant."""
        if not isinstance(item, Tensor) or isinstance(item, _compat.FakeTensor):
            return item
        if item.requires_grad:
            raise Unsupported("a captured tensor that requires a gradient")
        with self.paused():
            fake = torch.empty_like(_blank_like(item))
        self.bind(fake, value := self.constant(item))
        self.freeze(value, self.write_count, "a write to a captured tensor")
        return fake

    def _call_without_rule(self, op: Operator, args: Sequence[Any]) -> Any:
        functional = op.functional if op.written else op
        flows = None
        if functional is not None:
            with _compat.autograd_dispatch():
                flows = [tensor.requires_grad for tensor in tensors_in(functional(*args))]
            if not any(flows) and not op.written:
                return self.call_as_is(op, args, has_grad=False)
        if op.is_random:
            raise Unsupported(f"the gradient of the random operator {op.name}")
        if functional and flows and (pieces := self._decompose(functional, args, flows)):
            if op.written:
                copy = operator_of(_compat.aten.copy_.default)
                self.bind(result := functional(*args), pieces[0])
                return self.call_as_is(copy, [args[0], result], has_grad=True)
            for tensor, value in zip(tensors_in(result := op(*args)), pieces, strict=True):
                self.bind(tensor, value)
            return result
        self.without_rule.append((op.name, self.location))
        result = self.call_as_is(op, args, has_grad=True)
        for tensor, flow in zip(() if op.written else tensors_in(result), flows or ()):
            self._step_results.append((tensor, flow))
            if not flow and is_inexact(tensor):
                self.bind(tensor, self.emit("detach", [self.operand(tensor)], type_of(tensor)))
        return result

    def _decompose(self, op: Operator, args: Sequence[Any], flows: list[bool]) -> list[Value]:
        """The results of PyTorch's forward decomposition, if rules cover all of it."""
        decomposition = _compat.decomposition_table.get(op.overload)
        if decomposition is None or op.is_view:
            return []
        wanted = tensors_in(op(*args))
        missing = len(self.without_rule)
        try:
            with self.nested(op.name) as trace, _compat.autograd_dispatch(), self:
                found = tensors_in(op.call(decomposition, args))
                # Later views depend on the layout, and a decomposition may return its argument.
                copies = [
                    _blank_like(like).copy_(piece if flow else piece.detach())
                    for like, piece, flow in zip(wanted, found, flows, strict=True)
                ]
                pieces = [self.operand(copy) for copy in copies]
            covered = len(self.without_rule) == missing
            covered &= not any(call.op.startswith("prims::") for call in trace.calls)
            covered &= [copy.requires_grad for copy in copies] == flows
        except Exception:  # A decomposition may refuse arguments that the operator takes.
            covered = False
        del self.without_rule[missing:]
        if not covered:
            return []
        self.trace.calls += trace.calls
        return pieces
