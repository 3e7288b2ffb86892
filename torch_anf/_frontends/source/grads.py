"""The `.grad` of each leaf, which is state that a program reads and writes.

An input's is fetched like any attribute, and is set after the run. In between it lives in a cell of
the heap, so a staged loop carries it as it would a variable.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_anf import _C
from torch_anf._capture import history
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.addresses import Identities
from torch_anf._frontends.source.guarded_inputs import GuardedInputs
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import Fetched


class Grads:
    def __init__(self, m: State, outside: GuardedInputs, identities: Identities) -> None:
        self._m = m
        self._outside = outside
        self._identities = identities
        self._cells: dict[int, tuple[Tensor, list[Any]]] = {}  # By the id of the leaf.
        self.freed: set[history.Edge] = set()  # Those whose graph a backward() has freed.

    def get(self, leaf: Tensor) -> Tensor | None:
        grad: Tensor | None = self._cell(leaf)[0]
        return grad

    def set(self, leaf: Tensor, grad: Any) -> None:
        cell = self._cell(leaf)
        if grad is not None and not self._suits(grad, leaf):
            raise Unsupported("a grad that is not a tensor of its leaf's dtype and sizes")
        self._m.heap.touch(cell)[0] = grad

    def _suits(self, grad: Any, leaf: Tensor) -> bool:
        if not isinstance(grad, Tensor) or grad is leaf:
            return False
        self._outside.pin_sizes(grad)
        self._outside.pin_sizes(leaf)
        return (grad.dtype, grad.device, grad.shape) == (leaf.dtype, leaf.device, leaf.shape)

    def _cell(self, leaf: Tensor) -> list[Any]:
        recorder = self._m.recorder
        if recorder.rule or not (recorder.trace is recorder.root or recorder.trace.is_body):
            raise Unsupported("a tensor's grad in a backward or hook")  # That runs later.
        if id(leaf) not in self._cells:
            self._cells[id(leaf)] = leaf, self._new_cell(leaf)
        return self._cells[id(leaf)][1]

    def _new_cell(self, leaf: Tensor) -> Any:
        recorder, heap = self._m.recorder, self._m.heap
        join = recorder.memory(leaf).join
        if join and join[0].outputs[join[1]] is leaf:  # Only a run knows which tensor it is.
            raise self._m.hints.unstage(join[0].site)
        if not leaf.is_leaf:
            raise Unsupported("the grad of a tensor that is no leaf")
        if given := self._outside.input_for(leaf):
            self._identities.note(leaf)
            return heap.born([self._outside.grad_of(given)], is_old=True)
        return heap.born([None], is_old=recorder.operand(leaf) not in recorder.trace.calls)

    def writes(self) -> list[tuple[Any, ...]]:
        """To inputs, each as a function and its arguments."""
        leaves, grads = [], []
        for leaf, cell in self._cells.values():
            given = self._outside.input_for(leaf)
            if given and cell[0] is not self._outside.grad_of(given):
                leaves.append(Fetched(given.slot))
                grads.append(cell[0])
        return [(_C.set_grads, tuple(leaves), tuple(grads))] if leaves else []

    def writes_to_new_leaves(self, results: Sequence[Any]) -> list[tuple[Any, ...]]:
        """For those that the caller gets. Nobody can read the grads of the rest."""
        held = set(map(id, results))
        return [
            (_C.set_grads, (leaf,), (grad,))
            for leaf, (grad,) in self._cells.values()
            if grad is not None and id(leaf) in held and not self._outside.input_for(leaf)
        ]

    def is_freed(self, tensor: Tensor) -> bool:
        """Whether every gradient from it to a leaf would pass a graph that has been freed."""
        if not self.freed or tensor.grad_fn is None or self._m.recorder.memory(tensor).birth == 0:
            return False
        nodes = {node for node, _ in self.freed}
        reached = history.edges_behind([history.edge_of(tensor)], stops=nodes)
        is_stopped = all(edge in self.freed for edge in reached if edge[0] in nodes)
        return is_stopped and not history.leaves_among(reached)
