"""The outlined runs of one function, and how a run that is refused gives way to shorter ones."""

import ast
import functools
import gc
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch_anf import _compat
from torch_anf._capture.fallback import Location, Refusal, Reporter, is_installed
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import is_own
from torch_anf._frontends.source import data_writes, linking, statements
from torch_anf._frontends.source.autograd.deferred import Compiler
from torch_anf._frontends.source.linking import Refused, Variant
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.outlining import driver as drivers
from torch_anf._frontends.source.outlining.driver import Driver
from torch_anf._frontends.source.outlining.interpreting import RunProgram, Unbound
from torch_anf._frontends.source.recording import Recording, without_collections
from torch_anf._frontends.source.variants import MISS, VariantCache

FEWEST_OPERATORS = 3  # A compiled call costs about as much as this many small operators in eager.
MAX_VARIANTS = 12  # Past this, the statement that keeps recompiling is left to Python.
PATIENCE = 32  # A run that has declined this many calls, and taken none, is offered no more.

_DECLINED = 0
_JUMPS = {
    statements.CONTINUE: drivers.CONTINUED,
    statements.BREAK: drivers.BROKEN,
    statements.RETURN: drivers.RETURNED,
}
_OPERATIONS = ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript | ast.AugAssign
_ANY_WORK = ast.Call | ast.For | ast.While | ast.comprehension


class Context(Protocol):
    """What an outline needs of the compiled callable that it is a part of."""

    reporter: Reporter
    compiler: Compiler
    restless: set[Location]  # The lines whose reads have made a run recompile again and again.

    def enter(self, function: Any) -> Any: ...
    def once_passed(self, key: object, action: Callable[[], None]) -> None: ...
    def has_passed(self, key: object) -> bool: ...


def _unchanged(function: Any) -> Any:
    return function


def _may_repay_a_call(block: Sequence[ast.stmt]) -> bool:
    operations = 0
    for node in itertools.chain.from_iterable(map(ast.walk, block)):
        operations += isinstance(node, _OPERATIONS)
        if operations >= FEWEST_OPERATORS or isinstance(node, _ANY_WORK):
            return True
    return False


def _repays_a_call(m: Machine) -> bool:
    names = [call.op for trace in m.recorder.root.all_traces() for call in trace.calls]
    operators = sum(not is_own(name) and not operator_named(name).is_view for name in names)
    return operators >= FEWEST_OPERATORS or not {"loop", "invoke", "grad"}.isdisjoint(names)


class Outline:
    """Which of a function's statements start a run, and which are left to Python."""

    def __init__(self, driver: Driver, context: Context, is_quiet: bool) -> None:
        """A quiet one is inside torch, and its callers' refusals have said all there is to say."""
        self.driver = driver
        self.context = context
        self.is_quiet = is_quiet
        self.runs: list[OutlinedRun | None] = [None] * len(driver.numbers)
        self._callees = [_unchanged] * len(driver.numbers)
        self._cells = types.CellType(self._callees), types.CellType(self.runs)
        self.has_python_statements = False
        self.start_run(driver.body)

    def stand_in(self, function: types.FunctionType) -> types.FunctionType:
        """The driver, with this function's globals, defaults and closure."""
        if not self.has_python_statements and not any(self.runs):
            return function
        cells = self._cells + (function.__closure__ or ())
        made = types.FunctionType(
            self.driver.code, function.__globals__, None, function.__defaults__, cells
        )
        made.__kwdefaults__ = function.__kwdefaults__
        return made

    def start_run(self, block: Sequence[ast.stmt]) -> None:
        if block:
            run = OutlinedRun(self, block) if _may_repay_a_call(block) else None
            self.runs[self.driver.numbers[block[0]]] = run

    def cut(self, block: Sequence[ast.stmt], position: int | None) -> None:
        """Leaves one statement of a run to Python. If none is to blame, the run is halved."""
        if position is None and len(block) > 1:
            self.start_run(block[: len(block) // 2])
            self.start_run(block[len(block) // 2 :])
            return
        position = position or 0
        number = self.driver.numbers[block[position]]
        self.runs[number], self._callees[number] = None, self.context.enter
        self.has_python_statements = True
        for part in (block[:position], *drivers.blocks_in(block[position]), block[position + 1 :]):
            self.start_run(part)


class OutlinedRun:
    """Consecutive statements of one block. The driver calls it in their place."""

    def __init__(self, outline: Outline, block: Sequence[ast.stmt]) -> None:
        self._outline = outline
        self._block = block
        self._start = outline.driver.numbers[block[0]]
        self._end = outline.driver.numbers[block[-1]] + 1
        code = outline.driver.original
        location = Location(code.co_filename, block[0].lineno)
        self._reporter = _RunReporter(outline.context, location)
        self._cache = VariantCache(code.co_name, location, self._reporter, outline.context.compiler)
        self._program: RunProgram | None = None
        self._written: list[int] = []  # The positions of the cells that its results go to.
        self._dead: list[int] = []
        self._patience = PATIENCE

    def __call__(self, frame: types.FunctionType) -> int:
        """Gives the driver the number of the statement to go on from."""
        try:
            if (results := self._cache.run_known((frame,))) is MISS:
                results = self._compile_and_run(frame)
        except Refused as refused:
            results = self._decline(refused.location)
        if results is MISS:
            shorter = self._outline.runs[self._start]
            return shorter(frame) if shorter and shorter is not self else _DECLINED
        cells: Any = frame.__closure__
        for position in self._dead:
            del cells[position].cell_contents
        for position, value in zip(self._written, results[1:]):
            if value is Unbound:
                del cells[position].cell_contents
            else:
                cells[position].cell_contents = value
        return _JUMPS.get(results[0], self._end)

    def _decline(self, blamed: Location | None) -> Any:
        self._patience -= 1
        if blamed:  # It was recorded, but could not be planned.
            self._give_way(None, self._position_of(blamed))
        elif self._patience <= 0 and not self._has_compiled():
            self._outline.runs[self._start] = None
        return MISS

    def _has_compiled(self) -> bool:
        return any(variant.function for variant in self._cache.recent)

    def _compile_and_run(self, frame: types.FunctionType) -> Any:
        """MISS if Python is to run the first statement, or a shorter run has taken over."""
        cache, context, root = self._cache, self._outline.context, (frame,)
        if _compat.is_traced() or context.has_passed(self):
            return MISS
        if _compat.is_under_transform():
            if self._outline.is_quiet:  # An FX graph leaves a transform a few statements on.
                self._give_way(None, 0)
            return MISS
        if self._program is None:
            cells = {name: i for i, name in enumerate(frame.__code__.co_freevars)}
            program = RunProgram(self._outline.driver, self._block, [*cells])
            self._written = [cells[name] for name in program.written]
            self._dead = [cells[name] for name in program.dead]
            self._program = program
        cause, location = cache.cause(root)
        if len(cache.recent) >= MAX_VARIANTS:
            refusal = Refusal(f"code that keeps recompiling ({cause})", location or cache.location)
            if location and self._has_compiled():
                context.restless.add(location)
            self._give_way(refusal if self._has_compiled() else None, self._position_of(location))
            return MISS
        with cache.log.recording(cause, location), without_collections():
            variant = self._link(cache.record(root, self._program))
            # The recording is garbage with cycles. It would keep the frame's objects from closing.
            gc.collect(0)
        return cache.run_new(variant, root) if variant else MISS

    def _link(self, recording: Recording) -> Variant | None:
        """None if the run is refused."""
        assert self._program
        m, refusal, position = recording.m, recording.refusal, self._program.blamed
        if position is None and not _repays_a_call(m) and not recording.is_doubtful:
            return linking.refusing(m, None)
        restless = self._outline.context.restless.intersection(self._program.readers)
        if refusal is None and restless:
            self._give_way(None, self._position_of(min(restless)))
            return None
        if refusal is None and data_writes.has_refused_write(m, self._outline.context.reporter):
            self._give_way(None, None)
            return None
        if refusal is None:
            if linking.can_repeat(m):
                m.handlers.append(self._cache.location)
            return self._cache.link(recording)
        # Without a statement to blame, the refusal's place is only the end of the run.
        told = refusal if position is not None or len(self._block) == 1 else None
        give_way = functools.partial(self._give_way, told, position)
        if recording.is_doubtful and refusal[:2] not in self._outline.context.reporter.warned:
            self._outline.context.once_passed(self, give_way)
        else:
            give_way()
        return None

    def _position_of(self, location: Location | None) -> int | None:
        assert self._program
        if location in self._program.readers:
            return self._program.readers[location]
        is_here = location and location.file == self._cache.location.file
        return self._program.position_of(location.line, 0) if location and is_here else None

    def _give_way(self, refusal: Refusal | None, position: int | None) -> None:
        if refusal and not (self._outline.is_quiet and is_installed(refusal.location.file)):
            self._outline.context.reporter.report(*refusal)
        if self._outline.runs[self._start] is self:
            self._outline.cut(self._block, position)


class _RunReporter(Reporter):
    """A run that raises is run again by Python, so that the error and its traceback are eager's."""

    def __init__(self, context: Context, location: Location) -> None:
        super().__init__(context.reporter.strict, context.reporter.loop_memory)
        self._context = context
        self._location = location

    def report(self, construct: str, location: Location, caller: Location | None = None) -> None:
        report = self._context.reporter.report
        if location is self._location and construct == linking.RAISED_IN_TRY:
            # This is no fallback unless Python gets through it.
            tell = functools.partial(report, "code that raised when compiled", location)
            self._context.once_passed(self, tell)
        else:
            report(construct, location, caller)
