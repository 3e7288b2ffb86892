"""Runs native autograd on the fakes once for all the columns of a tensor.

A Laplacian takes the gradient of `slope[:, i].sum()` for each i. The fakes of those gradients have
the same types and depend on the same tensors, and making them is most of the time of recording.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_anf._capture import history
from torch_anf._capture.trace import CONTROL, Trace, Value, is_ordered

Fakes = Sequence[Tensor | None]

# These save no tensor, so they add nothing to a gradient's history.
_PICKING_NODES = {
    "SelectBackward0",
    "SliceBackward0",
    "UnbindBackward0",
    "SumBackward0",
    "SumBackward1",
}


def _fits(dout: Tensor | None, y: Tensor) -> bool:
    """Whether autograd would surely take it. Sizes are compared as text, which assumes nothing."""
    if dout is None:
        return y.dim() == 0 and y.is_floating_point()
    return not dout.requires_grad and (dout.dtype, str(dout.shape)) == (y.dtype, str(y.shape))


def _whole_of(y: Tensor, targets: list[history.Edge]) -> history.Edge:
    """The edge of the tensor that y is a part of, or a sum of parts of."""
    edge, stops = history.edge_of(y), [node for node, _ in targets]
    while type(edge[0]).__name__ in _PICKING_NODES and edge[0] not in stops:
        edge = edge[0].next_functions[0]
    return edge


@dataclass
class _Kept:
    key: Any
    fakes: Fakes
    position: int  # Of the last call that had been recorded.
    call: Value

    def still_holds(self, trace: Trace) -> bool:
        """After a write, autograd may have an error to raise. A hook may add to the history."""
        since = trace.calls[self.position :]
        return (
            since[:1] == [self.call]
            and not any(call.op in CONTROL or is_ordered(call.op) for call in since[1:])
            and all(call.op != "with_rule" for call in trace.calls)
        )


class ColumnGradients:
    def __init__(self) -> None:
        self._kept: _Kept | None = None

    def fakes(
        self,
        trace: Trace,
        ys: Sequence[Tensor],
        xs: Sequence[Tensor],
        douts: Sequence[Tensor | None],
        options: Any,
        run_autograd: Callable[[], Fakes],
    ) -> Fakes:
        """The caller must copy them, since another gradient may be given the same ones."""
        if len(ys) != 1 or len(douts) != 1 or not trace.calls:
            return run_autograd()
        (y,), (dout,), targets = ys, douts, history.edges_of(xs)
        if len(targets) < len(xs) or not (y.requires_grad and _fits(dout, y)):
            return run_autograd()
        flags = [leaf.requires_grad for leaf in history.leaves_behind(ys).values()]
        key, kept = (_whole_of(y, targets), targets, flags, options), self._kept
        if kept and kept.key == key and kept.still_holds(trace):
            fakes = kept.fakes
        else:
            fakes = run_autograd()
        self._kept = _Kept(key, fakes, len(trace.calls) - 1, trace.calls[-1])
        return fakes
