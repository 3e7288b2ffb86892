"""What a program compiles to, found without running it."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torch_anf._capture.fallback import SPLIT, Location, Reporter, describe
from torch_anf._compat import import_dynamo
from torch_anf._frontends.source.function import Variants
from torch_anf._frontends.source.outlining.survey import refusals_in
from torch_anf._frontends.source.recording import call_root
from torch_anf._module import part_to_compile

_STAGES = ("imported", "gradient", "optimized", "bytecode")


@dataclass(frozen=True)
class Fallback:
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@dataclass(repr=False)
class Report:
    """Print it for a summary. A program that is not compiled whole has empty stages."""

    name: str
    fallbacks: list[Fallback]
    stages: dict[str, str] = field(default_factory=lambda: dict.fromkeys(_STAGES, ""))
    _modes: list[str] = field(default_factory=list)
    _drawings: dict[str, str] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)
    _seconds: dict[str, float] = field(default_factory=dict)

    def to_dot(self, stage: str) -> str:
        """Graphviz text for "imported", "gradient" or "optimized"."""
        if stage not in _STAGES[:3]:
            raise ValueError(f"to_dot takes one of {_STAGES[:3]}, not {stage!r}")
        return f"digraph {stage} {{\n{self._drawings.get(stage, '')}}}\n"

    def __str__(self) -> str:
        count, is_compiled = self._counts, bool(self.stages["bytecode"])
        lines = [f"{self.name}: {'compiled' if is_compiled else 'not compiled whole'}"]
        if is_compiled:

            def some(key: str, noun: str) -> str:
                return f"{count[key]:,} {noun}{'s' * (count[key] != 1)}"

            tapes = f", and {some('tapes', 'growing list')} of residuals" * bool(count["tapes"])
            native = f" ({count['machine_loops']} as machine code)" * bool(count["loops"])
            lines += [
                f"  forward and backward: {some('kernels', 'fused kernel')}, "
                f"{some('operators', 'ATen call')}, {some('loops', 'loop')}{native}",
                f"  autograd: {some('nodes', 'node')}, saving {some('saved_bytes', 'byte')}{tapes}",
                *(f"  nested gradients at {mode}" for mode in self._modes),
            ]
        times = ", ".join(
            f"{stage} {1e3 * seconds:.0f} ms" for stage, seconds in self._seconds.items()
        )
        lines += [f"  compile time: {times}", f"  fallbacks: {len(self.fallbacks) or 'none'}"]
        return "\n".join(lines + [f"    {fallback}" for fallback in self.fallbacks])

    __repr__ = __str__  # What a notebook shows.


class _Collector(Reporter):
    def __init__(self) -> None:
        super().__init__(strict=False)
        self.found: list[Fallback] = []

    def report(self, construct: str, location: Location, caller: Location | None = None) -> None:
        fallback = Fallback(*location, construct)
        if construct is not SPLIT and fallback not in self.found:
            self.found.append(fallback)


def explain(obj: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `obj` for these arguments, and reports on it. No input or buffer changes."""
    import_dynamo()
    if isinstance(obj, torch.export.ExportedProgram):
        obj = obj.module()
    name, location = describe(obj)
    report = Report(name, (collector := _Collector()).found)
    root = part_to_compile(obj) if isinstance(obj, nn.Module) else obj, args, kwargs
    start, cache = time.perf_counter(), Variants(name, location, collector)
    variant = cache.link(cache.record(root, call_root))
    report._seconds["recording"] = time.perf_counter() - start
    if variant.refusal:
        for refusal in (variant.refusal, *refusals_in(cache, root)):
            collector.report(*refusal)
    elif facts := variant.explain(root):
        report._seconds["gradients and lowering"] = (
            time.perf_counter() - start - report._seconds["recording"]
        )
        report.stages = {stage: facts["texts"][stage] for stage in _STAGES}
        if kernels := facts["texts"]["kernels"]:
            report.stages["kernels"] = kernels
        report._modes = facts["texts"]["modes"].splitlines()
        report._drawings, report._counts = facts["drawings"], Counter(facts["counts"])
    return report
