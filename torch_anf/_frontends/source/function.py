"""A compiled callable: its variants, the recording of new ones, and falling back."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError, recording_lock
from torch_anf._capture.fallback import Location, Reporter, Unsupported
from torch_anf._capture.log import CompilationLog
from torch_anf._frontends.source import linking
from torch_anf._frontends.source.causes import Cause
from torch_anf._frontends.source.linking import Refused, Variant, WrongAssumption
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import Lessons, Raised, Restart
from torch_anf._functional import BadRule

MAX_VARIANTS = 64
MAX_RESTARTS = 100
_PYTHON_FRAMES = 20_000  # The interpreter takes a few dozen for each of the user's calls.

_MISS: Any = object()


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A recording's many objects would bring on a full one, which takes longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _PYTHON_FRAMES))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


class Variants:
    """What has been compiled for one piece of code. A call's root is (function, args, kwargs)."""

    def __init__(self, name: str, location: Location, reporter: Reporter) -> None:
        self._name = name
        self._location = location
        self.reporter = reporter
        self.recent: list[Variant] = []  # The last to be used comes first.
        self._history: dict[Hashable, Any] = {}
        self._log = CompilationLog(name, location)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        root = function, args, kwargs
        try:
            for variant in self.recent:
                fetched = variant.reader.read(root)
                if type(fetched) is tuple and (result := self._run(variant, fetched)) is not _MISS:
                    return result
            if _compat.is_dynamo_example((args, kwargs)):
                return self._example_result(root)
            return self._compile_and_run(root)
        except Refused:
            pass
        return function(*args, **kwargs)

    def _run(self, variant: Variant, fetched: Any) -> Any:
        if variant.refusal:
            self.reporter.report(*variant.refusal)
            raise Refused
        try:
            result = variant.run(fetched, self.reporter)
        except WrongAssumption:
            return _MISS
        if variant is not self.recent[0]:
            self.recent = [variant, *(x for x in self.recent if x is not variant)]
        return result

    def _cause(self, root: tuple[Any, ...]) -> Cause:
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

    def _compile_and_run(self, root: tuple[Any, ...]) -> Any:
        if _compat.is_under_transform():
            self.reporter.report("a call under a torch.func transform", self._location)
            raise Refused
        cause, location = self._cause(root)
        if len(self.recent) >= MAX_VARIANTS:
            self.reporter.report(
                f"{self._name} again, after {MAX_VARIANTS} times ({cause})", self._location
            )
            raise Refused
        with self._log.recording(cause, location):
            variant, is_doubtful = self.compile(root)
        if variant.refusal and is_doubtful:
            # Only eager can tell a mistake in the program from a limit of ours.
            try:
                result = root[0](*root[1], **root[2])
            except Exception as error:
                error.add_note("raised at {}:{}".format(*variant.refusal[1]))
                raise
            self.recent = [variant, *self.recent]
            self.reporter.report(*variant.refusal)
            return result
        self.recent = [variant, *self.recent]
        fetched = variant.reader.read(root)
        if isinstance(fetched, int) or (result := self._run(variant, fetched)) is _MISS:
            self.reporter.report(
                "a program whose inputs changed as it was compiled", self._location
            )
            raise Refused
        return result

    def _record(
        self, root: tuple[Any, ...], history: dict[Hashable, Any], probe: Any
    ) -> tuple[Machine, Any]:
        """The recording, with what `linking.link` takes or the reason that there is nothing."""
        lessons = Lessons()
        for _ in range(MAX_RESTARTS):
            m = Machine(self._name, self._location, root, lessons, history, probe)
            m.outside.guards.log = self._log
            with (
                recording_lock,
                _room_to_recurse(),
                _without_collections(),
                _compat.faking(m.shapes),
                _compat.keep_modes(),
                m.runner,
            ):
                modes = _compat.ambient_modes()
                try:
                    with m.recorder:
                        if _compat.function_modes(None):
                            m.outside.pin_result(_compat.function_modes)
                        function, args, kwargs = m.outside.root()
                        named = m.outside.contents(kwargs)
                        result = m.call(function, *args, **named)
                        if _compat.ambient_modes() != modes:
                            raise Unsupported(
                                "a function that leaves grad mode or autocast changed"
                            )
                        return m, (result, *linking.finish(m, result))
                except Restart:
                    continue
                except Raised as raised:
                    failure = RecordingError(f"code that raises {raised.error!r} as it is compiled")
                    return m, failure.with_traceback(raised.__traceback__)
                except BadRule:
                    raise
                except RecursionError:
                    return m, Unsupported("data or code that is nested this deeply")
                except Unsupported as refusal:
                    return m, refusal
                except (
                    Exception
                ) as error:  # Such as an intrinsic that is given the wrong arguments.
                    if _compat.is_undecidable(error):
                        return m, Unsupported(
                            "a choice that depends on a size known only at run time"
                        )
                    return m, RecordingError.of(error)
        return m, Unsupported(f"a program with over {MAX_RESTARTS} places that cannot be staged")

    def compile(self, root: tuple[Any, ...]) -> tuple[Variant, bool]:
        """Also says whether a refusal may be the program's own fault."""
        m, outcome = self._record(root, self._history, linking.probe)
        self._history.update(m.outside.guards.seen)
        if isinstance(outcome, Unsupported) and None in m.outside.guards.seen.values():
            # PyTorch may have taken a constant where it could not take a symbol.
            m, outcome = self._record(root, {}, linking.probe)
        if isinstance(outcome, Unsupported):
            return linking.refusing(m, outcome), isinstance(outcome, RecordingError)
        return linking.link(m, self.reporter, self._location, *outcome), False

    def _example_result(self, root: tuple[Any, ...]) -> Any:
        """Dynamo is asking what the results look like, so as to keep this call in its graph."""

        def unknown(*_: Any) -> Any:
            raise Unsupported("a value that only a run can give")

        examples = _compat.tree_map(_compat.real_example, root[1:])
        m, outcome = self._record((root[0], *examples), {}, unknown)
        values = [] if isinstance(outcome, Unsupported) else outcome[1].values
        is_known = all(x is not None and all(type(n) is int for n in x.shape) for x in values)
        if not values or not is_known or m.wanted_slots or m.effects or m.recorder.written:
            _compat.break_graph()
        return outcome[1].make([_like(x) for x in values], ())[0]


def _like(fake: Tensor) -> Tensor:
    made = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return made.requires_grad_().clone() if fake.requires_grad else made


def is_wrapper(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def make_wrapper(function: Callable[..., Any], variants: Variants) -> Callable[..., Any]:
    def compiled(*args: Any, **kwargs: Any) -> Any:
        for variant in variants.recent:
            if (
                variant.is_plain
                and type(fetched := variant.reader.read((function, args, kwargs))) is tuple
            ):
                try:
                    return variant.function(*fetched)[0]  # type: ignore[misc]
                except Refused:
                    return function(*args, **kwargs)
            break
        return variants.call(function, args, kwargs)

    functools.update_wrapper(compiled, function, updated=())
    _compat.keep_whole_in_dynamo(compiled)
    return compiled
