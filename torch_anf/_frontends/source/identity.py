"""A join makes a new tensor where eager has one of the old ones. This finds where that shows.

It shows if one of them is written and the other is then read, and if a gradient is asked for the
new tensor while another path leads to the old one. The site that made the join is then to blame.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Location
from torch_anf._capture.operators import Operator, tensors_in
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import Value
from torch_anf._frontends.source.values import Site

Edge = tuple[Any, int]  # An autograd node, and which of its outputs.


@dataclass(eq=False)
class Join:
    """The tensors that stand for a region's results, or for its parameters."""

    site: Site
    outputs: list[Tensor]
    has_grad: list[bool]
    paths: list[Sequence[Tensor | None]]  # For each path, what each output is on it.
    start: int = 0  # For parameters and a loop's results: when the region began.
    is_open: bool = False  # Of parameters, while their region is being recorded.


class Joined(torch.autograd.Function):
    """Fakes that depend on all of the sources, at every order."""

    @staticmethod
    def forward(ctx: Any, blanks: Sequence[Tensor], *sources: Tensor) -> Any:
        ctx.sources = sources
        ctx.set_materialize_grads(False)
        return tuple(blank.new_empty(blank.shape) for blank in blanks)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        given = [dout for dout in douts if dout is not None]
        return None, *Joined.apply(ctx.sources, *given, *ctx.sources)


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
            todo += [
                (id(x.variable) if hasattr(x, "variable") else x, n)
                for x, n in edge[0].next_functions
            ]
    return edges


@dataclass
class _Memory:
    tensor: Tensor  # Held, so that no other storage takes its id.
    birth: int
    last_use: float = 0
    join: tuple[Join, int] | None = None


@dataclass
class _Gradient:
    ys: Sequence[Tensor]
    xs: Sequence[Tensor]
    enclosing: list[Join] = field(default_factory=list)


class JoiningRecorder(Recorder):
    """Also notes when each storage is made, read and written."""

    def __init__(self, name: str, location: Location, clock: Iterator[int]) -> None:
        super().__init__(name, location)
        self.clock = clock
        self.loop_starts: list[int] = []
        self.joins: dict[Any, Join] = {}  # By autograd node.
        self.written: list[tuple[Tensor, int, list[int]]] = []
        # The backward or hook that is being recorded, and autograd's time at its start.
        self.rule: tuple[Site, int] | None = None
        self.gradients: list[_Gradient] = []
        self._memory: dict[int, _Memory] = {}
        self.draw: Callable[[Operator, Sequence[Any]], Any] | None = None  # From a generator.

    def call(self, op: Operator, args: Sequence[Any]) -> Any:
        if self.draw and op.is_random and any(isinstance(x, torch.Generator) for x in args):
            return self.draw(op, args)
        return super().call(op, args)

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
        result = super().call_as_is(op, args, has_grad)
        for tensor in tensors_in([args[i] for i in op.written if i < len(args)]):
            self.written.append((tensor, next(self.clock), list(self.loop_starts)))
        return result

    def is_written(self, value: Value) -> bool:
        return value in self._storages and self.writes_to(value) > 0

    def may_be_written_since(self, tensor: Tensor, count: int) -> bool:
        """After the first `count` writes. Any two inputs may overlap."""
        memory, later = self.memory(tensor), [self.memory(x) for x, _, _ in self.written[count:]]
        return any(x is memory or x.birth == memory.birth == 0 for x in later)

    def add_lazy_input(self, value: Value, real: Tensor, geometry: Sequence[Any]) -> Tensor:
        """An input may be found at any time, but it has been there all along."""
        with self.at_root():
            fake = self.fake_input(value, real, geometry)
        if _compat.has_symbols(fake):
            _compat.stop_caching_results(fake)
        memory = self.memory(fake)
        memory.birth, memory.last_use = 0, float("inf")
        return fake

    def add_join(self, join: Join) -> None:
        for i, output in enumerate(join.outputs):
            self.memory(output).join = join, i
            if output.requires_grad:
                self.joins[output.grad_fn] = join

    def join_behind(self, tensor: Tensor) -> Site | None:
        """A site after which a tensor may need a gradient on only some paths."""
        if self.rule and tensor.grad_fn and _compat.time_of(tensor.grad_fn) >= self.rule[1]:
            return self.rule[0]  # It needs one only under create_graph.
        for node, _ in _edges([tensor]) if self.joins else ():
            join = self.joins.get(node)
            sources = [x for path in join.paths for x in path] if join else []
            if join and any(
                x is not None and not x.requires_grad
                for x, flag in zip(sources, itertools.cycle(join.has_grad))
                if flag
            ):
                return join.site
        return None

    def note_gradient(self, ys: Sequence[Tensor], xs: Sequence[Tensor]) -> bool:
        """Says whether a branch or loop lies behind `ys`."""
        enclosing = [join for join in self.joins.values() if join.is_open]
        self.gradients.append(_Gradient(ys, xs, enclosing))
        return bool(self.joins) and any(node in self.joins for node, _ in _edges(ys))

    # Writes

    def _roots(self, memory: _Memory) -> set[tuple[int, bool]]:
        """The storages that this may be, each with whether it is from an earlier trip."""
        roots: set[tuple[int, bool]] = set()
        todo = [(memory, False)]
        while todo:
            memory, is_earlier = todo.pop()
            if (id(memory), is_earlier) not in roots:
                roots.add((id(memory), is_earlier))
                join, i = memory.join or (None, 0)
                for path in join.paths if join else ():
                    if join and (source := path[i]) is not None:
                        inner = self.memory(source)
                        todo.append((inner, is_earlier or 0 < join.start < inner.birth))
        return roots

    def join_between(self, a: Tensor, b: Tensor) -> Site | None:
        """The site that decides whether these are one tensor, if there is one."""
        first, second = self.memory(a), self.memory(b)
        join = first.join or second.join
        return join[0].site if join and self._roots(first) & self._roots(second) else None

    def blame_for_writes(self) -> Site | None:
        joined = [memory for memory in self._memory.values() if memory.join]
        if not joined or not self.written:
            return None
        roots = {id(memory): self._roots(memory) for memory in self._memory.values()}
        for tensor, time, loops in self.written:
            target = self.memory(tensor)
            for other in self._memory.values() if target.join else joined:
                if other is target or other.birth > time:
                    continue
                # In a loop, a read before the write is after the last trip's.
                since = next((start for start in loops if start > other.birth), time)
                if other.last_use > since and roots[id(target)] & roots[id(other)]:
                    return (target.join or other.join)[0].site  # type: ignore[index]
        return None

    # Gradients

    def _bypassed(self, x: Tensor, ys: Sequence[Any], skips_first: bool, depth: int = 0) -> bool:
        """Whether, on some path, `ys` depend on the tensor that x is without going through x."""
        join = self.joins.get(x.grad_fn)
        if join is None or depth > len(self.joins):
            return False
        reached = _edges(ys, stop=x.grad_fn)
        live = [i for i, has_grad in enumerate(join.has_grad) if has_grad]
        index = live[x.output_nr]
        others = [i for n, i in enumerate(live) if i != index and (x.grad_fn, n) in reached]
        for path in join.paths[1 if skips_first and join.start else 0 :]:
            source = path[index]
            if source is None or not source.requires_grad or source.grad_fn is x.grad_fn:
                continue
            ends = [path[i] for i in others]
            if edge_of(source) in reached | _edges(ends, stop=x.grad_fn):
                return True
            if self._bypassed(source, ends, skips_first, depth + 1):
                return True
        return False

    def blame_for_gradients(self) -> Site | None:
        for gradient in self.gradients if self.joins else ():
            for x in gradient.xs:
                if self._bypassed(x, gradient.ys, skips_first=False):
                    return self.joins[x.grad_fn].site
                # The gradient would have to pass through earlier trips.
                for join in gradient.enclosing:
                    outputs = {edge_of(y) for y in join.outputs if y.requires_grad}
                    is_behind = edge_of(x) in _edges(itertools.chain(*join.paths))
                    is_inner = self.memory(x).birth > join.start or edge_of(x) in outputs
                    if is_behind and not is_inner and outputs & _edges(gradient.ys):
                        return join.site
        return None

    def blame_for_results(self, results: Sequence[Tensor]) -> Site | None:
        """The caller may take the gradient of one result with respect to another."""
        for x in results:
            others = [y for y in results if y is not x]
            if others and self._bypassed(x, others, skips_first=True):
                return self.joins[x.grad_fn].site
        return None
