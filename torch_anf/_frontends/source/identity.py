"""Finds where staging a branch or loop would break a tensor's identity.

After `z = x if c else y`, eager's z is x or y itself, but ours is a phi: a new tensor. A program
can tell if it writes to one of them and then reads the other, or if it asks for z's gradient while
another path leads to x. The branch or loop that made the phi is then not staged.
"""

import ast
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.fallback import Location
from torch_anf._capture.operators import Operator, tensors_in
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import Value
from torch_anf._frontends.source.values import Site

Edge = tuple[Any, int]  # An autograd node, and which of its outputs.

_ALWAYS_CONTIGUOUS = {"mm", "addmm", "bmm", "baddbmm", "new_zeros", "new_empty", "_softmax"}


@dataclass(eq=False)
class Phi:
    """The tensors that stand for a region's results, or for its parameters."""

    site: Site
    outputs: list[Tensor]
    has_grad: list[bool]
    paths: list[Sequence[Tensor | None]]  # For each path, what each output is on it.
    also: Sequence[Tensor | None] = ()  # What else the outputs may be computed from.
    start: int = 0  # For parameters and a loop's results: when the region began.
    may_skip: bool = False  # Of a loop's results: the first path is that of no trips.
    is_open: bool = False  # Of parameters, while their region is being recorded.

    def index_of(self, edge: Edge) -> int:
        """Among the outputs. Only those that need a gradient are outputs of the autograd node."""
        return [i for i, has_grad in enumerate(self.has_grad) if has_grad][edge[1]]


def edge_of(tensor: Tensor) -> Edge:
    """A leaf's id stands for its node, which may not exist yet."""
    return tensor.grad_fn or id(tensor), tensor.output_nr


def _edges(tensors: Iterable[Tensor | None], stop: Any = None) -> set[Edge]:
    """Every edge that these tensors' gradients pass, short of going through the node `stop`."""
    todo = [edge_of(x) for x in tensors if x is not None and x.requires_grad]
    edges: set[Edge] = set()
    nodes = {None, stop}
    while todo:
        edges.add(edge := todo.pop())
        if edge[0] not in nodes and not isinstance(edge[0], int):
            nodes.add(edge[0])
            todo += _next_edges(edge[0])
    return edges


def _reaches_leaf(tensor: Tensor, avoiding: Set[Any]) -> bool:
    todo, seen = [edge_of(tensor)[0]], {None, *avoiding}
    for node in todo:
        if isinstance(node, int):
            return True
        if node not in seen:
            seen.add(node)
            todo += (parent for parent, _ in _next_edges(node))
    return False


def _next_edges(node: Any) -> list[Edge]:
    return [(id(x.variable) if hasattr(x, "variable") else x, n) for x, n in node.next_functions]


@dataclass
class _Memory:
    tensor: Tensor  # Held, so that no other storage takes its id.
    birth: int
    last_use: float = 0
    join: tuple[Phi, int] | None = None
    had_history: bool = False  # It is an input's, and the caller's graph may depend on that.
    laid_out_by: Sequence[Tensor] = ()  # The operands whose strides may have decided its own.
    # Of a list's sample: the tensors that have just been added, and when their trip began.
    added: Sequence[Tensor] = ()
    trip_start: int = 0


class Write(NamedTuple):
    tensor: Tensor
    time: int
    loop_starts: list[int]
    regions: list[tuple[Site, int]]  # The branches and loops that it is in.
    edge_before: Edge | None  # Of the written tensor's base, if that needed a gradient.
    has_grad: bool
    autograd_time: int


class _View(NamedTuple):
    tensor: Tensor  # Held, so that no other takes its id.
    parent: Tensor
    time: int


@dataclass
class _Gradient:
    ys: Sequence[Tensor]
    xs: Sequence[Tensor]
    edges: Sequence[Edge]  # Of the xs at the time. A later write gives a tensor another.
    enclosing: dict[Any, Phi]  # By autograd node.
    regions: list[tuple[Site, int]]

    def targets(self) -> list[tuple[Tensor, Edge]]:
        return [(x, edge) for x, old in zip(self.xs, self.edges) for edge in {old, edge_of(x)}]


class JoiningRecorder(Recorder):
    """Also notes when each storage is made, read and written."""

    def __init__(self, name: str, location: Location, clock: Iterator[int]) -> None:
        super().__init__(name, location)
        self.clock = clock
        self.loop_starts: list[int] = []
        self.joins: dict[Any, Phi] = {}  # By autograd node.
        # The backward or hook that is being recorded, and autograd's time at its start.
        self.rule: tuple[Site, int] | None = None
        self.written: list[Write] = []
        self.regions: list[tuple[Site, int]] = []  # Those that are open, and when each began.
        self.drawn_like: list[Tensor] = []  # Draws fill these, or their like, in memory's order.
        self.ends: dict[Site, int] = {}  # Autograd's time when each region was last recorded.
        self.deferred: set[Any] = set()  # The nodes of Functions, which have real edges.
        self.gradients: list[_Gradient] = []
        self._memory: dict[int, _Memory] = {}
        self._autograd_times: dict[int, int] = {}  # By the start of each region.
        self._views: dict[int, _View] = {}  # By id.
        self._has_joins = False
        self._changed: list[tuple[Tensor, int, list[int]]] = []  # Like writes, to metadata.
        self._rewritten: Site | None = None  # To blame for an inner gradient.
        self.draw: Callable[[Operator, Sequence[Any]], Any] | None = None  # From a generator.

    def call(self, op: Operator, args: Sequence[Any]) -> Any:
        if op.is_random and self._has_joins:
            self.drawn_like += tensors_in(args)
        if op.changes_metadata and isinstance(args[0], Tensor):
            self._note_change(args[0])
        if self.draw and op.is_random and any(isinstance(x, torch.Generator) for x in args):
            return self.draw(op, args)
        return super().call(op, args)

    def follow_requires_grad(self, tensor: Tensor) -> None:
        if tensor.grad_fn is None:
            self._note_change(tensor)
        super().follow_requires_grad(tensor)

    def _note_change(self, tensor: Tensor) -> None:
        """To a tensor itself, as by `t_` or `requires_grad_`. Its views do not see it."""
        if self._has_joins:
            self._changed.append((tensor, next(self.clock), list(self.loop_starts)))

    def memory(self, tensor: Tensor) -> _Memory:
        key = _compat.storage_id(tensor)
        if key not in self._memory:
            self._memory[key] = _Memory(tensor, next(self.clock))
        return self._memory[key]

    def bind(self, result: Any, value: Value) -> None:
        super().bind(result, value)
        if isinstance(result, Tensor):
            self.memory(result)

    def operand(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            self.use(item)
        return super().operand(item)

    def use(self, tensor: Tensor) -> None:
        memory = self.memory(tensor)
        memory.last_use = max(memory.last_use, next(self.clock))

    def call_as_is(self, op: Operator, args: Sequence[Any], has_grad: bool) -> Any:
        start = next(self.clock)
        targets = tensors_in([args[i] for i in op.written if i < len(args)])
        bases = map(_compat.base_of, targets)
        edges = [edge_of(base) if base.requires_grad else None for base in bases]
        result = super().call_as_is(op, args, has_grad)
        if self._has_joins and op.name not in _ALWAYS_CONTIGUOUS:
            for made in tensors_in(result):
                if made.dim() > 1 and self.memory(made).birth > start:
                    self.memory(made).laid_out_by = tensors_in(args)
        if has_grad and op.is_view and isinstance(result, Tensor):
            self._views[id(result)] = _View(result, args[0], start)
        for tensor, edge in zip(targets, edges):
            places = list(self.loop_starts), list(self.regions)
            self.written.append(
                Write(tensor, next(self.clock), *places, edge, has_grad, _compat.autograd_time())
            )
        return result

    def is_written(self, value: Value) -> bool:
        return value in self._storages and self.writes_to(value) > 0

    def may_be_written_since(self, tensor: Tensor, count: int) -> bool:
        """After the first `count` writes. Any two inputs may overlap."""
        memory, later = self.memory(tensor), [self.memory(x.tensor) for x in self.written[count:]]
        return any(x is memory or x.birth == memory.birth == 0 for x in later)

    def add_lazy_input(self, value: Value, real: Tensor, geometry: Sequence[Any]) -> Tensor:
        """An input may be found at any time, but it has been there all along."""
        with self.at_root():
            fake = self.fake_input(value, real, geometry)
        if _compat.has_symbols(fake):
            _compat.stop_caching_results(fake)
        memory = self.memory(fake)
        memory.birth, memory.last_use = 0, float("inf")
        memory.had_history = real.grad_fn is not None
        return fake

    @contextlib.contextmanager
    def region(self, site: Site) -> Iterator[None]:
        self.regions.append((site, start := next(self.clock)))
        self._autograd_times[start] = _compat.autograd_time()
        try:
            yield
        finally:
            self.regions.pop()
            self.ends[site] = _compat.autograd_time()

    def add_join(self, join: Phi) -> None:
        self._has_joins = True
        for i, output in enumerate(join.outputs):
            self.memory(output).join = join, i
            if output.requires_grad:
                self.joins[output.grad_fn] = join

    def join_behind(self, tensor: Tensor) -> Site | None:
        """A site after which a tensor may need a gradient on only some paths."""
        if self.rule and tensor.grad_fn and _compat.time_of(tensor.grad_fn) >= self.rule[1]:
            return self.rule[0]  # It needs one only under create_graph.
        if not (self.joins or self._has_joins) or not tensor.requires_grad:
            return None
        by_writes = self._nodes_of_staged_writes()
        if _reaches_leaf(tensor, avoiding=self.joins.keys() | by_writes.keys()):
            return None
        for node, _ in _edges([tensor]):
            join = self.joins.get(node)
            sources = [x for path in join.paths for x in path] if join else []
            if join and any(
                x is not None and not x.requires_grad
                for x, flag in zip(sources, itertools.cycle(join.has_grad))
                if flag
            ):
                return join.site
            if site := by_writes.get(node):
                return site
        return None

    def _nodes_of_staged_writes(self) -> dict[Any, Site | None]:
        """The nodes that an older tensor has gained since a branch or loop first wrote to it.

        Each has that site if the tensor had no history before, and so may still have none.
        """
        firsts: dict[int, tuple[Write, Site]] = {}
        for write in self.written:
            memory = self.memory(write.tensor)
            around = [site for site, start in write.regions if start > memory.birth]
            if around and write.has_grad:
                firsts.setdefault(id(memory), (write, around[0]))
        found: dict[Any, Site | None] = {}
        for write, site in firsts.values():
            for node, _ in _edges([_compat.base_of(write.tensor)]):
                # An operator's node is made just before it runs.
                if hasattr(node, "next_functions") and (
                    _compat.time_of(node) >= write.autograd_time - 1
                ):
                    found[node] = found.get(node) or (None if write.edge_before else site)
        return found

    def note_gradient(self, ys: Sequence[Tensor], xs: Sequence[Tensor]) -> bool:
        """Says whether a branch or loop lies behind `ys`."""
        enclosing = {node: join for node, join in self.joins.items() if join.is_open}
        edges = [edge_of(x) for x in xs]
        self.gradients.append(_Gradient(ys, xs, edges, enclosing, list(self.regions)))
        for x in xs if self.joins else ():  # A later write would hide it.
            if not self._rewritten and self._bypassed(x, ys, skips_first=False):
                self._rewritten = self.joins[x.grad_fn].site
        for x in xs if self.written else ():
            self._rewritten = self._rewritten or self.blame_for_rewrites(x, ys)
        return bool(self.joins) and any(node in self.joins for node, _ in _edges(ys))

    # Writes

    def _roots(self, memory: _Memory) -> set[tuple[int, bool]]:
        """The storages that this may be, each with whether it is from an earlier trip."""
        return {(id(found), start > 0) for found, start in self._sources(memory)}

    def _sources(self, memory: _Memory) -> list[tuple[_Memory, int]]:
        """Itself and all that it may be. One from an earlier trip has that loop's start."""
        found = [(memory, 0)]
        seen = {(id(memory), 0)}
        for memory, start in found:
            join, i = memory.join or (None, 0)
            for path in join.paths if join else ():
                if join and (source := path[i]) is not None:
                    inner = self.memory(source)
                    crossed = [x for x in (start, join.start) if 0 < x < inner.birth]
                    if (id(inner), earliest := min(crossed, default=0)) not in seen:
                        seen.add((id(inner), earliest))
                        found.append((inner, earliest))
        return found

    def join_between(self, a: Tensor, b: Tensor) -> Site | None:
        """The site that decides whether these are one tensor, if there is one."""
        first, second = self.memory(a), self.memory(b)
        join = first.join or second.join
        return join[0].site if join and self._roots(first) & self._roots(second) else None

    def objects_behind(self, tensor: Tensor) -> list[Tensor]:
        """Itself and, if it is the output of a join, all the tensors that it is in eager."""
        found, seen = [tensor], {id(tensor)}
        for item in found:
            join, i = self.memory(item).join or (None, 0)
            for path in join.paths if join and join.outputs[i] is item else ():
                if (source := path[i]) is not None and id(source) not in seen:
                    seen.add(id(source))
                    found.append(source)
        return found

    def inputs_that_it_may_be(self, tensor: Tensor) -> list[Tensor]:
        """Of a join's output."""
        others = self.objects_behind(tensor)[1:] if self._has_joins else ()
        return [x for x in others if self.memory(x).birth == 0 and self.memory(x).tensor is x]

    def blame_for_view_of_input(self, tensor: Tensor) -> Site | None:
        """Its join, if it may be a view of an input, which may look just like the input."""
        join = self.memory(tensor).join
        views = (x for x in self.objects_behind(tensor) if self.memory(x).tensor is not x)
        return join[0].site if join and any(self.may_share_memory(x, ()) for x in views) else None

    def blame_for_written_input(self, results: Sequence[Tensor]) -> Site | None:
        """The join of a result that may share a written input's memory.

        It would share that of the new value, which the input only gets a copy of.
        """
        memories = (self.memory(write.tensor) for write in self.written)
        written = {id(memory) for memory in memories if memory.birth == 0}
        for memory in map(self.memory, results if written else ()):
            if memory.join and any(id(x) in written for x, _ in self._sources(memory)):
                return memory.join[0].site
        return None

    def blame_for_changes(self) -> Site | None:
        if not self._changed:
            return None
        outputs = [x.join[0].outputs[x.join[1]] for x in self._memory.values() if x.join]
        joined = {id(x) for output in outputs for x in self.objects_behind(output)}
        return self._blame([change for change in self._changed if id(change[0]) in joined])

    def blame_for_writes(self) -> Site | None:
        return self._blame(self.written)

    def _blame(self, writes: Sequence[tuple[Any, ...]]) -> Site | None:
        joined = [memory for memory in self._memory.values() if memory.join]
        if not joined or not writes:
            return None
        roots = {id(memory): self._roots(memory) for memory in self._memory.values()}
        for tensor, time, loops, *_ in writes:
            target = self.memory(tensor)
            for other in self._memory.values() if target.join else joined:
                if other is target or other.birth > time:
                    continue
                # In a loop, a read before the write is after the last trip's.
                since = next((start for start in loops if start > other.birth), time)
                if other.last_use > since and roots[id(target)] & roots[id(other)]:
                    return (target.join or other.join)[0].site  # type: ignore[index]
        return None

    def blame_for_layout(self, tensor: Tensor) -> Site | None:
        """A join's tensors are contiguous. Gives one that may have lost this tensor's strides."""
        todo, seen = [self.memory(tensor)], set()
        for memory in todo:
            if id(memory) in seen:
                continue
            seen.add(id(memory))
            todo += map(self.memory, memory.laid_out_by)
            join, i = memory.join or (None, 0)
            for path in join.paths if join else ():
                if join and (source := path[i]) is not None:
                    if not _compat.is_surely_contiguous(source):
                        return join.site
                    todo.append(self.memory(source))
        return None

    def may_share_memory(self, tensor: Tensor, others: Sequence[Tensor]) -> bool:
        """With an input, or with one of the others."""
        held = {id(x) for other in others for x, _ in self._sources(self.memory(other))}
        return any(x.birth == 0 or id(x) in held for x, _ in self._sources(self.memory(tensor)))

    # Lists that the caller gets. Their items are made as copies of the rows of one tensor.

    def is_copy_harmless(self, sample: Tensor, others: Sequence[Tensor]) -> bool:
        """Whether each item is a new tensor that no other item or result is, or depends on."""
        sources = {id(x): x for x, _ in self._sources(self.memory(sample))}.values()
        items = [(item, memory.trip_start) for memory in sources for item in memory.added]
        taken = {id(x) for other in others for x, _ in self._sources(self.memory(other))}
        for item, trip_start in {id(item): (item, start) for item, start in items}.values():
            for memory, is_earlier in self._sources(self.memory(item)):
                if is_earlier or memory.birth <= trip_start or id(memory) in taken:
                    return False
            taken.update(id(x) for x, _ in self._sources(self.memory(item)))
        if len({id(item) for item, _ in items}) < len(items):
            return False
        live = [item for item, _ in items if item.requires_grad]
        parents = [edge for item in live for edge in self.parents(edge_of(item))]
        reached = self._behind([*parents, *(edge_of(x) for x in others if x.requires_grad)])
        return not any(item.is_leaf or edge_of(item) in reached for item in live)

    def parents(self, edge: Edge) -> list[Edge]:
        """As autograd would have them in eager, where a join is only one of its sources."""
        node = edge[0]
        if (join := self.joins.get(node)) and join.paths:
            sources = [*(path[join.index_of(edge)] for path in join.paths), *join.also]
            return [edge_of(x) for x in sources if x is not None and x.requires_grad]
        return [] if node is None or isinstance(node, int) else _next_edges(node)

    def edges_behind(self, tensors: Sequence[Tensor]) -> set[Edge]:
        """Those that their gradients pass on some path."""
        return self._behind([edge_of(x) for x in tensors])

    def _behind(self, edges: list[Edge]) -> set[Edge]:
        found: set[Edge] = set()
        while edges:
            if (edge := edges.pop()) not in found:
                found.add(edge)
                edges += self.parents(edge)
        return found

    # Gradients

    def _bypassed(
        self,
        x: Tensor,
        ys: Sequence[Any],
        skips_first: bool,
        outer: Set[Edge] = frozenset(),
        on_the_way: Set[Edge] = frozenset(),
        searched: dict[Hashable, set[Edge]] | None = None,
    ) -> bool:
        """Whether, on some path, `ys` depend on the tensor that x is without going through x.

        `outer` is what they reach round the joins that x has come through. A chain of n branches
        has 2^n paths, so `searched` keeps the outer edges that each question has been asked with.
        """
        join = self.joins.get(x.grad_fn)
        if join is None or edge_of(x) in on_the_way:
            return False
        searched = {} if searched is None else searched
        question = edge_of(x), frozenset(edge_of(y) for y in ys if y is not None)
        if question in searched and outer <= searched[question]:
            return False
        outer = searched[question] = {*outer, *searched.get(question, ())}
        reached = _edges(ys, stop=x.grad_fn)
        live = [i for i, has_grad in enumerate(join.has_grad) if has_grad]
        index = live[x.output_nr]
        others = [i for n, i in enumerate(live) if i != index and (x.grad_fn, n) in reached]
        for path in join.paths[1 if skips_first and join.may_skip else 0 :]:
            source = path[index]
            if source is None or not source.requires_grad or source is x:
                continue
            ends = [path[i] for i in others]
            if edge_of(source) in reached | outer | _edges(ends, stop=x.grad_fn):
                return True
            if self._bypassed(
                source, ends, skips_first, reached | outer, {*on_the_way, edge_of(x)}, searched
            ):
                return True
        return False

    def blame_for_gradients(self) -> Site | None:
        for gradient in self.gradients if self.joins else ():
            for x, edge in gradient.targets():
                if self._bypassed(x, gradient.ys, skips_first=False):
                    return self.joins[x.grad_fn].site
                # The gradient would have to pass through earlier trips.
                for node, join in gradient.enclosing.items():
                    outputs = {(node, i) for i in range(sum(join.has_grad))}
                    is_behind = edge in _edges(itertools.chain(*join.paths))
                    is_inner = self.memory(x).birth > join.start or edge in outputs
                    if is_behind and not is_inner and outputs & _edges(gradient.ys):
                        return join.site
        return self._rewritten or next(
            filter(None, map(self._through_writes, self.gradients)), None
        )

    def _through_writes(self, gradient: _Gradient) -> Site | None:
        """A loop whose earlier trips the gradient would have to pass, by way of a buffer."""
        for site, start in gradient.regions:
            older = [edge for x, edge in gradient.targets() if self.memory(x).birth < start]
            is_loop = isinstance(site, ast.For | ast.While)
            reached = _edges(gradient.ys) if older and is_loop and self.written else set()
            carried = [
                write
                for write in (self.written if reached else ())
                if (site, start) in write.regions and self.memory(write.tensor).birth < start
            ]
            for write in carried:
                base = _compat.base_of(write.tensor)
                is_on_path = write.edge_before in reached and not base.is_leaf
                if is_on_path and _edges([base]).intersection(older):
                    return site
            # A write that gives no history, as an optimiser's, makes a carry of its target. The
            # gradient is then taken for this trip's value, which earlier work has not read.
            updated = {id(self.memory(write.tensor)) for write in carried}
            targets = history.edges_of(x for x in gradient.xs if id(self.memory(x)) in updated)
            nodes = history.nodes_between(history.edges_of(gradient.ys), targets) if targets else ()
            if any(_compat.time_of(node) < self._autograd_times[start] for node in nodes):
                return site
        return None

    def with_written_inputs(self, results: Sequence[Tensor]) -> list[Tensor]:
        """An input that a write has given a history is, to the caller, one more result."""
        written = (write.tensor for write in self.written if write.has_grad)
        bases = [_compat.base_of(x) for x in written if self.memory(x).birth == 0]
        return list({id(x): x for x in (*results, *bases) if x.requires_grad}.values())

    def blame_for_results(self, results: Sequence[Tensor], skips_first: bool) -> Site | None:
        """The caller may take the gradient of one result with respect to another.

        `skips_first` leaves out the path on which a loop makes no trip.
        """
        for x in results:
            others = [y for y in results if y is not x]
            if others and self._bypassed(x, others, skips_first):
                return self.joins[x.grad_fn].site
        return None

    def blame_for_rewrites(self, x: Tensor, ys: Sequence[Tensor]) -> Site | None:
        """A region whose last write to x, which is older, decides what of `ys` depends on x.

        In eager, x keeps its history on a path that does not write, and reads in the region that
        follow the write see its new one. To us, x after the region is a new tensor.
        """
        memory = self.memory(x)
        writes = [write for write in self.written if self.memory(write.tensor) is memory]
        # A later write under no_grad leaves x the history that this one gave it.
        last = max((i for i, write in enumerate(writes) if write.has_grad), default=0)
        regions = [x for write in writes[last:] for x in write.regions if x not in self.regions]
        around = [site for site, start in regions if start > memory.birth]
        if not around or x.grad_fn is None:
            return None
        if any(self._is_early_view_of(y, x, writes[-1].time) for y in ys):
            return around[0]
        others = [y for y in ys if self.memory(y) is not memory]
        earlier = {write.edge_before for write in writes if write.edge_before}
        if earlier & _edges(others, stop=x.grad_fn):
            return around[0]
        users = history.edges_behind(history.edges_of(others)).get(history.edge_of(x), ())
        inside = (node for node in users if _compat.time_of(node) < self.ends[around[0]])
        return around[0] if any(inside) else None

    def _is_early_view_of(self, tensor: Tensor, view: Tensor, time: int) -> bool:
        """A write at `time` then cuts the edge between them, as both get new ones to the base."""
        while (taken := self._views.get(id(tensor))) and taken.parent is not view:
            tensor = taken.parent
        return taken is not None and taken.time < time and id(view) in self._views

    def regions_round_every_write(self) -> Iterator[Site]:
        """Those that decide whether an input's history changes. A run always changes it."""
        firsts: dict[int, list[tuple[Site, int]]] = {}
        for write in self.written:
            memory = self.memory(write.tensor)
            is_first = id(memory) not in firsts or not write.regions
            if memory.had_history and write.has_grad and is_first:
                firsts[id(memory)] = write.regions
        return (site for regions in firsts.values() for site, _ in regions)

    def is_read_before_a_hidden_write(self, x: Tensor, ys: Sequence[Tensor]) -> bool:
        """Whether `ys` depend on x as it was before a write that has left it its history."""
        memory = self.memory(x)
        times = [w.autograd_time for w in self.written if self.memory(w.tensor) is memory]
        if not times or x.grad_fn is None:
            return False
        users = history.edges_behind(history.edges_of(ys)).get(history.edge_of(x), ())
        return any(_compat.time_of(node) < times[-1] for node in set(users) - self.deferred)
