"""How each backward and hook of one recording is compiled, and the checks that this is exact.

A rule is *inlined* if it can be: it becomes part of the IR, and fuses with the work around it.
Otherwise it is *deferred*: see deferred.py. A failed attempt to inline restarts the recording.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torch_anf._capture import history
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.gradients import Request
from torch_anf._frontends.source.autograd import deferred, late_reads
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import Restart

MAX_LATE = 16  # Rules that are deferred only for what they read. Each costs a piece.


@dataclass(frozen=True)
class RuleSite:
    """A Function's class, or the place where a hook is registered."""

    key: Hashable


@dataclass
class Inlined:
    site: RuleSite
    location: Location
    reads: late_reads.Reads
    edges: list[history.Edge]  # Of the Function's outputs, or of the hooked tensor.
    hooked: Tensor | None = None


@dataclass
class Waiting:
    """A deferred Function, for the gradients that the call itself takes through it."""

    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]
    shows_none: bool
    # Records its backward here and now, given the douts and whether to make a graph.
    backward: Callable[[Sequence[Tensor | None], bool], Sequence[Tensor | None]]


class Rules:
    def __init__(self, m: Machine) -> None:
        self._m = m
        self.later = deferred.Later()
        self.inlined: list[Inlined] = []
        self.waiting: dict[Any, Waiting] = {}  # By the fakes' nodes, in the order of the calls.
        self.hooks: list[tuple[RuleSite, Tensor, history.Edge]] = []  # The deferred ones.
        self.handles: dict[int, Any] = {}  # By the id of a tensor, that of its latest hook.
        self.late: list[RuleSite] = []  # A site for each rule that is deferred for what it reads.

    # Choosing

    def must_defer(self, site: RuleSite) -> bool:
        m, hints = self._m, self._m.hints
        if site in m.regions:  # Its backward applies it again.
            raise hints.unstage(site)
        if site in hints.unstaged:
            if m.regions:
                raise hints.unstage(m.regions[-1])
            return True
        if ("late", site) not in hints.unstaged or ("inline", site) in hints.unstaged:
            return False
        self.late.append(site)
        if (m.regions or len(self.late) > MAX_LATE) and ("switch", site) not in hints.unstaged:
            self.keep_inline(site)
        if m.regions:
            raise hints.unstage(m.regions[-1])
        return True

    def add_inlined(self, rule: Inlined) -> None:
        """One that reads outside state is deferred after all.

        If that would unroll a loop, it is done only for state that is likely to change.
        """
        self.inlined.append(rule)
        known, site = self._m.hints.unstaged, rule.site
        if not rule.reads.outside or ("inline", site) in known:
            return
        if self._m.regions and not rule.reads.has_switch:
            known.add(("inline", site))
            return
        known.update([("late", site), *[("switch", site)] * rule.reads.has_switch])
        raise Restart

    def keep_inline(self, *sites: RuleSite) -> None:
        """Restarts with these inlined. What they read is then checked when backward runs."""
        if sites:
            self._m.hints.unstaged.update(("inline", site) for site in sites)
            raise Restart

    def defer_rule_at(self, location: Location | None) -> None:
        for rule in self.inlined:
            if rule.location == location:
                raise self._m.hints.unstage(rule.site)

    def defer_hooks_on(self, tensors: Sequence[Tensor]) -> None:
        ids = set(map(id, tensors))
        for rule in self.inlined:
            if id(rule.hooked) in ids:
                raise self._m.hints.unstage(rule.site)

    # Checking

    def check_state(self) -> None:
        for rule in self.inlined:
            if not rule.reads.still_hold():
                raise self._m.hints.unstage(rule.site)

    def check_hooks(self) -> None:
        for _, tensor, edge in self.hooks:
            if history.edges_of([tensor]) != [edge]:
                # In eager the hook stays with the value from before the write.
                raise Unsupported("a write to a tensor that has a hook")

    def note_hooks(self, results: Sequence[Tensor]) -> None:
        """An inlined hook must see its tensor's whole gradient, as `autograd.grad` for it would."""
        if hooked := [rule.hooked for rule in self.inlined if rule.hooked is not None]:
            taken = self._m.runner.gradients.taken.values()
            inner = [y for request, _, _ in taken for y in request.ys]
            self._m.recorder.note_gradient([*results, *inner], hooked)

    def late_checks(self, results: Sequence[Tensor]) -> list[tuple[Any, ...]]:
        """The effects that guard inlined rules against a change of the state that they read."""
        watched = [rule for rule in self.inlined if rule.reads.outside]
        behind = [history.edges_behind(history.edges_of([y])) for y in results if watched]
        effects: dict[Any, tuple[Any, ...]] = {}
        for rule in watched:
            after = [y for y, edges in zip(results, behind) if edges.keys() & rule.edges]
            if after:
                reads = tuple(rule.reads.outside.values())
                key = *rule.reads.outside, *map(id, after)
                effects[key] = late_reads.check_before_backward, *rule.location, reads, *after
        return list(effects.values())

    # Gradients that the call itself takes

    def differentiate(
        self,
        request: Request,
        ends: Sequence[history.Edge],
        take: Callable[[Request], list[Tensor | None]],
    ) -> list[Tensor | None]:
        """Applies the chain rule round each deferred Function. `take` passes nothing through one.

        `ends` are the edges at which the gradient leaves the call's own graph.
        """
        self.check_state()
        if not self.waiting and not self.hooks:
            return take(request)
        ys = history.edges_of(request.ys)
        behind, between = history.edges_behind(ys), history.nodes_between(ys, ends)
        for site, _, edge in self.hooks:
            if edge in behind and (edge[0] in between or edge in ends):
                self.keep_inline(*{site}.intersection(self.late))
                raise Unsupported("autograd.grad through a hook that is compiled only when it runs")
        for waiting in [x for node, x in reversed(self.waiting.items()) if node in between]:
            part = replace(
                request, xs=waiting.outputs, allow_unused=True, shows_none=waiting.shows_none
            )
            found = waiting.backward(take(part), request.create_graph)
            live = [(x, g) for x, g in zip(waiting.inputs, found) if g is not None]
            request = replace(
                request,
                ys=[*request.ys, *(x for x, _ in live)],
                douts=[*request.douts, *(g for _, g in live)],
            )
        return take(request)
