"""Branches, loops and recursions on run-time values, as the IR's control calls.

Each body is recorded with the heap's journal open, and the paths' states are then joined. Whatever
cannot be staged restarts the recording, in which that site is decided or unrolled instead.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.recorder import Bound
from torch_anf._capture.trace import Trace, Value
from torch_anf._frontends.source import blame, numbers
from torch_anf._frontends.source.heap import refill, snapshot
from torch_anf._frontends.source.identity import Phi
from torch_anf._frontends.source.joiner import Joiner
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.patterns import Changes, Leaves, Pattern, Same
from torch_anf._frontends.source.values import MISSING, Conflict, Diverges, Number, Raised, Site

MAX_PASSES = 12  # Each makes the types of a loop or a recursion wider.


class RecordedBody:
    """One recording of a body. It leaves the heap as it was."""

    def __init__(self, m: Machine, site: Site, name: str) -> None:
        self._m = m
        self._site = site
        self.trace = Trace(name, is_body=True)
        self.bound: Bound = {}
        self.changes: Changes = {}
        self.result: Any = None
        self.is_dead = False  # It never reaches its end.

    def run(self, action: Callable[[], Any]) -> "RecordedBody":
        m, has_grad = self._m, torch.is_grad_enabled()
        if m.recorder.trace is not m.recorder.root and not m.recorder.trace.is_body:
            raise Unsupported("a branch or loop on run-time values in a gradient rule")
        m.regions.append(self._site)
        m.heap.begin()
        with m.recorder.within(self.trace, self.bound), m.recorder.region(self._site):
            try:
                try:
                    self.result = action()
                except Raised as raised:
                    self.is_dead = True
                    m.exit_unless(False, raised.error)
            except Diverges:
                self.is_dead = True
            except Unsupported as refusal:  # It may lie on a path that is never taken.
                m.hints.avoided = blame.refusal_for(refusal, m.recorder.location)
                raise m.hints.unstage(self._site) from None
        m.regions.pop()
        self.changes = m.heap.undo()
        # An outer tensor that has become another variable would be that on this path alone.
        if has_grad != torch.is_grad_enabled() or any(map(m.recorder.is_bound, self.bound)):
            raise m.hints.unstage(self._site)
        return self

    def state(self, containers: list[Any]) -> list[Any]:
        return [
            self.changes[id(x)][1] if id(x) in self.changes else snapshot(x) for x in containers
        ]

    def hand_over(self, joiner: Joiner, patterns: list[Pattern], values: list[Any]) -> Leaves:
        joiner.changes = self.changes
        with self._m.recorder.within(self.trace, self.bound):
            leaves = joiner.leaves(patterns, values)
        joiner.changes = {}
        self.trace.results = [*self.trace.results, *leaves.operands]
        return leaves


def _results(m: Machine, call: Value, first: int = 0) -> Callable[[], Value]:
    positions = itertools.count(first)
    return lambda: m.recorder.emit("getitem", [call, next(positions)])


def _restore(m: Machine, containers: list[Any], states: list[Any]) -> None:
    for container, state in zip(containers, states, strict=True):
        refill(m.heap.touch(container), state)


def branch(
    m: Machine,
    site: Site,
    condition: Number,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
) -> Any:
    return _one_of(m, site, "branch", condition, {"then": then, "otherwise": otherwise})


def switch(m: Machine, site: Site, index: Any, actions: list[Callable[[], Any]]) -> Any:
    """The result of the action at a run-time index."""
    if len(actions) == 1:
        return actions[0]()
    return _one_of(m, site, "switch_layer", index, {f"case{i}": x for i, x in enumerate(actions)})


def _one_of(
    m: Machine, site: Site, op: str, choice: Number, actions: dict[str, Callable[[], Any]]
) -> Any:
    joiner = Joiner(m, site)
    paths = [RecordedBody(m, site, name).run(action) for name, action in actions.items()]
    live = [path for path in paths if not path.is_dead]
    if not live:
        raise m.hints.unstage(site)
    changes = functools.reduce(operator.or_, [path.changes for path in live])
    containers = [container for container, _ in changes.values()]
    if len(live) == 1:
        # Only one path goes on, so there is nothing to join.
        bodies = [x.trace if x.is_dead else Trace("nothing", is_body=True) for x in paths]
        m.recorder.emit(op, [choice.value, *bodies])
        m.recorder.splice(live[0].trace, live[0].bound)
        _restore(m, containers, live[0].state(containers))
        return live[0].result

    states = {path: [path.result, *path.state(containers)] for path in live}
    patterns: list[Pattern] = list(map(Same, states[live[0]]))
    joiner.first_changes = live[0].changes
    try:
        for path in live[1:]:
            joiner.changes = path.changes
            patterns = list(map(joiner.widen, patterns, states[path]))
    except Conflict:
        raise m.hints.unstage(site) from None
    nothing = [MISSING] * len(patterns)
    handed = [path.hand_over(joiner, patterns, states.get(path, nothing)) for path in paths]
    call = m.recorder.emit(op, [choice.value, *(path.trace for path in paths)])
    (result, *joined), _ = joiner.build(patterns, _results(m, call), handed)
    _restore(m, containers, joined)
    return result


def condition(m: Machine, site: Site, truth: Any, can_stage: bool = True) -> bool | Number:
    """A bool, unless the site is to be staged on it."""
    can_stage = can_stage and site not in m.hints.unstaged
    if isinstance(truth, Number) and not m.can_pin(truth) and can_stage:
        return truth
    return bool(m.static(truth, lightly=not m.can_pin(truth)))


def choose(
    m: Machine,
    site: Site,
    truth: Any,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
    can_stage: bool = True,
) -> Any:
    """The result of one side, by a staged branch if that is needed."""
    if isinstance(found := condition(m, site, truth, can_stage), Number):
        return branch(m, site, found, then, otherwise)
    return then() if found else otherwise()


def _gradient_flags(m: Machine, since: int) -> int:
    """A write can give an older tensor a history, which the next trip then starts with."""
    older = {id(x): x for x, *_ in m.recorder.written if m.recorder.memory(x).birth < since}
    return len({id(m.recorder.memory(x)) for x in older.values() if x.requires_grad})


def loop(m: Machine, site: Site, go: Any, first: int, step: Callable[[Number], Any]) -> None:
    """Repeats `step` while it returns true. It is given a counter, which starts at `first`."""
    if site in m.hints.entered and not (go := m.static(go, lightly=True)):
        return
    recorder, joiner = m.recorder, Joiner(m, site)
    places: dict[int, tuple[Any, Pattern]] = {}
    pins = set(m.outside.pins)
    for _ in range(MAX_PASSES):
        m.outside.pins = set(pins)  # An earlier pass took too much to be constant.
        containers, patterns = [x for x, _ in places.values()], [x for _, x in places.values()]
        initial = joiner.leaves(patterns, list(map(snapshot, containers)))
        recorder.loop_starts.append(start := next(m.heap.clock))
        flags = _gradient_flags(m, start)
        region = RecordedBody(m, site, "body")
        entry: list[Phi] = []

        def body(
            trace: Trace = region.trace, given: Any = (containers, patterns, initial, start, entry)
        ) -> None:
            containers, patterns, initial, start, entry = given
            trace.parameter("go")
            counter = Number(trace.parameter("i"), int, loop=site)
            state, join = joiner.build(patterns, functools.partial(trace.parameter, "x"), [initial])
            join.start, join.is_open = start, True
            entry.append(join)
            _restore(m, containers, state)
            goes_on = numbers.operand(m, step(counter))
            trace.results = [goes_on, numbers.apply(m, operator.add, counter, 1).value]

        region.run(body)
        recorder.loop_starts.pop()
        if region.is_dead:
            break
        entry[0].is_open = False
        joiner.has_widened, joiner.changes = flags != _gradient_flags(m, start), region.changes
        try:
            for key, (container, state) in region.changes.items():
                pattern = places[key][1] if key in places else Same(snapshot(container))
                places[key] = container, joiner.widen(pattern, state)
        except Conflict:
            raise m.hints.learn(m.hints.first_peeled, site, site) from None
        joiner.changes = {}
        if joiner.has_widened:
            continue
        recorder.loop_starts.append(start)
        last = region.hand_over(joiner, patterns, region.state(containers))
        recorder.loop_starts.pop()
        entry[0].paths.append(last.tensors)
        call = recorder.emit(
            "loop", [region.trace, numbers.operand(m, go), first, *initial.operands]
        )
        paths = [last] if go is True else [initial, last]
        state, join = joiner.build(patterns, _results(m, call, 2), paths)
        join.start, join.may_skip = start, go is not True
        return _restore(m, containers, state)
    raise m.hints.unstage(site)


@dataclass
class Recursion:
    """A function that is being recorded as a body which calls itself."""

    site: Site
    joiner: Joiner
    arguments: list[Pattern]
    result: Pattern | None = None
    trace: Trace | None = None
    entry: Any = None  # The join of its parameters.

    def invoke(self, m: Machine, arguments: list[Any]) -> Any:
        try:
            self.arguments = list(map(self.joiner.widen, self.arguments, arguments))
        except Conflict:
            raise m.hints.unstage(self.site) from None
        if self.result is None:
            raise Diverges
        given = self.joiner.leaves(self.arguments, arguments)
        if not self.joiner.has_widened:
            self.entry.paths.append(given.tensors)
        call = m.recorder.emit("invoke", [self.trace, *given.operands])
        (result,), _ = self.joiner.build([self.result], _results(m, call), [], also=given.tensors)
        return result


def recursion(
    m: Machine,
    site: Site,
    name: str,
    arguments: list[Any],
    run: Callable[[Recursion, list[Any]], Any],
) -> Any:
    joiner = Joiner(m, site)
    state = Recursion(site, joiner, list(map(Same, arguments)))
    pins = set(m.outside.pins)
    for _ in range(MAX_PASSES):
        m.outside.pins = set(pins)
        joiner.has_widened = False
        given = joiner.leaves(state.arguments, arguments)
        region, writes = RecordedBody(m, site, name), len(m.recorder.written)
        start = next(m.heap.clock)

        def body(trace: Trace = region.trace, given: Leaves = given, start: int = start) -> Any:
            state.trace = trace
            parameter = functools.partial(trace.parameter, "x")
            values, state.entry = joiner.build(state.arguments, parameter, [given])
            state.entry.start, state.entry.is_open = start, True
            return run(state, values)

        region.run(body)
        state.entry.is_open = False
        targets = [m.recorder.memory(x) for x, *_ in m.recorder.written[writes:]]
        if region.changes or any(memory.birth < start or memory.join for memory in targets):
            break
        try:
            if not region.is_dead:
                state.result = joiner.widen(state.result, region.result)
        except Conflict:
            break
        if joiner.has_widened:
            continue
        if state.result is None:
            break
        last = region.hand_over(joiner, [state.result], [region.result])
        call = m.recorder.emit("invoke", [region.trace, *given.operands])
        return joiner.build([state.result], _results(m, call), [last], also=given.tensors)[0][0]
    raise m.hints.unstage(site)
