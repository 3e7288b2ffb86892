"""Writes through `.data`, which eager allows even to a tensor that it has saved for backward.

Its gradient then sees the new value. In the IR a write makes a new value and leaves the old one, so
such a write is left to Python.
"""

from collections.abc import Sequence

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.fallback import Reporter, Unsupported
from torch_anf._frontends.source.machine import Machine

_CONSTRUCT = "a write through `.data` to what backward reads"


def has_refused_write(m: Machine, reporter: Reporter) -> bool:
    """For a part of a program, which cannot see what the parts before it have saved."""
    return any((_CONSTRUCT, location) in reporter.warned for location in m.data_reads.values())


def check(m: Machine, results: Sequence[Tensor]) -> None:
    """Refuses one that comes between a node's saving and a gradient that passes that node."""
    writes = [x for x in m.recorder.written if _compat.storage_id(x.tensor) in m.data_reads]
    if not writes:
        return
    gradients = [(history.edges_of(results), float("inf"))]
    gradients += [(ys, call.time) for call, (_, ys, _) in m.runner.gradients.taken.items()]
    for edges, end in gradients:
        nodes = {node for node, _ in history.edges_behind(edges)}
        saved = [(node, x) for node in nodes for x in _compat.saved_by(node)]
        for node, tensor in saved:
            storage, start = _compat.storage_id(tensor), _compat.time_of(node)
            for write in writes:
                # In a loop, the next trip's write comes after all of this one.
                is_between = start < write.autograd_time <= end or (
                    write.loop_starts and end == float("inf")
                )
                if is_between and _compat.storage_id(write.tensor) == storage:
                    refusal = Unsupported(_CONSTRUCT)
                    refusal.location = m.data_reads[storage]
                    raise refusal
