"""Calls that are made under a torch.func transform, or with dual tensors.

The program is recorded as any transform would need it: each floating input is taken to have a
gradient and a tangent. _capture/transformed.py then gives each transform its own form of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch_anf import _C, _compat
from torch_anf._capture.enclosures import Enclosure
from torch_anf._capture.fallback import Location, Refusal, Reporter, Unsupported
from torch_anf._capture.host import Host
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import Trace, is_own
from torch_anf._capture.transformed import Program, substituted
from torch_anf._frontends.source import linking
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.linking import Refused, Variant
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.recording import Recording, call_root
from torch_anf._frontends.source.variants import MISS, Root, VariantCache

MAX_VARIANTS = 16


def _call_for_any_transform(m: Machine) -> Any:
    m.recorder.is_transformed = True
    enclosure = Enclosure(m.recorder, "jvp")
    result = call_root(m)
    enclosure.close()
    return result


def _no_probe(*_: Any) -> Any:
    raise Unsupported("a value that only a run can give, under a transform")


def _obstacle(recording: Recording) -> str | None:
    """What keeps the program from being run again for its derivatives."""
    m, template = recording.m, recording.finished[1]
    calls = [call for trace in m.recorder.root.all_traces() for call in trace.calls]
    operators = [operator_named(call.op) for call in calls if not is_own(call.op)]
    if any(op.is_random and "attention_for_cpu" not in op.name for op in operators):
        return "a random draw"
    if m.recorder.without_rule or any(op.is_custom or op.has_effect for op in operators):
        return "an operator that has no rule"
    if any(op.sizes_from_data and op.name != "index.Tensor" for op in operators):
        return "a size that depends on data"
    if any(call.step or call.op == "with_rule" for call in calls) or Engine.of(m).assumed:
        return "a hook, or a gradient for an input"
    touched = [x for x in template.values if x is not None] + [x for x, *_ in m.recorder.written]
    if m.grads.freed or any(m.recorder.memory(x).birth == 0 for x in touched):
        return "a write to an input, or a view of one as a result"
    return None


class TransformedVariants(VariantCache):
    def call(self, root: Root) -> Any:
        try:
            if (result := self.run_known(root)) is not MISS:
                return result
            if len(self.recent) >= MAX_VARIANTS:
                self.reporter.report(f"{self.name} again, under a transform", self.location)
                raise Refused
            with _compat.outside_transforms(), self.log.recording(*self.cause(root)):
                variant = self._compile(root)
            return self.run_new(variant, root)
        except Refused:
            pass
        return root[0](*root[1], **root[2])

    def _compile(self, root: Root) -> Variant:
        recording = self.record_with(root, _call_for_any_transform, self._history, _no_probe)
        m = recording.m
        self._history.update(m.outside.guards.seen)
        if not recording.refusal and (obstacle := _obstacle(recording)):
            refusal = Refusal(f"{obstacle}, under a transform", self.location)
            return linking.refusing(m, refusal)
        variant = self.link(recording)
        if recording.refusal:
            return variant
        template = recording.finished[1]
        trace, known = linking.whole_trace(m, template)
        are_tensors = tuple(x is not None for x in template.values)
        compile = _Compiler(m, self.reporter, self.location)
        program = Program(substituted(trace, known), are_tensors, compile)
        return dataclasses.replace(variant, function=program, is_plain=False)


class _Compiler:
    """It outlives the recording, and so keeps only what it needs of that."""

    def __init__(self, m: Machine, reporter: Reporter, location: Location) -> None:
        self._constants, self._their_parameters = m.recorder.constants, m.recorder.root.parameters
        self._reporter, self._location = reporter, location

    def __call__(self, trace: Trace, is_late: bool) -> Callable[..., Any]:
        # Once the call has returned, Python can no longer make it in our place.
        reporter = Reporter(strict=True) if is_late else self._reporter
        whole = dataclasses.replace(trace, parameters=trace.parameters + self._their_parameters)
        host = Host(linking.refuse, reporter, self._location)
        return _C.Function(whole.build(_C.Program()), host=host, constants=self._constants)
