"""Turns a finished recording into what each later call runs."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture.boundary import requires_grad_of
from torch_anf._capture.fallback import Location, Reporter, Unsupported
from torch_anf._capture.gradients import InnerGradient
from torch_anf._capture.host import Host, no_rule
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import Value, is_own, values_in
from torch_anf._frontends.source.guards import Input
from torch_anf._frontends.source.machine import Exit, Machine
from torch_anf._frontends.source.results import Maker, Template
from torch_anf._frontends.source.values import Number, Raised


class Refused(Exception):
    """The C++ side cannot take this call, and has said why."""


class WrongAssumption(Exception):
    """A run left early, having changed nothing: it needs another variant."""


def _refuse(*args: Any) -> Any:
    raise Refused


@dataclass
class Variant:
    """The program for the calls that its reader accepts. Without a function, they fall back."""

    reader: _C.Reader
    causes: Callable[[int], str]
    function: _C.Function | None = None
    refusal: tuple[str, Location] | None = None
    is_plain: bool = False  # Its one result is the program's, and it needs none of what follows.
    inputs: int = 0  # The reader gives the function's arguments, and then other objects.
    make: Maker | None = None
    exits: Sequence[Exit] = ()
    fits: Callable[[Sequence[Any]], bool] | None = None  # Tests the sizes that are symbols.
    gradients: Sequence[tuple[InnerGradient, list[int]]] = ()
    gaining_grad: Sequence[int] = ()
    may_rerun_draws: bool = False
    handler: Location | None = None

    def run(self, fetched: Sequence[Any], reporter: Reporter) -> Any:
        assert self.function and self.make
        others = fetched[self.inputs :]
        for gradient, positions in self.gradients:
            if not gradient.is_complete([others[i] for i in positions]):
                reason = "autograd.grad for an input that has a hook or that another depends on"
                reporter.report(reason, gradient.location)
                raise Refused
        state = _compat.random_state(fetched) if self.may_rerun_draws else None
        self._set_flags(others, True)
        try:
            results = self.function(*fetched[: self.inputs])
        except Exception as error:
            way = self.exits[error.args[0]] if isinstance(error, _C.Exit) else None
            is_wrong = way is not None and way.error is None
            if is_wrong or self.handler or isinstance(error, Refused):
                self._set_flags(others, False)
                if state:
                    _compat.restore_random_state(state)
            if is_wrong:
                raise WrongAssumption from None
            if self.handler and not isinstance(error, Refused):
                reporter.report(
                    "a try statement around operators, one of which raised", self.handler
                )
                raise Refused from None
            if way is None or way.error is None:
                raise
            raised = way.error(error.args[1], others)
            raised.add_note(f"raised at {way.location.file}:{way.location.line}")
            raise raised from None
        result, effects = self.make(results, others)
        for function, *args in effects:
            function(*args)
        return result

    def explain(self, root: tuple[Any, ...]) -> dict[str, Any] | None:
        fetched: Any = self.reader.read(root)
        arguments, others = fetched[: self.inputs], fetched[self.inputs :]
        self._set_flags(others, True)
        try:
            return self.function.explain(*arguments) if self.function else None
        except Refused:
            return None
        finally:
            self._set_flags(others, False)

    def _set_flags(self, others: Sequence[Any], flag: bool) -> None:
        for position in self.gaining_grad:
            others[position].requires_grad_(flag)


def _function(
    m: Machine, host: Host, results: Sequence[Any], **options: Any
) -> tuple[_C.Function, list[Input]]:
    recorder, outside = m.recorder, m.outside
    root = dataclasses.replace(recorder.root, results=results)
    known: dict[Value, Any] = {
        x.value: x.real
        for x in outside.inputs
        if x in outside.pins and isinstance(x.stand_in, Number)
    }
    used = {v for t in root.all_traces() for v in values_in([[c.args for c in t.calls], t.results])}
    inputs = [x for x in outside.inputs if x.value in used and x.value not in known]
    root.parameters = [x.value for x in inputs] + root.parameters
    tensors = [(i, x) for i, x in enumerate(inputs) if isinstance(x.real, Tensor)]
    function = _C.Function(
        root.build(_C.Program(), known),
        host=host,
        constants=recorder.constants,
        fixed=[
            i
            for i, x in enumerate(inputs)
            if recorder.symbols.decides_a_shape(getattr(x.stand_in, "symbol", None), x.value)
        ],
        loose=[(i, dim) for i, x in tensors for dim in outside.guards.loose_dims(x)],
        **options,
    )
    return function, inputs


def probe(m: Machine, value: Value) -> Any:
    """Runs what has been recorded so far, with no lasting effect, to learn a number."""
    m.recorder.emit("exit", [False, -1, [value]])
    function, inputs = _function(m, Host(_refuse, Reporter(strict=True), m.recorder.location), [])
    m.recorder.trace.calls.pop()
    arguments = [x.real for x in inputs]
    with _compat.without_modes(), torch.no_grad():
        state = _compat.random_state(arguments)
        try:
            function(*arguments)
        except _C.Exit as left:
            if left.args[0] == -1:
                return left.args[1][0]
            raise Unsupported("a value that is needed after the program has raised") from None
        except Exception as error:
            raise Raised(error) from None
        finally:
            _compat.restore_random_state(state)
    raise AssertionError("a probe always leaves early")


def refusing(m: Machine, refusal: Unsupported) -> Variant:
    facts = str(refusal), refusal.location or m.recorder.location
    return Variant(
        m.outside.guards.reader([], is_refused=True), m.outside.guards.causes(), refusal=facts
    )


def finish(m: Machine, result: Any) -> tuple[Template, list[bool | None]]:
    """The part that still needs the fakes."""
    if m.context:
        raise Unsupported("a context variable that is left set")
    template = Template(m, (result, [*m.outside.writes(), *m.effects]))
    m.recorder.finish([])
    m.check_joins([x for x in template.values if x is not None and x.requires_grad])
    flags = [requires_grad_of(m.recorder, x) for x in template.values]
    # After a join, the fakes need a gradient if they may.
    return template, [None if flag and m.recorder.joins else flag for flag in flags]


def link(
    m: Machine,
    reporter: Reporter,
    location: Location,
    result: Any,
    template: Template,
    flags: list[bool | None],
) -> Variant:
    recorder, outside = m.recorder, m.outside
    for op, place in recorder.without_rule:
        reporter.report(no_rule(op), place)
    host = Host(_refuse, reporter, location)
    function, inputs = _function(m, host, template.operands, requires_grad=flags)

    def want(given: Input) -> int:
        m.wanted_slots.append(given.slot)
        return len(m.wanted_slots) - 1

    gradients = []
    for gradient in m.runner.gradients.with_respect_to_inputs:
        fakes = sorted({*gradient.targets, *gradient.sources})
        renumbered = [
            [fakes.index(i) for i in group] for group in (gradient.targets, gradient.sources)
        ]
        positions = [want(outside.input_for(recorder.inputs[i])) for i in fakes]  # type: ignore[arg-type]
        gradients.append((InnerGradient(*renumbered, gradient.location), positions))  # type: ignore[call-arg,arg-type]
    gaining_grad = [want(x) for x in outside.inputs if x.gains_grad]
    fits = outside.guards.size_test(lambda given: len(inputs) + want(given))
    operators = {c.op for t in recorder.root.all_traces() for c in t.calls if not is_own(c.op)}
    draws = any(operator_named(op).is_random for op in operators)
    return Variant(
        outside.guards.reader([x.slot for x in inputs] + m.wanted_slots),
        outside.guards.causes(),
        function,
        is_plain=isinstance(result, Tensor)
        and len(template.operands) == 1
        and not (m.wanted_slots or m.exits or m.handlers or m.effects),
        inputs=len(inputs),
        make=template.make,
        exits=m.exits,
        fits=fits,
        gradients=gradients,
        gaining_grad=gaining_grad,
        may_rerun_draws=draws and bool(m.decisions or m.handlers),
        handler=next(iter(m.handlers), None),
    )
