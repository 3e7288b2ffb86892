"""Turns a finished recording into what each later call runs."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture import interrupts
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Location, Refusal, Reporter, Unsupported
from torch_anf._capture.gradients import InnerGradient, Path
from torch_anf._capture.host import Host, no_rule
from torch_anf._capture.operators import operator_named
from torch_anf._capture.pieces import BadStep, Pieces
from torch_anf._capture.trace import Trace, Value, is_own
from torch_anf._capture.transformed import Program
from torch_anf._frontends.source import data_writes, exceptions
from torch_anf._frontends.source.autograd import cuts
from torch_anf._frontends.source.autograd.deferred import Compiler
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.causes import Causes
from torch_anf._frontends.source.guards import Input
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.results import Template, has_same_elements
from torch_anf._frontends.source.state import Exit, Maker
from torch_anf._frontends.source.values import Number

RAISED_IN_TRY = "a try statement around operators, one of which raised"
TWIN_INPUTS = "a result that may be either of two inputs, one of which is a view of the other"

# The errors that come from a program's data, and so would come in eager too.
_FROM_DATA = _C.Exit, ArithmeticError, ValueError, IndexError, torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Refused(Exception):
    """Python must make this call. If that is a fallback, it has been reported."""

    def __init__(self, location: Location | None = None) -> None:
        self.location = location  # Of the code to blame. None if it lies in how the call was made.


class NeedsTransform(Refused):
    """The call was made under a transform, or with a dual tensor."""


class WrongAssumption(Exception):
    """A run left early, having changed nothing: it needs another variant."""


def refuse(location: Location | None, args: Any) -> Any:
    raise Refused(location)


def carry_out(effects: Sequence[Any]) -> None:
    for function, *args in effects:
        function(*args)


class TransformableHost(Host):
    """For a program that has another form for calls under a transform. See under_transform.py."""

    def fall_back(self, reason: str, file: str, line: int, args: tuple[Any, ...]) -> Any:
        if _compat.is_under_transform() or _compat.has_tangent(args):
            raise NeedsTransform
        return super().fall_back(reason, file, line, args)


class _Snapshot:
    """An argument as it was, since a run that leaves early must have written nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._values = tensor, tensor.detach().clone()
        self._version = _compat.version_of(tensor)

    def restore(self) -> None:
        self._tensor.detach().copy_(self._values)
        _compat.set_version(self._tensor, self._version)


@dataclass
class Variant:
    """The program for the calls that its reader accepts. Without a function, they fall back."""

    reader: _C.Reader
    causes: Causes
    function: _C.Function | Pieces | Program | None = None
    refusal: Refusal | None = None
    is_plain: bool = False  # Its one result is the program's, and it needs none of what follows.
    inputs: int = 0  # The reader gives the function's arguments, and then other objects.
    make: Maker | None = None
    exits: Sequence[Exit] = ()
    # Each gradient for inputs, by their places among the others, and its paths outside the call.
    gradients: Sequence[tuple[InnerGradient, tuple[Path, ...]]] = ()
    gaining_grad: Sequence[int] = ()
    # Pairs of the others that one result may be. Its memory must tell which it is.
    rivals: Sequence[tuple[int, int]] = ()
    written_early: Sequence[int] = ()  # The arguments that a piece before the last writes to.
    may_rerun_draws: bool = False
    handler: Location | None = None
    has_effects: bool = False  # Which eager carries out before an error, and a run does not.
    has_numpy_floats: bool = False
    location: Location = Location("", 0)  # Of the function.
    last_exit: Location | None = None  # Of the assumption that failed last.

    def run(self, fetched: Sequence[Any], reporter: Reporter) -> Any:
        assert self.function and self.make
        others = fetched[self.inputs :]
        for gradient, paths in self.gradients:
            if gradient.outside_paths(others) != paths:
                raise WrongAssumption
        for a, b in self.rivals:
            if not _compat.is_under_transform() and has_same_elements(others[a], others[b]):
                reporter.report(TWIN_INPUTS, self.location)
                raise Refused(None)
        state = _compat.random_state(fetched) if self.may_rerun_draws else None
        before = [_Snapshot(fetched[i]) for i in self.written_early] if self.written_early else ()
        if self.gaining_grad:
            self._set_flags(others, True)
        ended: list[Any] = []
        made = None
        try:
            # No signal is handled between the function's return and the list's growth.
            ended.extend(itertools.starmap(self.function, (fetched[: self.inputs],)))
            result, writes, effects = made = self.make(ended[0], others)
            carry_out(writes)
        except BaseException as error:
            if ended:  # The tensors have been written, so the objects that go with them must be.
                with interrupts.held(), contextlib.suppress(Exception):
                    carry_out((made or self.make(ended[0], others))[1])
            if ended or not isinstance(error, Exception):
                raise
            failure = error
        else:
            carry_out(effects)
            return result
        way = self.exits[failure.args[0]] if isinstance(failure, _C.Exit) else None
        is_wrong = way is not None and way.error is None
        if is_wrong or self.leaves_to_python(failure):
            self._set_flags(others, False)
            for snapshot in before:
                snapshot.restore()
            if state:
                _compat.restore_random_state(state)
            if way and way.construct:
                reporter.report(way.construct, way.location)
                raise Refused(None)
            if way and is_wrong:
                self.last_exit = way.location
                raise WrongAssumption
            self.report(failure, reporter)
            raise failure if isinstance(failure, Refused) else Refused(None)
        if way is None or way.error is None:
            raise failure
        raised = way.error(failure.args[1], others)
        raised.add_note(f"raised at {way.location.file}:{way.location.line}")
        raise raised

    def leaves_to_python(self, error: Exception) -> bool:
        """Whether Python must make the call again, after a run that has failed in this way."""
        if isinstance(error, Refused) or (self.has_effects and isinstance(error, _FROM_DATA)):
            return True
        return self._construct(error) is not None

    def report(self, error: Exception, reporter: Reporter) -> None:
        """Says why, unless that is known or Python will only raise the same error."""
        if not isinstance(error, Refused) and (construct := self._construct(error)):
            reporter.report(*construct)

    def _construct(self, error: Exception) -> tuple[str, Location] | None:
        if isinstance(error, BadStep | _C.NumberLimit):
            return str(error), self.location
        if self.has_numpy_floats and isinstance(error, ArithmeticError):
            return "arithmetic on a NumPy float that gives inf or nan", self.location
        if self.handler:
            return RAISED_IN_TRY, self.handler
        return None

    def explain(self, root: tuple[Any, ...]) -> dict[str, Any] | None:
        fetched: Any = self.reader.read(root)
        arguments, others = fetched[: self.inputs], fetched[self.inputs :]
        before = [_Snapshot(fetched[i]) for i in self.written_early]
        state = _compat.random_state(fetched)
        self._set_flags(others, True)
        try:
            can_explain = isinstance(self.function, _C.Function | Pieces)
            return self.function.explain(*arguments) if can_explain else None  # type: ignore[union-attr]
        except (Refused, BadStep, _C.Exit):
            return None
        finally:
            for snapshot in before:
                snapshot.restore()
            _compat.restore_random_state(state)
            self._set_flags(others, False)

    def _set_flags(self, others: Sequence[Any], flag: bool) -> None:
        for position in self.gaining_grad:
            others[position].requires_grad_(flag)


def _known(m: Machine) -> dict[Value, Any]:
    """The numbers from outside that are taken to be constants."""
    return {
        x.value: x.real
        for x in m.outside.inputs
        if x in m.outside.pins and isinstance(x.stand_in, Number)
    }


def _inputs_of(m: Machine, trace: Trace) -> list[Input]:
    used = set(trace.free_values()).difference(_known(m))
    return [x for x in m.outside.inputs if x.value in used]


def whole_trace(m: Machine, template: Template) -> tuple[Trace, dict[Value, Any]]:
    """From a variant's inputs to its results, and the numbers in it that are constants."""
    root = dataclasses.replace(m.recorder.root, results=template.operands)
    root.parameters = [x.value for x in _inputs_of(m, root)]
    return root, _known(m)


def _function(
    m: Machine, host: Host, trace: Trace, **options: Any
) -> tuple[_C.Function, list[Value]]:
    """Compiles the root or a piece of it. It takes inputs, then what earlier pieces give."""
    recorder, outside = m.recorder, m.outside
    known, inputs = _known(m), _inputs_of(m, trace)
    earlier = set(recorder.root.calls)
    taken = [x.value for x in inputs] + [x for x in trace.free_values() if x in earlier]
    root = dataclasses.replace(trace, parameters=taken + recorder.root.parameters)
    function = _C.Function(
        root.build(_C.Program(), known),
        host=host,
        constants=recorder.constants,
        varying=outside.guards.varying(taken),
        on_plan=outside.guards.log.plan if outside.guards.log else None,
        loop_memory=host.loop_memory,
        **options,
    )
    return function, taken


def expand(
    m: Machine, trace: Trace, reporter: Reporter, location: Location
) -> tuple[tuple[Any, ...], list[Input]]:
    """The listing of a whole recording. It takes these inputs, and then the constants."""
    inputs = _inputs_of(m, trace)
    taken = [x.value for x in inputs]
    root = dataclasses.replace(trace, parameters=taken + m.recorder.root.parameters)
    graph, host = root.build(_C.Program(), _known(m)), Host(refuse, reporter, location)
    examples = [x.real for x in inputs] + m.recorder.constants
    return _C.expand(graph, host, m.outside.guards.varying(taken), examples), inputs


def _draws(m: Machine) -> bool:
    """If not, an abandoned run leaves the generator alone, which another thread may be using."""
    operators = {c.op for t in m.recorder.root.all_traces() for c in t.calls if not is_own(c.op)}
    return any(operator_named(op).is_random for op in operators)


def probe(m: Machine, value: Value) -> Any:
    """Runs what has been recorded so far, with no lasting effect, to learn a number."""
    if Engine.of(m).exits_before is not None:
        raise Unsupported(cuts.ASSUMPTION_AFTER_ENGINE)
    m.recorder.emit("exit", [False, -1, [value]])
    root, host = m.recorder.root, Host(refuse, Reporter(strict=True), m.recorder.location)
    function, _ = _function(m, host, root)
    arguments = [x.real for x in _inputs_of(m, root)]
    m.recorder.trace.calls.pop()
    with _compat.without_modes(), torch.no_grad(), interrupts.allowed():
        state = _compat.random_state(arguments) if _draws(m) else []
        try:
            function(*arguments)
        except _C.Exit as left:
            if left.args[0] == -1:
                return left.args[1][0]
            raise RecordingError("a value that is needed after the program has raised") from None
        except Exception as error:
            # No handler may take it, since it may not come on the next call.
            raise RecordingError("code that raises before a value that is needed") from error
        finally:
            _compat.restore_random_state(state)
    raise AssertionError("a probe always leaves early")


def can_repeat(m: Machine) -> bool:
    """Whether Python may start again after a run that raised: it calls none of the user's code."""
    calls = [call for trace in m.recorder.root.all_traces() for call in trace.calls]
    return not any(x.step or (not is_own(x.op) and operator_named(x.op).is_custom) for x in calls)


def refusing(m: Machine, refusal: Refusal | None) -> Variant:
    """A variant that leaves its calls to Python. Without a refusal, it does so silently."""
    return Variant(
        m.outside.guards.reader([], is_refused=True), m.outside.guards.causes(), refusal=refusal
    )


def finish(m: Machine, result: Any) -> tuple[Template, list[bool | None]]:
    """The part that still needs the fakes."""
    if m.context:
        raise Unsupported("a context variable that is left set")
    m.iterators.finish()
    m.arrays.finish()
    inside = [call for body in m.recorder.root.all_traces()[1:] for call in body.calls]
    if any(call.op == "exit" and m.exits[call.args[1]].error is None for call in inside):
        m.check_repeatable()  # An assumption in a loop also comes after the earlier trips.
    rules = Engine.of(m).rules
    rules.check_state()
    rules.check_hooks()
    if m.recorder.effect and m.handlers:
        raise Unsupported(f"a try statement in code that calls {m.recorder.effect}")
    writes = *m.outside.writes(), *m.grads.writes()
    template = Template(m, (result, writes, tuple(m.effects)))
    if more := m.grads.writes_to_new_leaves(template.values):
        m.grads.freed.clear()  # A freed history leads only to inputs.
        template = Template(m, (result, writes := (*writes, *more), tuple(m.effects)))
    m.has_effects = bool(writes or m.effects)
    try:
        m.recorder.finish([])
    except Unsupported as refusal:  # A write to a tensor that a rule reads.
        rules.defer_rule_at(refusal.location)
        raise
    results = [x for x in template.values if x is not None and x.requires_grad]
    data_writes.check(m, results)
    rules.note_hooks(results)
    template.check_lists(m)
    exceptions.check_unread_results(m, template.operands)
    m.layouts.results = [x for x in template.values if x is not None]
    visible = m.recorder.with_written_inputs(results)
    m.check_joins([x for x in visible if not _compat.is_new_parameter(x)])
    if site := m.recorder.blame_for_written_input(m.layouts.results):
        raise m.hints.assume_entry(site)
    rules.defer_hooks_on(results)  # The caller's own hooks would come before an inlined one.
    if any(map(_compat.has_hooks, results)):
        raise Unsupported("a hook on a tensor that leaves the graph")
    if checks := rules.late_checks(results):
        m.effects += checks
        template = Template(m, (result, writes, tuple(m.effects)))
    cuts.cut(m, template)
    # After a join or a jvp, the fakes need a gradient if they may.
    flags = [None if x is None else x.requires_grad for x in template.values]
    is_unsure = m.recorder.joins or m.recorder.overstated
    return template, [None if flag and is_unsure else flag for flag in flags]


def link(
    m: Machine,
    reporter: Reporter,
    compiler: Compiler,
    location: Location,
    result: Any,
    template: Template,
    flags: list[bool | None],
    host_class: type[Host] = Host,
) -> Variant:
    recorder, outside = m.recorder, m.outside
    for op, place in recorder.without_rule:
        reporter.report(no_rule(op), place)
    host = host_class(refuse, reporter, location)
    root = dataclasses.replace(recorder.root, results=template.operands)
    inputs = _inputs_of(m, root)
    function: _C.Function | Pieces
    # One compiled call makes no graph under no_grad, though the program may have enable_grad.
    made = [x for x in template.values if x is not None and not recorder.is_input(x)]
    overrides_mode = not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    overrides_mode = overrides_mode and any(x.grad_fn for x in made)
    if is_cut := overrides_mode or any(call.step for call in root.calls):
        root.parameters = [x.value for x in inputs]
        function = Pieces(root, functools.partial(_function, m, host), _known(m))
    else:
        function, _ = _function(m, host, root, requires_grad=flags)
    written_early = cuts.written_early(m)

    def want(given: Input) -> int:
        m.wanted_slots.append(given.slot)
        return len(m.wanted_slots) - 1

    engine, gradients = Engine.of(m), []
    engine.rules.later.reporter, engine.rules.later.compiler = reporter, compiler
    for gradient, paths in engine.assumed:
        places = {i: want(engine.input_at(i)) for i in {*gradient.targets, *gradient.sources}}
        targets, sources = ([places[i] for i in x] for x in (gradient.targets, gradient.sources))
        gradients.append((InnerGradient(targets, sources, gradient.location), paths))
    gaining_grad = [want(x) for x in outside.inputs if x.gains_grad]
    draws, assumes = _draws(m), any(way.error is None for way in m.exits)
    may_give_up = is_cut or engine.exits_before is not None or assumes or m.handlers
    has_effects = not (recorder.effect or engine.exits_before is not None) and bool(
        m.has_effects or any(recorder.is_written(x.value) for x in inputs)
    )
    # Only a program with a `raise` of its own pays for keeping the generator's state.
    has_effects &= not draws or bool(may_give_up or m.exits)
    return Variant(
        outside.guards.reader([x.slot for x in inputs] + m.wanted_slots),
        outside.guards.causes(),
        function,
        is_plain=isinstance(result, Tensor)
        and len(template.operands) == 1
        and not m.grads.freed
        and not (is_cut or m.wanted_slots or m.exits or m.handlers or m.effects),
        inputs=len(inputs),
        make=template.make,
        exits=m.exits,
        gradients=gradients,
        gaining_grad=gaining_grad,
        rivals=[pair for places in m.candidates for pair in itertools.combinations(places, 2)],
        written_early=[i for i, x in enumerate(inputs) if x in written_early],
        may_rerun_draws=draws and bool(may_give_up or has_effects),
        has_effects=has_effects,
        has_numpy_floats=m.has_numpy_floats,
        handler=next(iter(m.handlers), None),
        location=location,
    )
