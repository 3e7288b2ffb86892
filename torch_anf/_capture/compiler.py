"""From a recording to a callable: the steps that every front end shares."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_anf import _C, _compat
from torch_anf._capture import interrupts
from torch_anf._capture.boundary import guarded, requires_grad_of
from torch_anf._capture.fallback import Location, Reporter, Unsupported
from torch_anf._capture.host import Host, no_rule
from torch_anf._capture.interpreter import Runner
from torch_anf._capture.log import CompilationLog
from torch_anf._capture.recorder import Recorder

# Takes flat tensors and numbers, and returns a tuple of them.
Flat = Callable[..., Any]

recording_lock = threading.RLock()  # Dispatch modes keep part of their state in globals.


class RecordingError(Unsupported):
    """PyTorch raised on the fakes: either it cannot follow the program, or the program is wrong."""

    @staticmethod
    def of(error: Exception) -> Unsupported:
        """A plain refusal, where the error is known to be about fakes alone."""
        logging.getLogger("torch_anf").debug("a recording failed", exc_info=error)
        if _compat.is_undecidable(error):
            return Unsupported("an operation that needs the values in a tensor")
        return RecordingError("an operation whose result cannot be worked out without running it")


@dataclass
class Job:
    """One program to compile."""

    name: str
    location: Location  # Stands in where a call has no line of its own.
    reporter: Reporter
    eager: Flat  # The same program, run by PyTorch.
    log: CompilationLog


def compile_program(
    job: Job,
    program: Callable[[Runner], Sequence[Any]],
    shapes: _compat.ShapeEnv,
    trusts_functions: bool,
) -> Flat:
    """Records `program`, which adds its inputs and returns flat results. Raises Unsupported."""
    recorder = Recorder(job.name, job.location)
    with (
        recording_lock,
        interrupts.held(),
        _compat.faking(shapes),
        Runner(recorder, trusts_functions) as runner,
    ):
        try:
            with recorder:
                results = program(runner)
            recorder.finish(results)
            requires_grad = [requires_grad_of(recorder, result) for result in results]
        except Unsupported as refusal:
            refusal.location = refusal.location or recorder.location
            raise
        except Exception as error:
            failure = RecordingError.of(error)
            failure.location = recorder.location
            raise failure from error
    for op, location in recorder.without_rule:
        job.reporter.report(no_rule(op), location)

    host = Host(lambda _, args: job.eager(*args), job.reporter, job.location)
    function = _C.Function(
        recorder.root.build(_C.Program()),
        host=host,
        constants=recorder.constants,
        varying=recorder.symbols.varying(recorder.root.parameters, {}),
        on_plan=job.log.plan,
        requires_grad=requires_grad,
    )
    return guarded(function, host, runner)
