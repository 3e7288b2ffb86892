"""What torch.export sees of compiled code.

The original Python, where that is all it needs. But export can follow neither `autograd.grad` nor
a branch or loop on data. Such code is recorded, its gradients are expanded, and the tracer watches
the resulting operators run.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._capture.compiler import recording_lock
from torch_anf._capture.fallback import Location, Reporter, Unsupported, UnsupportedError
from torch_anf._capture.listing import Listing
from torch_anf._capture.trace import CONTROL
from torch_anf._frontends.source import linking, switches
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.interpreter import Interpreter
from torch_anf._frontends.source.recording import Recording, call_root, record
from torch_anf._frontends.source.traced_inputs import TracedInputs

Root = tuple[Callable[..., Any], Any, Any]  # A function, its arguments and its keywords.


class _Exporter(Interpreter):
    reads = TracedInputs
    keeps_histories = False
    outside: TracedInputs


def _no_probe(*_: Any) -> Any:
    raise Unsupported("code whose form depends on a tensor's values, for export")


def _record(name: str, location: Location, root: Root, keeps_flags: bool) -> Recording:
    with recording_lock, _compat.outside_export(keeps_flags), switches.staging("unknown"):
        return record(
            lambda hints: _Exporter(name, location, root, hints, {}, _no_probe), call_root
        )


def _uses(recording: Recording, *operations: str) -> bool:
    traces = recording.m.recorder.root.all_traces()
    return any(call.op in operations for trace in traces for call in trace.calls)


@contextlib.contextmanager
def _buffers_assigned_in_sight(objects: Sequence[Any]) -> Iterator[None]:
    """Export learns that a buffer is replaced from `setattr`, which our writes don't go through."""
    modules = [x for x in objects if isinstance(x, torch.nn.Module)]
    before = [dict(module.named_buffers(recurse=False)) for module in modules]
    yield
    for module, old in zip(modules, before):
        for name, buffer in [*module.named_buffers(recurse=False)]:
            if buffer is not old.get(name):
                setattr(module, name, buffer)


def _prepare(name: str, location: Location, root: Root) -> Callable[[], Any] | None:
    """What runs in the original's place, if anything must. Raises UnsupportedError."""
    recording, reporter = _record(name, location, root, keeps_flags=False), Reporter(strict=True)
    if not _uses(recording, "grad") and _uses(recording, *CONTROL):
        # Libraries often leave out a test on data when they are being exported.
        recording = _record(name, location, root, keeps_flags=True)
    if recording.is_doubtful:  # The mistake may be the program's, and then Python will say so.
        return None
    if recording.refusal:
        reporter.report(*recording.refusal)
    if not _uses(recording, "grad", *CONTROL):
        return None

    m, template = recording.m, recording.finished[1]
    assert isinstance(m, _Exporter)
    reals, engine = m.outside.reals, Engine.of(m)
    for call in m.recorder.root.calls:
        if call.step:
            reporter.report(
                "code that needs autograd as it runs, for export", call.location or location
            )
    for gradient, _ in engine.assumed:
        traced: Any = {
            i: reals[engine.input_at(i).slot] for i in gradient.targets + gradient.sources
        }
        if any(gradient.outside_paths(traced)):
            reporter.report(
                "autograd.grad through work from before the call, for export", gradient.location
            )
    with _compat.outside_export(keeps_flags=False):
        trace = dataclasses.replace(m.recorder.root, results=template.operands)
        found, inputs = linking.expand(m, trace, reporter, location)
    if not m.outside.guards.hold_in_export():
        reporter.report("these sizes for export", location)

    def run() -> Any:
        results = Listing(*found).run([reals[x.slot] for x in inputs] + m.recorder.constants)
        result, writes, effects = template.make(results, [reals[i] for i in m.wanted_slots])
        with _buffers_assigned_in_sight(reals):
            linking.carry_out([*writes, *effects])
        return result

    return run


def _sizes_that_vary(root: Root) -> int:
    tensors = [x for x in _compat.tree_leaves(root[1:]) if isinstance(x, torch.Tensor)]
    sizes: list[Any] = [n for x in tensors for n in x.shape if isinstance(n, torch.SymInt)]
    return sum(not size.node.expr.is_number for size in sizes)


def call(name: str, location: Location, reporter: Reporter, root: Root) -> Any:
    function, args, kwargs = root
    try:
        program = _prepare(name, location, root)
    except UnsupportedError as error:
        obstacle = error
    else:
        return program() if program else function(*args, **kwargs)

    # Export may manage the original all the same. If not, our reason has the user's line.
    varying = _sizes_that_vary(root)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        raise obstacle from error
    if reporter.strict and _sizes_that_vary(root) < varying:
        raise obstacle
    return result
