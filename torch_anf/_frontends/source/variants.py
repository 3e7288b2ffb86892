"""The variants of one piece of code: finding the one that suits a call, and adding another."""

from collections.abc import Hashable
from typing import Any

from torch_anf._capture.fallback import Location, Reporter
from torch_anf._capture.host import Host
from torch_anf._capture.log import CompilationLog
from torch_anf._frontends.source import linking
from torch_anf._frontends.source.autograd.deferred import Compiler
from torch_anf._frontends.source.causes import Cause
from torch_anf._frontends.source.interpreter import Interpreter
from torch_anf._frontends.source.linking import Refused, Variant, WrongAssumption
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.recording import Program, Recording, record
from torch_anf._frontends.source.values import StagingHints

MISS: Any = object()

Root = tuple[Any, ...]  # All that a call is given. Readers fetch everything else through it.


class VariantCache:
    host_class = Host

    def __init__(
        self, name: str, location: Location, reporter: Reporter, compiler: Compiler
    ) -> None:
        """`compiler` is for the backwards and hooks that are compiled only when they run."""
        self.name = name
        self.location = location
        self.reporter = reporter
        self.recent: list[Variant] = []  # The last to be used comes first.
        self.log = CompilationLog(name, location)
        self._compiler = compiler
        self._history: dict[Hashable, Any] = {}

    def run_known(self, root: Root) -> Any:
        """The result, or MISS if no variant suits. Raises Refused if Python must run the call."""
        for variant in self.recent:
            fetched = variant.reader.read(root)
            if type(fetched) is tuple and (result := self._run(variant, fetched)) is not MISS:
                return result
        return MISS

    def _run(self, variant: Variant, fetched: Any) -> Any:
        if variant.function is None:
            if variant.refusal:
                self.reporter.report(*variant.refusal)
            raise Refused(variant.refusal and variant.refusal.location)
        try:
            result = variant.run(fetched, self.reporter)
        except WrongAssumption:
            return MISS
        if variant is not self.recent[0]:
            self.recent = [variant, *(x for x in self.recent if x is not variant)]
        return result

    def add(self, variant: Variant) -> None:
        self.recent = [variant, *self.recent]

    def run_new(self, variant: Variant, root: Root) -> Any:
        """Adds the variant that has been made for this call, and runs it."""
        self.add(variant)
        fetched = variant.reader.read(root)
        if isinstance(fetched, int) or (result := self._run(variant, fetched)) is MISS:
            self.reporter.report("a program whose inputs changed as it was compiled", self.location)
            raise Refused
        return result

    def cause(self, root: Root) -> Cause:
        """Why no variant would do, going by the one whose checks this call got furthest in."""
        outcomes = [(variant, variant.reader.read(root)) for variant in self.recent]
        for variant, outcome in outcomes:
            if not isinstance(outcome, int):
                return "a value that was assumed changed", variant.last_exit
        if not outcomes:
            return "", None
        variant, position = max(outcomes, key=lambda pair: pair[1])
        assert isinstance(position, int)
        return variant.causes.of(position, variant.reader.slots_before(root, max(position, 0)))

    def record(self, root: Root, program: Program) -> Recording:
        recording = self.record_with(root, program, self._history, linking.probe)
        seen = recording.m.outside.guards.seen
        self._history.update(seen)
        if recording.refusal and None in seen.values():
            # PyTorch may have taken a constant where it could not take a symbol.
            return self.record_with(root, program, {}, linking.probe)
        return recording

    def record_with(
        self, root: Root, program: Program, history: dict[Hashable, Any], probe: Any
    ) -> Recording:
        def new_machine(hints: StagingHints) -> Machine:
            m = Interpreter(self.name, self.location, root, hints, history, probe)
            m.outside.guards.log = self.log
            return m

        return record(new_machine, program)

    def link(self, recording: Recording) -> Variant:
        if recording.refusal:
            return linking.refusing(recording.m, recording.refusal)
        result, template, flags = recording.finished
        places = recording.m, self.reporter, self._compiler, self.location
        return linking.link(*places, result, template, flags, self.host_class)
