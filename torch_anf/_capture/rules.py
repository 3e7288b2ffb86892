"""The user's own gradient code, autograd.Function and tensor hooks, as the IR's `with_rule`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.backward_graph import is_once_differentiable
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import is_inexact, operator_named, type_of
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import CONTROL, Trace, Value, is_own, map_operands, values_in
from torch_anf._functional import checked_gradients

# Records a graph's calls on these arguments, and returns its results.
Run = Callable[..., Any]


class _Joined(torch.autograd.Function):
    """Gives fake outputs the history that the user's Function would have given them."""

    @staticmethod
    def forward(ctx: Any, outputs: Callable[[], Any], backward: Run, *inputs: Tensor) -> Any:
        ctx.run_backward = backward
        return tuple(output.detach() for output in outputs())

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
    recorder.recompute = False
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
    return op.is_random or (op.is_custom and bool(op.written))


def _forbid_second_derivative(
    recorder: Recorder, gradients: Sequence[Tensor | None], douts: Sequence[Tensor]
) -> None:
    """Makes it an error to differentiate these gradients, as once_differentiable does."""

    def refuse(*_: Tensor) -> list[Tensor]:
        message = "trying to differentiate twice a function marked with @once_differentiable"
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
    if dirty_idx:
        raise Unsupported("an autograd.Function that calls mark_dirty")
    has_grad, location = torch.is_grad_enabled(), recorder.location
    with torch.no_grad():
        results, saved = run(forward, *args)
    recorder.location = location
    wanted = [i for i, a in enumerate(args) if has_grad and getattr(a, "requires_grad", False)]
    live = [
        i
        for i, result in enumerate(results)
        if wanted and isinstance(result, Tensor) and is_inexact(result)
        if i not in non_differentiable_idx
    ]
    finals = [r.detach() if getattr(r, "requires_grad", False) else r for r in results]
    if not live:
        return tuple(finals)

    def gradients(run: Run, *douts: Tensor) -> list[Tensor | None]:
        given = dict(zip(live, douts))
        every = [
            given.get(i) if i in given or not isinstance(r, Tensor) else torch.zeros_like(r)
            for i, r in enumerate(finals)
        ]
        # A saved result has the Function's own history.
        history = {id(results[i]): finals[i] for i in live}
        found = run(backward, *every, *(history.get(id(item), item) for item in saved))
        return [_conform(found[i], args[i]) for i in wanted]

    def recorded_gradients(*douts: Tensor) -> list[Tensor | None]:
        found = gradients(run, *douts)
        if is_once_differentiable(backward):
            found = [None if gradient is None else gradient.detach() for gradient in found]
            _forbid_second_derivative(recorder, found, douts)
        return found

    values, inputs = [finals[i] for i in live], [args[i] for i in wanted]
    with recorder.paused():
        unrecorded = functools.partial(gradients, lambda graph, *given: graph(*given))
        outputs = _Joined.apply(lambda: values, unrecorded, *inputs)
    for i, output in zip(live, outputs):
        finals[i] = output
    name = "the backward of an autograd.Function"
    rule, captured = _record_rule(recorder, name, outputs, recorded_gradients)
    operands = [list(map(recorder.operand, values)), list(map(recorder.operand, inputs))]
    joined = recorder.emit("with_rule", [rule, *operands, captured])
    for index, output in enumerate(outputs):
        recorder.bind(output, recorder.emit("getitem", [joined, index], type_of(output)))
    return tuple(finals)


def apply_rule(recorder: Recorder, function: Run, rule: Run, name: str, args: Sequence[Any]) -> Any:
    """function(*args), with the gradients that rule(*args, out, dout) gives."""
    is_tuple = False

    def forward(*given: Any) -> tuple[Any, Any]:
        nonlocal is_tuple
        is_tuple = isinstance(out := function(*given), tuple)
        # Fresh identities: a result that is an argument must not give that argument its history.
        results = [y.detach() if isinstance(y, Tensor) else y for y in (out if is_tuple else [out])]
        return results, results

    def backward(*given: Any) -> Any:
        douts, outs = given[: len(given) // 2], given[len(given) // 2 :]
        found = rule(*args, *((outs, douts) if is_tuple else (outs[0], douts[0])))
        return checked_gradients(name, found, args)

    finals = apply_function(
        recorder, operator.call, forward, backward, *args, non_differentiable_idx=()
    )
    return finals if is_tuple else finals[0]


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
    tensor.register_hook(lambda dout: hook(dout, *captured))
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
