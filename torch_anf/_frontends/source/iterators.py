"""Iterators and generators. Python itself keeps their positions, so no journal can undo a step.

After `if loss < tolerance: break`, only a run knows whether the loop takes its next item. The
recording takes it anyway, and stages the trip. That is right only if nothing can tell: taking the
item has no effect, and no other code reads from the same iterator.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.trace import Trace, is_ordered
from torch_anf._frontends.source.heap import Variables
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import MISSING, Raised, Site, has_run


class Iterators:
    def __init__(self, m: State) -> None:
        self._m = m
        self._readers: Counter[Any] = Counter()  # How many places have read from each iterator.
        self._read_ahead: list[Site] = []
        self._depths: dict[Any, int] = {}  # Of the call that made each generator.
        self._own_variables: set[int] = set()
        self._open_blocks: dict[object, tuple[Location, Callable[[], bool]]] = {}

    def generator(self, variables: Variables, steps: Generator[Any, Any, None]) -> Any:
        """What a call of a generator function gives, or a generator expression."""

        def run() -> Generator[Any, Any, Any]:
            try:
                yield from steps
            except Raised as raised:
                if not isinstance(raised.error, StopIteration):
                    raise
                error = RuntimeError("generator raised StopIteration")
                error.__cause__ = error.__context__ = raised.error
                raise Raised(error) from None
            return variables.get("$result")

        made = self._m.heap.born(run())
        self._depths[made] = len(self._m.activations)
        self._own_variables.add(id(variables))
        return made

    def is_made_here(self, generator: Any) -> bool:
        """Whether the running function made it, and not one that it called, which may hold it."""
        return self._depths.get(generator) == len(self._m.activations)

    def close(self, generator: Any) -> None:
        try:
            generator.throw(Raised(GeneratorExit()))
        except StopIteration:
            return
        except Raised as raised:
            if isinstance(raised.error, GeneratorExit):
                return
            raise
        raise Raised(RuntimeError("generator ignored GeneratorExit"))

    @contextlib.contextmanager
    def block(self, acts_on_close: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Surrounds a `try` or a `with`, which a generator may be suspended in for good."""
        self._open_blocks[token := object()] = self._m.recorder.location, acts_on_close
        try:
            yield
        except GeneratorExit:  # The generator has been dropped, and its block stays open.
            raise
        except BaseException:
            del self._open_blocks[token]
            raise
        del self._open_blocks[token]

    def of_list(self, items: list[Any]) -> Iterator[Any]:
        """A staged branch may change the list's length between two steps."""
        native = iter(items)
        while not has_run(items):
            if (item := next(native, MISSING)) is MISSING:
                return
            yield item
        raise self._m.hints.unstage(items[0].site)

    def note_reader(self, iterator: Iterator[Any]) -> None:
        if self._m.heap.is_from_outer_region(iterator):
            raise self._m.hints.unstage(self._m.regions[-1])
        self._readers[iterator] += 1

    def read_ahead(self, iterator: Iterator[Any], site: Site) -> Any:
        """The next item or MISSING, for a loop that may have ended."""
        m, recorder = self._m, self._m.recorder
        first, effects, start = len(recorder.trace.calls), len(m.effects), next(m.heap.clock)
        try:
            with m.heap.watching() as changed:
                item = m.attempt(next, iterator, MISSING)
        except Raised:
            raise m.hints.unstage(site) from None
        taken = Trace("", calls=recorder.trace.calls[first:])
        if (
            len(m.effects) > effects
            or any(m.heap.birth(x) < start and id(x) not in self._own_variables for x in changed)
            or any(is_ordered(call.op) for trace in taken.all_traces() for call in trace.calls)
        ):
            raise m.hints.unstage(site)
        if taken.calls:
            m.handlers.append(recorder.location)  # Eager may never meet an error in these calls.
        self._read_ahead.append(site)
        return item

    def finish(self) -> None:
        if self._read_ahead and any(count > 1 for count in self._readers.values()):
            raise self._m.hints.unstage(self._read_ahead[0])
        for location, acts_on_close in list(self._open_blocks.values()):
            if not acts_on_close():
                continue
            # Python would run its clean-up when the last reference to it goes.
            refusal = Unsupported("a generator that is left unfinished inside `try` or `with`")
            refusal.location = location
            raise refusal
