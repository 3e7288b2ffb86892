"""Questions about autograd's graph, of fake tensors or of real ones."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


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


class _Leaf:
    """Stands for a leaf's node, which PyTorch makes only when it is needed."""

    next_functions = ()

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Leaf) and other.tensor is self.tensor


Edge = tuple[Any, int]  # An autograd node, and which of its outputs.


def edge_of(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (_Leaf(tensor), 0)


def edges_of(tensors: Iterable[Tensor]) -> list[Edge]:
    return [edge_of(tensor) for tensor in tensors if tensor.requires_grad]


def _parents(node: Any) -> list[Edge]:
    return [
        (_Leaf(parent.variable) if type(parent).__name__ == "AccumulateGrad" else parent, number)
        for parent, number in node.next_functions
        if parent is not None
    ]


def parents_of(tensors: Iterable[Tensor]) -> list[Edge]:
    """The edges of what these tensors were computed from."""
    return [edge for tensor in tensors if tensor.grad_fn for edge in _parents(tensor.grad_fn)]


def edges_behind(start: Iterable[Edge], stops: Container[Any] = ()) -> dict[Edge, list[Any]]:
    """Every edge that a gradient passes from these on, with the nodes that send it there.

    It is not followed through the nodes in `stops`.
    """
    senders: dict[Edge, list[Any]] = defaultdict(list, {edge: [] for edge in start})
    todo = list(seen := {node: None for node, _ in senders})
    while todo:
        node = todo.pop()
        for edge in () if node in stops else _parents(node):
            senders[edge].append(node)
            if edge[0] not in seen:
                seen[edge[0]] = None
                todo.append(edge[0])
    return dict(senders)


def nearest_nodes(tensors: Iterable[Tensor], is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The first such node on each path that these tensors' gradients take."""
    nodes = list(seen := {tensor.grad_fn: None for tensor in tensors if tensor.grad_fn})
    for node in nodes:
        for parent, _ in () if is_wanted(node) else _parents(node):
            if parent not in seen:
                seen[parent] = None
                nodes.append(parent)
    return list(filter(is_wanted, nodes))


def leaves_among(edges: Iterable[Edge]) -> dict[int, Tensor]:
    """By their ids."""
    return {id(node.tensor): node.tensor for node, _ in edges if isinstance(node, _Leaf)}


def leaves_behind(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """The leaves that these tensors' gradients would reach, by their ids."""
    return leaves_among(edges_behind(edges_of(tensors)))


def nodes_between(ys: Iterable[Edge], xs: Iterable[Edge]) -> set[Any]:
    """The nodes that run when the gradient of `ys` is taken with respect to `xs`."""
    senders = edges_behind(ys)
    senders_to_node: dict[Any, list[Any]] = defaultdict(list)
    for (node, _), nodes in senders.items():
        senders_to_node[node] += nodes
    todo = [node for edge in xs for node in senders.get(edge, ())]
    between = set()
    while todo:
        if (node := todo.pop()) not in between:
            between.add(node)
            todo += senders_to_node[node]
    return between
