"""`autograd.Function`, and `with_bprop`, which is a Function in all but form."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction, FunctionCtx

from torch_anf import _compat
from torch_anf._capture import history, rules, user_rules
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import type_of
from torch_anf._capture.rules import FunctionCall
from torch_anf._capture.trace import map_operands
from torch_anf._frontends.source import objects
from torch_anf._frontends.source.autograd import deferred
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.autograd.forward_rules import ForwardRule
from torch_anf._frontends.source.autograd.inlining import call_in_rule, inlining
from torch_anf._frontends.source.autograd.rule_book import RuleSite, Waiting
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.results import FromStep
from torch_anf._frontends.source.values import Raised


def _pinned(m: Machine, values: Sequence[Any]) -> Sequence[Any]:
    for value in values:
        if isinstance(value, Tensor):
            m.outside.pin_sizes(value)
    return values


class Context(FunctionCtx):
    """What an autograd.Function gets as `ctx`. Its methods are compiled like the user's."""

    saved_tensors: Sequence[Any] = ()
    needs_input_grad: Sequence[bool] = ()

    def __getattr__(self, name: str) -> Any:
        """In eager it is also the autograd node, which a deferred backward lends it."""
        if not hasattr(BackwardCFunction, name):
            raise AttributeError(f"the Function's ctx has no attribute {name!r}")
        return _of_node(self, name)


def _of_node(context: Context, name: str) -> Any:
    return getattr(vars(context)[deferred.NODE], name)


@intrinsic(_of_node)
def _refuse_node(m: Machine, context: Context, name: str) -> Any:
    raise Unsupported(f"ctx.{name}")


def _in_order(m: Machine, forward: Any, args: Any, kwargs: Any, takes_ctx: bool) -> Sequence[Any]:
    """The arguments by position. A Function with `setup_context` is also given its defaults."""
    if takes_ctx and not kwargs:
        return _pinned(m, args)
    code = m.attribute(forward, "__code__")
    m.outside.pin(code)
    names = code.co_varnames[takes_ctx : code.co_argcount]
    defaults = m.attribute(forward, "__defaults__") or ()
    given, values = dict(zip(reversed(names), reversed(defaults))) | kwargs, list(args)
    unplaced = set(kwargs)
    for name in names[len(args) :]:
        if name in given and (unplaced or not takes_ctx):
            values.append(given[name])
            unplaced.discard(name)
        else:
            break
    if unplaced:
        raise Unsupported(f"the keyword {min(unplaced)} of an autograd.Function")
    return _pinned(m, values)


def _positions(results: Sequence[Any], marked: Sequence[Any]) -> list[int]:
    return [i for i, y in enumerate(results) if any(y is x for x in marked)]


@intrinsic(_compat.apply_function)
def _apply(m: Machine, kind: Any, /, *given: Any, **kwargs: Any) -> Any:
    forward, setup = m.attribute(kind, "forward"), m.attribute(kind, "setup_context")
    takes_ctx = setup is Function.setup_context
    if m.runner.batches.is_open and (
        takes_ctx or not m.fixed(m.attribute(kind, "generate_vmap_rule"))
    ):
        raise RecordingError("an autograd.Function under vmap, without generate_vmap_rule")
    args = tuple(_in_order(m, forward, given, kwargs, takes_ctx))
    rule = ForwardRule(m, kind, args, takes_ctx) if "jvp" in m.recorder.open_transforms else None
    args = rule.primals if rule else args
    context = m.new_instance(Context)
    vars(context)[_compat.CLASS_OF_CONTEXT] = kind
    context.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    location, start = m.recorder.location, len(m.recorder.trace.calls)
    with torch.no_grad():
        result = m.call(forward, context, *args) if takes_ctx else m.call(forward, *args)
        if not takes_ctx:
            m.call(setup, context, args, result)
    m.recorder.location = location
    results = _pinned(m, result if isinstance(result, tuple) else (result,))

    marks = vars(context)
    for_jvp = marks.pop("saved_for_forward", ())
    saved, dirty = _pinned(m, marks.pop("to_save", ())), marks.pop("dirty_tensors", ())
    if not all(x is None or isinstance(x, Tensor) for x in saved):
        raise Raised(TypeError("save_for_backward can only save tensors"))
    if not all(_positions(results, [x]) and _positions(args, [x]) for x in dirty):
        raise Unsupported("mark_dirty for a tensor that is not both an argument and a result")
    if rule and dirty:
        raise Unsupported("mark_dirty in forward mode")
    call = FunctionCall(
        m.recorder,
        args,
        results,
        saved,
        start=start,
        constant=_positions(results, marks.pop("non_differentiable", ())),
        dirty=_positions(results, dirty),
        fills_in=bool(m.fixed(marks.pop("materialize_grads", True))),
        has_jvp=rule is not None,
    )
    if call.live:
        backward = _Backward(m, kind, context, call)
        site = RuleSite(kind)
        (backward.defer if Engine.of(m).rules.must_defer(site) else backward.inline)(site)
    finals = call.finish()
    if rule:
        final_for = {id(y): final for y, final in zip(results, finals)}
        finals = rule.duals(context, call, [final_for.get(id(x), x) for x in for_jvp], finals)
    return finals if isinstance(result, tuple) else finals[0]


class _Backward:
    """Of one call of a Function."""

    def __init__(self, m: Machine, kind: Any, context: Context, call: FunctionCall) -> None:
        self._m, self._name, self._context, self._call = m, kind.__name__, context, call
        self._function = m.attribute(kind, "backward")
        if (vjp := m.attribute(kind, "vjp")) is not Function.vjp:
            if self._function is not Function.backward:
                raise Unsupported("an autograd.Function that has both backward and vjp")
            self._function = vjp
        if m.fixed(objects.attribute(m, kind, "boxed_grads_call", False)):
            raise Unsupported("an autograd.Function that takes its gradients as a list")
        self._is_once = _compat.is_once_differentiable(self._function)
        self._body = m.attribute(self._function, "__wrapped__") if self._is_once else self._function

    def _run(self, call: Any, *douts: Tensor | None) -> Sequence[Any]:
        m, args = self._m, self._call.args
        self._context.saved_tensors = tuple(self._call.saved)
        try:
            with torch.no_grad() if self._is_once else contextlib.nullcontext():
                returned = call(self._body, self._context, *douts)
        finally:
            del self._context.saved_tensors
        found: Sequence[Any] = m.run_python(deferred.gradients_of, self._name, returned, len(args))
        for x, gradient in zip(args, _pinned(m, found)):
            are_tensors = isinstance(x, Tensor) and isinstance(gradient, Tensor)
            if gradient is not None and not are_tensors:
                raise Unsupported("a backward whose gradient, or its argument, is no tensor")
        return found

    def inline(self, site: RuleSite) -> None:
        m, call = self._m, self._call
        with inlining(m, site, [self._context]) as rule:
            if not call.fills_in and len(call.live) > 1:
                raise Unsupported("a backward that may be given None")
            run = functools.partial(self._run, functools.partial(call_in_rule, m, rule))
            call.inline(run, run, self._is_once)
            rule.edges = history.edges_of(call.outputs)

    def defer(self, site: RuleSite) -> None:
        m, call, recorder = self._m, self._call, self._m.recorder
        engine = Engine.of(m)
        tensors = [i for i, y in enumerate(call.results) if isinstance(y, Tensor)]
        # A result that has no history is also given to backward, but it stays as it is.
        values = [call.results[i] for i in tensors]
        places = {id(call.results[i]): tensors.index(i) for i in call.live}
        saved_outputs = {i: places[id(x)] for i, x in enumerate(call.saved) if id(x) in places}
        args = [x if isinstance(x, Tensor) else None for x in call.args]
        operands = map_operands(recorder.operand, [[*values, 0], args, call.saved])
        held = [x for x in call.saved if x is not None]
        engine.needs_history += history.edges_of([*call.inputs, *held])
        call.join(lambda *_: [None] * len(call.wanted))
        recorder.deferred.add(call.outputs[0].grad_fn)

        step = recorder.emit("step", operands)
        constant = [n for n, i in enumerate(tensors) if i not in call.live]
        step.step = deferred.Application(
            self._name, tensors, len(call.results), constant, saved_outputs, call.fills_in
        )
        for output in call.outputs:
            read = recorder.emit("getitem", [step, places[id(output)]], type_of(output))
            recorder.bind(output, read)
        node = FromStep(recorder.emit("getitem", [step, len(values)]))
        install = deferred.installer(engine.rules.later, site)
        m.effects.append((install, node, self._function, self._context))

        record = functools.partial(self._record_now, self._facts())
        waiting = Waiting(call.outputs, call.inputs, not call.fills_in, record)
        engine.rules.waiting[call.outputs[0].grad_fn] = waiting

    def _facts(self) -> list[Any]:
        """What a write to one of the Function's tensors would change."""
        call = self._call
        versions = [_compat.version_of(x) for x in call.saved if x is not None]
        return [*history.edges_of([*call.inputs, *call.outputs]), *versions]

    def _record_now(
        self, facts: list[Any], douts: Sequence[Tensor | None], create_graph: bool
    ) -> Sequence[Tensor | None]:
        m = self._m
        if facts != self._facts():
            raise Unsupported("autograd.grad through a Function whose tensors have been written")
        if self._is_once and create_graph:
            raise Unsupported("create_graph through a once_differentiable backward")
        location = m.recorder.location
        with torch.set_grad_enabled(create_graph):
            found = self._call.gradients(functools.partial(self._run, m.call), douts)
        m.recorder.location = location
        return found


@intrinsic(user_rules.with_rule)
def with_rule(m: Machine, function: Any, rule: Any, *args: Any) -> Any:
    site = RuleSite(m.recorder.location)
    if Engine.of(m).rules.must_defer(site):
        return m.call(m.attribute(user_rules.Ruled, "apply"), function, rule, *args)
    forward = functools.partial(m.call, function)
    name = getattr(rule, "__name__", type(rule).__name__)
    call = rules.RuledCall(m.recorder, forward, name, _pinned(m, args))
    if call.live:
        with inlining(m, site, [rule]) as inlined:
            call.inline_rule(functools.partial(call_in_rule, m, inlined, rule))
            inlined.edges = history.edges_of(call.outputs)
    return call.result()
