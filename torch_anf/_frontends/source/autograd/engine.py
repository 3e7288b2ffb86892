"""The gradients that are calls of PyTorch's engine, since part of their path is not in the graph.

If `u` was computed from `x` before the call, the graph for `autograd.grad(u, x)` is the caller's.
The engine runs that part, and reaches the part inside the call through our own nodes.
"""

import ast
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture import history
from torch_anf._capture.fallback import Split, Unsupported
from torch_anf._capture.gradients import InnerGradient, Path, Request
from torch_anf._capture.operators import type_of
from torch_anf._capture.pieces import BadStep
from torch_anf._capture.trace import Value
from torch_anf._frontends.source import patterns
from torch_anf._frontends.source.autograd.rule_book import Rules
from torch_anf._frontends.source.autograd.tickets import redeem, ticket_for
from torch_anf._frontends.source.guards import Input
from torch_anf._frontends.source.identity import edge_of
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import Site


def call_engine(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    douts: Sequence[Tensor | None],
    *,
    create_graph: bool,
    allow_unused: bool,
    must_exist: Sequence[int] = (),
    must_have_history: Sequence[int] = (),
) -> list[Tensor]:
    """The graph is always kept, since one of our nodes stands for many of eager's."""
    found = torch.autograd.grad(ys, xs, douts, True, create_graph, allow_unused=allow_unused)
    if any(found[i] is None for i in must_exist):
        raise BadStep("autograd.grad that gives None for a tensor which its outputs depend on")
    if any(found[i] is None or not found[i].requires_grad for i in must_have_history):
        raise BadStep("a test of requires_grad on a gradient that turned out to be constant")
    dense = [torch.zeros_like(x) if g is None else g for g, x in zip(found, xs)]
    # Later views are recorded for one layout.
    return [(g if create_graph else g.detach()).contiguous() for g in dense]


# For a gradient that needs no history of its own, the engine can be an operator. That takes no cut,
# so a loop round it stays staged.


def _engine_operator(
    ys: list[Tensor], xs: list[Tensor], douts: list[Tensor], likes: list[Tensor], absent: str
) -> list[Tensor]:
    """`absent` says what the program makes of a missing gradient: "error", "none" or "zeros"."""
    ys, xs = list(map(redeem, ys)), list(map(redeem, xs))
    with _compat.autograd_dispatch(has_grad=False):
        must_exist = range(len(xs) if absent == "none" else 0)
        found = call_engine(
            ys, xs, douts, create_graph=False, allow_unused=absent != "error", must_exist=must_exist
        )
        return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


_library = torch.library.Library("torch_anf", "FRAGMENT")


@functools.cache
def _engine() -> Any:
    """Defined when it is first needed, since register_fake looks through every loaded module."""
    _library.define(
        "engine(Tensor[] ys, Tensor[] xs, Tensor[] douts, Tensor[] likes, str absent) -> Tensor[]",
        # The user's hooks may do anything, so a call is never merged, moved or dropped.
        tags=[torch.Tag.nondeterministic_seeded],
    )
    _library.impl("engine", _engine_operator, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "torch_anf::engine",
        lambda ys, xs, douts, likes, absent: [like.new_empty(like.shape) for like in likes],
        lib=_library,
    )
    return torch.ops.torch_anf.engine


def _is_loop(site: Site) -> bool:
    return isinstance(site, ast.For | ast.While)


class Engine:
    """Decides, for one recording, which gradients the engine takes."""

    def __init__(self, m: Machine) -> None:
        self._m = m
        # Each gradient for inputs, with which of them had a path outside. A guard checks that.
        self.assumed: list[tuple[InnerGradient, tuple[Path, ...]]] = []
        self.opaque: set[Any] = set()  # The fakes' nodes that only the engine can go through.
        self.rules = Rules(m)
        self.needs_history: list[history.Edge] = []  # Of the tensors that steps take.
        self.sites: dict[Value, Site] = {}  # The outermost branch or loop around each `grad`.
        self.exits_before: int | None = None  # Counted when the caller's graph first runs.

    @staticmethod
    def of(m: Machine) -> "Engine":
        gradients = m.runner.gradients
        if not isinstance(gradients.take, Engine):
            gradients.take = Engine(m)
        return gradients.take

    def input_at(self, position: int) -> Input:
        given = self._m.outside.input_for(self._m.recorder.inputs[position])
        assert given
        return given

    def _assume_paths(self, gradient: InnerGradient) -> tuple[Path, ...]:
        reals: Any = {i: self.input_at(i).real for i in (*gradient.targets, *gradient.sources)}
        paths = gradient.outside_paths(reals)
        if gradient.targets and not any(paths) and self._guard_plain_leaves(gradient):
            return paths
        # In a loop that is unrolled, the same question comes again and again.
        asked = ((old.targets, old.sources) for old, _ in self.assumed)
        if gradient.targets and (gradient.targets, gradient.sources) not in asked:
            self.assumed.append((gradient, paths))
        return paths

    def _guard_plain_leaves(self, gradient: InnerGradient) -> bool:
        """Separate leaves with no hooks have no path outside. The reader checks that faster."""
        outside = self._m.outside
        inputs = [self.input_at(i) for i in (*gradient.targets, *gradient.sources)]
        if not all(x.real.is_leaf for x in inputs):
            return False
        targets = inputs[: len(gradient.targets)]
        if any([outside.result_of_slot(_C.needs_engine, x.slot) for x in targets]):
            return False
        outside.guards.distinct.update(x.slot for x in inputs)
        return True

    def adopt_earlier(self) -> None:
        """Guards the gradients that an FX graph took before this object was made."""
        for gradient in self._m.runner.gradients.with_respect_to_inputs:
            if any(self._assume_paths(gradient)):
                raise Unsupported("autograd.grad in an FX graph, through work from before the call")

    def __call__(self, request: Request) -> list[Tensor | None]:
        has_deferred = self.rules.waiting or self.rules.hooks
        ends = self._ends(request, self._outside_targets(request)) if has_deferred else []
        return self.rules.differentiate(request, ends, self._take)

    def for_backward(self, request: Request) -> list[Tensor | None]:
        """As a call, where the reader checks that no part of the path lies outside the graph."""
        ys, ends = history.edges_of(request.ys), history.edges_of(request.xs)
        behind = history.edges_behind(ys)
        hooks = [site for site, _, edge in self.rules.hooks if edge in behind]
        self.rules.keep_inline(*set(hooks).intersection(self.rules.late))
        if hooks or any(node in self.opaque for node, _ in behind):
            raise Split("backward() through a hook, or through a gradient that the engine took")
        joins = self._m.recorder.joins
        sites = [joins[node].site for node, _ in behind if node in joins]
        if sites and all(map(_is_loop, sites)) and any(map(_is_loop, self._m.regions)):
            return self.rules.differentiate(request, ends, self._assuming_trips)
        return self.rules.differentiate(request, ends, self._in_graph)

    def _assuming_trips(self, request: Request) -> list[Tensor | None]:
        """To ask which gradients an inner loop has given would unroll the loop round it."""
        m, recorder = self._m, self._m.recorder
        found = self._in_graph(replace(request, shows_none=False))
        grads = next(reversed(m.runner.gradients.taken))
        reached = recorder.edges_behind(request.ys)
        for i, x in enumerate(request.xs if request.shows_none else ()):
            if found[i] is not None:
                is_expected = edge_of(x) in reached
                is_present = recorder.emit("present", [grads, i], bool)
                m.exit_unless(recorder.emit("num.eq", [is_present, is_expected], bool))
                m.exits[-1].construct = "backward() in a loop, through one that makes too few trips"
                found[i] = found[i] if is_expected else None
        return found

    def _outside_targets(self, request: Request) -> list[Tensor]:
        """The inputs whose gradients go on through the caller's graph."""
        m = self._m
        gradient = m.runner.gradients.for_inputs(request)
        paths = self._assume_paths(gradient)
        if Path.THROUGH_PYTHON in paths and m.outside.writes():
            # Those writes wait for the call to end, so the user's code would not see them.
            raise Unsupported(
                "autograd.grad through a hook or Function from before the call, after a write to "
                "Python's state"
            )
        return [m.recorder.inputs[i] for i, path in zip(gradient.targets, paths) if path]

    def _ends(self, request: Request, outside: Sequence[Tensor]) -> list[history.Edge]:
        """The edges at which a gradient leaves the fakes' graph."""
        leaves = history.leaves_behind(request.ys).values() if outside else ()
        return history.edges_of([*request.xs, *leaves])

    def _take(self, request: Request) -> list[Tensor | None]:
        m, outside = self._m, self._outside_targets(request)
        is_opaque = bool(self.opaque) and not self.opaque.isdisjoint(
            history.nodes_between(history.edges_of(request.ys), self._ends(request, outside))
        )
        if not outside and not is_opaque:
            return self._in_graph(request)
        if self.exits_before is None:
            self.exits_before = len(m.exits)
        gradient = m.runner.gradients.for_inputs(request)
        sources = [m.recorder.inputs[i] for i in gradient.sources]
        is_written = any(m.recorder.writes_to(m.recorder.operand(x)) for x in sources)
        # The operator needs the gradient of every source, where the engine would skip most.
        is_cheap = m.regions or all(map(m.recorder.is_input, request.ys))
        if is_cheap and not (request.create_graph or is_opaque or is_written):
            return self._as_operator(request, sources, outside)
        if m.regions:
            raise m.hints.unstage(m.regions[-1])
        return self._between_pieces(request, outside)

    def _in_graph(self, request: Request) -> list[Tensor | None]:
        m, gradients = self._m, self._m.runner.gradients
        results = gradients.in_graph(request)
        if m.regions:
            self.sites[next(reversed(gradients.taken))] = m.regions[0]
        return results

    def _between_pieces(self, request: Request, outside: list[Tensor]) -> list[Tensor | None]:
        m, gradients = self._m, self._m.runner.gradients
        m.recorder.note_gradient(request.ys, request.xs)
        reached = {*history.edges_behind(history.edges_of(request.ys)), *history.edges_of(outside)}
        present = [
            i
            for i, x in enumerate(request.xs)
            if history.edge_of(x) in reached or not request.allow_unused
        ]
        # Only a run can tell whether a gradient has a history. It is taken to have one, and a
        # program that looks is recorded again, with a check.
        site = "autograd.grad", m.recorder.location
        is_checked = request.create_graph and site in m.hints.unstaged
        leaves = [
            patterns.TensorLeaf(x.dtype, x.device, list(x.shape), request.create_graph)
            for x in (request.xs[i] for i in present)
        ]
        with m.recorder.paused():
            m.recorder.use(constant := torch.empty(()))
        paths: list[Any] = [] if is_checked else [[constant] * len(present)]
        sources = [*request.ys, *request.xs, *request.douts]
        fakes = patterns.make_join(m, site, leaves, paths, also=sources).outputs
        self.opaque.update(fake.grad_fn for fake in fakes if fake.requires_grad)
        self.needs_history += history.edges_of([*request.ys, *request.xs])
        grads = gradients.emit(request)
        grads.step = functools.partial(
            call_engine,
            create_graph=request.create_graph,
            allow_unused=request.allow_unused,
            must_exist=present if request.shows_none else (),
            must_have_history=present if is_checked else (),
        )
        results: list[Tensor | None] = [None] * len(request.xs)
        for index, fake in zip(present, fakes):
            m.recorder.bind(fake, m.recorder.emit("getitem", [grads, index], type_of(fake)))
            results[index] = fake
        return results

    def _as_operator(
        self, request: Request, sources: list[Tensor], outside: list[Tensor]
    ) -> list[Tensor | None]:
        m, count = self._m, len(request.xs)
        for source in sources:
            m.outside.pin_sizes(source)
        inside = replace(request, xs=[*request.xs, *sources], allow_unused=True)
        found = self._in_graph(inside)
        ys, douts = zip(*((x, g) for x, g in zip(sources, found[count:]) if g is not None))

        tickets = ([ticket_for(m, x) for x in tensors] for tensors in (ys, outside))
        absent = "none" if request.shows_none else "zeros" if request.allow_unused else "error"
        operands = *tickets, list(douts), outside, absent
        with torch.no_grad():
            totals = dict(zip(map(id, outside), m.run_torch(_engine(), *operands)))
        results = [totals.get(id(x), part) for x, part in zip(request.xs, found)]
        if not request.allow_unused and any(result is None for result in results):
            raise Unsupported("autograd.grad for a tensor that its outputs do not depend on")
        return results
