"""Gradients taken inside a graph: torch.autograd.grad, torch.func.grad and torch.func.vjp.

Native autograd runs on the fakes only to say which gradients are None and which have a history.
The values come from the IR's `grad`.
"""

import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.batches import Batches
from torch_anf._capture.columns import ColumnGradients
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.operators import type_of
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import Value, map_operands

_GRAD_SIGNATURE = inspect.signature(torch.autograd.grad)


@dataclass
class Request:
    """The arguments of one gradient, as fakes."""

    ys: Sequence[Tensor]
    xs: Sequence[Tensor]
    douts: Sequence[Tensor | None]
    create_graph: bool
    allow_unused: bool
    shows_none: bool = False  # Otherwise a missing gradient is an error, or becomes zeros.


class Path(enum.IntEnum):
    NONE = 0
    PLAIN = 1
    THROUGH_PYTHON = 2  # It may pass a hook or a Function of the user's.


@dataclass
class InnerGradient:
    """A gradient with respect to inputs, whose callers may have connected or hooked them."""

    targets: list[int]  # Positions of the inputs that it is taken with respect to.
    sources: list[int]  # Positions of the inputs that the differentiated tensors depend on.
    location: Location

    def outside_paths(self, args: Sequence[Any]) -> tuple[Path, ...]:
        """For each target, how its gradient goes on outside the graph."""
        sources = [args[i] for i in self.sources]
        earlier = history.edges_behind(history.parents_of(sources))
        paths = []
        for position in self.targets:
            target = args[position]
            is_watched = _compat.has_hooks(target) or target.retains_grad
            if (
                history.edge_of(target) in earlier
                or any(args[i] is target for i in self.sources if i != position)
                or (is_watched and position in self.sources)
            ):
                nodes = [*(x.grad_fn for x in sources), *(node for node, _ in earlier)]
                is_hooked = any(map(_compat.has_hooks, [target, *sources]))
                runs_python = is_hooked or any(map(_compat.is_user_function, nodes))
                paths.append(Path.THROUGH_PYTHON if runs_python else Path.PLAIN)
            else:
                paths.append(Path.NONE)
        return tuple(paths)


@dataclass
class _Level:
    """One torch.func.grad or vjp."""

    outer_has_grad: bool
    leaves: set[int] = field(default_factory=set)


class Gradients:
    def __init__(self, recorder: Recorder, batches: Batches) -> None:
        self._batches = batches
        # Gives the values of run-time bools, which say whether gradients are there.
        self.decide: Callable[[list[Value]], list[bool]] = lambda flags: [True] * len(flags)
        # A front end that can call PyTorch's engine takes over from here.
        self.take: Callable[[Request], list[Tensor | None]] = self._take_in_graph
        self.recorder = recorder
        # For each `grad` in the IR, the edges that its ys and its xs had at the time.
        self.taken: dict[Value, tuple[Request, list[history.Edge], list[history.Edge]]] = {}
        self.writes_before: dict[Value, int] = {}  # And how many writes had been recorded.
        self.with_respect_to_inputs: list[InnerGradient] = []
        self._levels: list[_Level] = []
        self._ended: list[_Level] = []
        self._columns = ColumnGradients()

    def grad(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        """torch.autograd.grad."""
        given = _GRAD_SIGNATURE.bind(*args, **kwargs).arguments
        if isinstance(given["inputs"], dict):
            raise Unsupported("autograd.grad with a dict of inputs")
        ys, xs = _compat.tree_leaves(given["outputs"]), _compat.tree_leaves(given["inputs"])
        douts = given.get("grad_outputs")
        douts = [None] * len(ys) if douts is None else _compat.tree_leaves(douts)
        create_graph, zeros = given.get("create_graph", False), given.get("materialize_grads")
        allow_unused = bool(given.get("allow_unused") or zeros)
        shows_none = allow_unused and not zeros
        take = self._for_each_dout if given.get("is_grads_batched") else self._grad
        found = take(Request(ys, xs, douts, create_graph, allow_unused, shows_none))
        if not zeros:
            return tuple(found)
        return tuple(
            torch.zeros_like(x, requires_grad=create_graph) if g is None else g
            for g, x in zip(found, xs)
        )

    def _for_each_dout(self, request: Request) -> list[Tensor | None]:
        batches = self._batches
        given = [dout for dout in request.douts if dout is not None]
        if len(given) < len(request.douts):
            raise Unsupported("is_grads_batched with a grad_output that is None")
        batches.enter(given[0].shape[0], "error")
        found = self._grad(replace(request, douts=[batches.sample(dout, 0) for dout in given]))
        with torch.enable_grad():
            found = [None if x is None else batches.batch(x, 0) for x in found]
        batches.exit()
        return found

    def _grad(self, request: Request) -> list[Tensor | None]:
        recorder = self.recorder
        if any(map(_compat.has_hooks, request.xs)):
            # Whether eager's answer has passed the hook depends on what else is asked for.
            raise Unsupported("autograd.grad for a tensor that has a hook")
        if recorder.trace is not recorder.root and not recorder.trace.is_body:
            if not set(map(recorder.operand, request.xs)) <= set(recorder.trace.calls):
                raise Unsupported("autograd.grad in a backward, through a graph of its forward")
            return self.in_graph(request)
        return self.take(request)

    def _take_in_graph(self, request: Request) -> list[Tensor | None]:
        if (gradient := self.for_inputs(request)).targets:
            self.with_respect_to_inputs.append(gradient)
        return self.in_graph(request)

    def for_inputs(self, request: Request) -> InnerGradient:
        recorder = self.recorder
        wanted = set(map(id, request.xs))
        targets = [i for i, given in enumerate(recorder.inputs) if id(given) in wanted]
        leaves = history.leaves_behind(request.ys) if targets else {}
        sources = sorted(recorder.leaves[leaf] for leaf in leaves if leaf in recorder.leaves)
        return InnerGradient(targets, sources, recorder.location)

    def emit(self, request: Request) -> Value:
        """The IR's `grad`, whose results are yet to be read."""
        with torch.enable_grad():
            douts = [d if d is None else d.to(y.dtype) for d, y in zip(request.douts, request.ys)]
        operands = map_operands(self.recorder.operand, [request.ys, request.xs, douts])
        return self.recorder.emit("grad", operands)

    def in_graph(self, request: Request) -> list[Tensor | None]:
        """The part of a gradient whose path lies inside the graph."""
        recorder, ys, xs = self.recorder, request.ys, request.xs
        may_vary = recorder.note_gradient(ys, xs) and request.shows_none

        def on_fakes() -> Sequence[Tensor | None]:
            with recorder.paused():
                return torch.autograd.grad(
                    ys, xs, request.douts, True, request.create_graph, True, request.allow_unused
                )

        shapes = _compat.shapes_of(ys[0]) if ys else None
        fakes = self._columns.fakes(
            recorder.trace,
            ys,
            xs,
            request.douts,
            (request.create_graph, request.allow_unused),
            lambda: recorder.assumptions.run_unrecorded(on_fakes, shapes),
        )
        grads = self.emit(request)
        self.taken[grads] = request, history.edges_of(ys), history.edges_of(xs)
        self.writes_before[grads] = recorder.write_count
        results: list[Tensor | None] = []
        doubtful = [i for i, fake in enumerate(fakes) if may_vary and fake is not None]
        flags = self.decide([recorder.emit("present", [grads, i], bool) for i in doubtful])
        absent = {i for i, is_present in zip(doubtful, flags) if not is_present}
        for index, fake in enumerate(fakes):
            if fake is None or index in absent:
                results.append(None)
                continue
            value = recorder.emit("getitem", [grads, index])
            if not (has_history := request.create_graph and fake.requires_grad):
                value = recorder.emit(recorder.no_grad, [value])
            with recorder.paused(), torch.set_grad_enabled(has_history):
                result = fake.clone(memory_format=torch.contiguous_format)
            # Later views are recorded for one layout, and our gradient's need not be eager's.
            copy = recorder.emit("clone", [value, torch.contiguous_format], type_of(result))
            recorder.bind(result, copy)
            results.append(result)
        return results

    # torch.func, as plain autograd on fresh aliases whose own history ends with the transform

    def enter_transform(self) -> int:
        self._levels.append(_Level(torch.is_grad_enabled()))
        return len(self._levels)

    def exit_transform(self) -> int:
        self._ended.append(self._levels.pop())
        return len(self._levels) + 1

    def wrap(self, tensor: Tensor, level: int) -> Tensor:
        with torch.enable_grad():
            alias: Tensor = _compat.aten.alias(tensor)
        return alias

    def watch(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            self._levels[-1].leaves.add(id(tensor))
        return tensor.requires_grad_()

    def unwrap(self, tensor: Tensor, level: int, is_differentiated: bool = True) -> Tensor:
        ending = self._levels[-1]
        if not ending.outer_has_grad:
            return self.recorder.without_history(tensor)
        # A fresh identity: the pullback still differentiates the wrapped tensor.
        if is_differentiated or _compat.is_view(tensor):
            tensor = self.wrap(tensor, level)
        return self._without_ended_history(tensor, [*self._ended, ending])

    def transform_grad(
        self,
        ys: Sequence[Tensor],
        xs: Sequence[Tensor],
        douts: Sequence[Tensor | None] | None = None,
        retain_graph: bool = False,
        create_graph: bool = True,
    ) -> tuple[Tensor, ...]:
        if douts is not None and create_graph and not all(e.outer_has_grad for e in self._ended):
            raise Unsupported("a pullback from under no_grad that is called outside it")
        live = [(y, d) for y, d in zip(ys, douts or [None] * len(ys)) if y.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(xs)
        if live:
            ys, douts = zip(*live)
            found = self._grad(Request(ys, xs, douts, create_graph, allow_unused=True))
        return tuple(
            torch.zeros_like(x) if g is None else self._without_ended_history(g, self._ended)
            for g, x in zip(found, xs)
        )

    def _without_ended_history(self, tensor: Tensor, levels: list[_Level]) -> Tensor:
        lasting = set(history.leaves_behind([tensor])).difference(*(e.leaves for e in levels))
        if tensor.requires_grad and not lasting:
            return self.recorder.without_history(tensor)
        return tensor
