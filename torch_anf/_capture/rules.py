"""The user's own gradient code, autograd.Function and tensor hooks, as the IR's `with_rule`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.backward_graph import doubtful_line, is_once_differentiable
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.operators import is_inexact, operator_named, type_of
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import CONTROL, Trace, Value, is_own, map_operands, values_in
from torch_anf._capture.user_rules import checked_gradients

# Records a graph's calls on these arguments, and returns its results.
Run = Callable[..., Any]

_ONCE = "trying to differentiate twice a function marked with @once_differentiable"
_DOUBT = (
    "{}:{}: torch.compile hides whether this line of a backward runs under no_grad, so it cannot "
    "be differentiated. Write `with torch.no_grad():` there, or use torch_anf.compile"
)


class _Joined(torch.autograd.Function):
    """Gives fake outputs the history that the user's Function would have given them."""

    @staticmethod
    def forward(ctx: Any, outputs: Callable[[], Any], backward: Run, *inputs: Tensor) -> Any:
        ctx.run_backward = backward
        return tuple(outputs())

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> Any:
        return None, None, *ctx.run_backward(*douts)


def _conform(gradient: Tensor | None, to: Tensor) -> Tensor | None:
    """What the autograd engine does to the gradient that a backward returns."""
    if gradient is None:
        return None
    if gradient.is_complex() and not to.is_complex():
        raise Unsupported("a backward that returns a complex gradient for a real input")
    return gradient.sum_to_size(to.shape).to(to.device, to.dtype)


def _record_rule(
    recorder: Recorder, name: str, outputs: Sequence[Tensor], backward: Run
) -> tuple[Trace, list[Value]]:
    """A closed trace from (*saved, *outputs, *douts) to `backward(*douts)`, and what it saves."""
    writes, missing, recompute = (
        recorder.write_count,
        len(recorder.without_rule),
        recorder.recompute,
    )
    recorder.recompute = 0
    with recorder.nested(name) as rule, torch.enable_grad(), _compat.no_autocast():
        for output in outputs:
            recorder.bind(output, rule.parameter("output"))
        douts = []
        for output in outputs:
            with recorder.paused():
                dout = output.new_empty(output.shape).requires_grad_()
            recorder.bind(dout, rule.parameter("dout"))
            # The rule may write to its dout, and its views are recorded for one layout.
            douts.append(dout.clone(memory_format=torch.contiguous_format))
        rule.results = [recorder.operand(gradient) for gradient in backward(*douts)]
    recorder.recompute = recompute
    del recorder.without_rule[missing:]  # Only a higher order needs them, and it says so then.

    for call in rule.calls:
        if _has_effect(call.op):
            raise Unsupported(f"{call.op} in {name}")
    saved = rule.free_values()
    used = set(values_in([call.args for call in rule.calls] + [rule.results]))
    # The rule reads each as it is now, while eager would read it as it is during backward.
    for value in saved + [p for p in rule.parameters[: len(outputs)] if p in used]:
        recorder.freeze(value, writes, f"a write to a tensor that {name} reads")
    rule.parameters[:0] = saved
    return rule, saved


def _has_effect(name: str) -> bool:
    if is_own(name):
        return name in ("exit", *CONTROL)
    op = operator_named(name)
    return op.is_random or op.has_effect or (op.is_custom and bool(op.written))


def _forbid_second_derivative(
    recorder: Recorder, gradients: Sequence[Tensor | None], douts: Sequence[Tensor], message: str
) -> None:
    """Makes it an error to differentiate these gradients by way of these douts."""

    def refuse(*_: Tensor) -> list[Tensor]:
        never = recorder.operand(torch.zeros((), dtype=torch.bool))
        failures = [torch.empty_like(dout) for dout in douts]
        for failure in failures:
            operands = [never, message, recorder.operand(failure)]
            check = recorder.emit("_functional_assert_async.msg", operands, type_of(failure))
            recorder.bind(failure, check)
        return failures

    present = list({id(g): g for g in gradients if g is not None}.values())
    rule, saved = _record_rule(recorder, "once_differentiable", present, refuse)
    values, inputs = list(map(recorder.operand, present)), list(map(recorder.operand, douts))
    guarded = recorder.emit("with_rule", [rule, values, inputs, saved])
    for index, gradient in enumerate(present):
        recorder.bind(gradient, recorder.emit("getitem", [guarded, index], type_of(gradient)))


class FunctionCall:
    """A call of an autograd.Function, from the end of its forward."""

    def __init__(
        self,
        recorder: Recorder,
        args: Sequence[Any],
        results: Sequence[Any],
        saved: Sequence[Any],
        *,
        start: int,
        constant: Sequence[int] = (),
        dirty: Sequence[int] = (),
        fills_in: bool = True,
        has_jvp: bool = False,
    ) -> None:
        """Forward's calls begin at `start` in the trace. `constant` and `dirty` index results."""
        if "jvp" in recorder.open_transforms and not has_jvp:  # A backward gives no tangents.
            raise Unsupported("an autograd.Function or a custom rule in forward mode")
        self._recorder = recorder
        self.fills_in = fills_in  # Backward is given zeros for a result that has no dout.
        self.args, self.results, self.saved = list(args), list(results), list(saved)
        has_grad = torch.is_grad_enabled()
        self.wanted = [i for i, x in enumerate(args) if has_grad and _requires_grad(x)]
        self.live = [
            i
            for i, result in enumerate(results)
            if self.wanted and isinstance(result, Tensor) and is_inexact(result)
            if i not in constant
        ]
        if any(_requires_grad(results[i]) for i in dirty if self.wanted and i not in self.live):
            raise Unsupported("a tensor that is marked both dirty and non-differentiable")
        self._dirty = {i: results[i] for i in dirty}
        made = set(recorder.trace.calls[start:])
        for i, result in enumerate(results):
            if not isinstance(result, Tensor):
                continue
            if i in dirty and i in self.live:
                self._stand_in_for_dirty(i)
            elif i not in dirty and (i in self.live or result.requires_grad):
                is_new = recorder.operand(recorder.faked(result)) in made
                # An older tensor keeps its own history, and a view of it gets the Function's.
                if result.requires_grad or not is_new:
                    self._replace(i, result.detach(), also_saved=is_new)

    def _replace(self, index: int, new: Tensor, also_saved: bool) -> None:
        old, self.results[index] = self.results[index], new
        if also_saved:
            self.saved = [new if item is old else item for item in self.saved]

    def _stand_in_for_dirty(self, index: int) -> None:
        """The Function is applied to a copy, and `finish` writes its result back."""
        written = self.results[index]
        copy = written.clone()
        self.args = [copy if item is written else item for item in self.args]
        self._replace(index, copy.detach(), also_saved=True)

    @property
    def inputs(self) -> list[Tensor]:
        return [self.args[i] for i in self.wanted]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.results[i] for i in self.live]

    def join(self, backward: Run) -> None:
        """Gives the outputs' fakes a history. `backward` takes and gives what `gradients` does."""
        with self._recorder.paused():
            _Joined.apply(lambda: self.outputs, self._recorder.weakly(backward), *self.inputs)
        if self.fills_in:
            self._recorder.filled_in[self.outputs[0].grad_fn] = self.outputs

    def _behind_none(self, found: Sequence[Tensor | None]) -> list[Tensor]:
        """The outputs of earlier Functions that a None leads to. Eager gives those zeros."""
        recorder = self._recorder
        inputs = [x for x, gradient in zip(self.inputs, found) if gradient is None]
        nodes = history.nearest_nodes(inputs, _compat.is_user_function)
        outputs = [(node, y) for node in nodes for y in recorder.filled_in.get(node, ())]
        return [y for node, y in outputs if y.grad_fn is node and recorder.is_bound(id(y))]

    def gradients(self, backward: Run, douts: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of the inputs, given those of the outputs. `backward` takes one for every result."""
        given = dict(zip(self.live, douts))
        every = [
            torch.zeros_like(result)
            if given.get(i) is None and self.fills_in and isinstance(result, Tensor)
            else given.get(i)
            for i, result in enumerate(self.results)
        ]
        found = backward(*every)
        return [_conform(found[i], self.args[i]) for i in self.wanted]

    def inline(
        self, recorded: Run, plain: Run, is_once: bool, doubt: Location | None = None
    ) -> None:
        """Makes the backward a rule. `plain` is the same as `recorded`, but for fakes alone."""
        recorder = self._recorder
        earlier: list[Tensor] = []

        def fakes(*douts: Tensor) -> list[Tensor | None]:
            found = self.gradients(plain, douts)
            return _depending_on(found, douts) if is_once else found

        def rule(*douts: Tensor) -> list[Tensor | None]:
            found = self.gradients(recorded, douts)
            if is_once:
                found = [None if gradient is None else gradient.detach() for gradient in found]
                _forbid_second_derivative(recorder, found, douts, _ONCE)
            elif doubt:
                present = [gradient for gradient in found if gradient is not None]
                _forbid_second_derivative(recorder, found, present, _DOUBT.format(*doubt))
            earlier.extend(self._behind_none(found))
            return found + [torch.zeros(y.shape, dtype=y.dtype, device=y.device) for y in earlier]

        values, inputs = map_operands(recorder.operand, [self.outputs, self.inputs])
        self.join(fakes)
        name = "the backward of an autograd.Function"
        trace, captured = _record_rule(recorder, name, self.outputs, rule)
        inputs += map(recorder.operand, earlier)
        joined = recorder.emit("with_rule", [trace, values, inputs, captured])
        for index, output in enumerate(self.outputs):
            recorder.bind(output, recorder.emit("getitem", [joined, index], type_of(output)))

    def finish(self) -> tuple[Any, ...]:
        """What `apply` returns."""
        for i, written in self._dirty.items():
            if i in self.live:
                written.copy_(self.results[i])
        return tuple(self._dirty.get(i, result) for i, result in enumerate(self.results))


def _requires_grad(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


def _depending_on(gradients: Sequence[Tensor | None], douts: Sequence[Tensor]) -> list[Any]:
    """Fakes with a history just if the douts have one, as once_differentiable gives."""
    link = sum(dout.sum().abs() for dout in douts)
    return [None if g is None else (g.detach() + link).to(g.dtype) for g in gradients]


def apply_function(
    recorder: Recorder,
    run: Run,
    forward: Run,
    backward: Run,
    *args: Any,
    non_differentiable_idx: Sequence[int],
    dirty_idx: Sequence[int] = (),
    **_: Any,
) -> tuple[Any, ...]:
    """Dynamo's form of an autograd.Function. `forward` returns its results and what it saves."""
    location, start = recorder.location, len(recorder.trace.calls)
    with torch.no_grad():
        results, saved = run(forward, *args)
    recorder.location = location
    call = FunctionCall(
        recorder,
        args,
        results,
        saved,
        start=start,
        constant=non_differentiable_idx,
        dirty=dirty_idx,
    )
    if call.live:
        call.inline(
            lambda *douts: run(backward, *douts, *call.saved),
            lambda *douts: backward(*douts, *call.saved),
            is_once_differentiable(backward),
            doubtful_line(backward),
        )
    return call.finish()


class RuledCall(FunctionCall):
    """function(*args), with the gradients that a `rule(*args, out, dout)` gives."""

    def __init__(self, recorder: Recorder, function: Run, name: str, args: Sequence[Any]) -> None:
        location, start = recorder.location, len(recorder.trace.calls)
        with torch.no_grad():
            out = function(*args)
        recorder.location = location
        self._name, self._is_tuple = name, isinstance(out, tuple)
        super().__init__(recorder, args, out if self._is_tuple else [out], (), start=start)

    def inline_rule(self, rule: Run) -> None:
        def backward(*douts: Any) -> Any:
            outs = tuple(self.results)
            found = rule(*self.args, *((outs, douts) if self._is_tuple else (outs[0], douts[0])))
            return checked_gradients(self._name, found, self.args)

        self.inline(backward, backward, is_once=False)

    def result(self) -> Any:
        return self.finish() if self._is_tuple else self.finish()[0]


def apply_rule(recorder: Recorder, function: Run, rule: Run, name: str, args: Sequence[Any]) -> Any:
    call = RuledCall(recorder, function, name, args)
    if call.live:
        call.inline_rule(rule)
    return call.result()


def register_hook(
    recorder: Recorder, run: Run, tensor: Tensor, hook: Run, *captured: Any
) -> Tensor:
    """Routes every use of a tensor through its hook, the uses before this call included."""
    plain, calls = recorder.operand(tensor), recorder.trace.calls
    if plain not in calls:
        raise Unsupported("a hook on an input")
    if _compat.has_hooks(tensor):
        raise Unsupported("a second hook on one tensor")

    def gradients(dout: Tensor) -> list[Tensor | None]:
        result = run(hook, dout, *captured)
        return [dout if result is None else result]

    rule, saved = _record_rule(recorder, "a tensor hook", [tensor], gradients)
    start = _first_use(recorder, tensor, plain)
    if not set(calls[start:]).isdisjoint(saved):
        raise Unsupported("a hook that reads what was computed after its tensor's first use")
    if any(call.op in CONTROL for call in calls[calls.index(plain) :]):
        raise Unsupported("a hook on a tensor from before a branch or loop")
    if any(call.op == "grad" for call in calls[start:]):
        raise Unsupported("a hook on a tensor that autograd.grad has already passed")

    later = calls[start:]
    del calls[start:]
    joined = recorder.emit("with_rule", [rule, [plain], [plain], saved])
    hooked = recorder.emit("getitem", [joined, 0], type_of(tensor))
    for call in later:
        call.args = map_operands(lambda item: hooked if item is plain else item, call.args)
    calls += later
    recorder.bind(tensor, hooked)
    # In eager the hook would stay with the value from before the write.
    recorder.freeze(hooked, recorder.write_count, "a write to a tensor that has a hook")
    tensor.register_hook(recorder.weakly(lambda dout: hook(dout, *captured)))
    return tensor


def _first_use(recorder: Recorder, tensor: Tensor, value: Value) -> int:
    """Where the calls begin that pass a gradient to the present version of a tensor."""
    calls = recorder.trace.calls
    uses = [i for i, c in enumerate(calls) if c.op != "detach" and value in values_in(c.args)]
    if write_count := recorder.writes_to(value):
        # The hook belongs to the last version, which is clear only if no alias shares in it.
        ops = {i: operator_named(calls[i].op) for i in uses if not is_own(calls[i].op)}
        writes = [i for i, op in ops.items() if op.written == [0] and calls[i].args[0] is value]
        has_alias = any(op.is_view for op in ops.values()) or len(ops) < len(uses)
        if _compat.is_view(tensor) or has_alias or len(writes) != write_count:
            raise Unsupported("a hook on a tensor that has aliases and has been written")
        uses = [i for i in uses if i > writes[-1]]
    return uses[0] if uses else len(calls)
