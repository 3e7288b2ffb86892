"""The machine that every part of the interpreter is given: a recording's state, with its parts."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch_anf import _compat
from torch_anf._capture import interrupts
from torch_anf._capture.fallback import Location
from torch_anf._frontends.source.addresses import Identities
from torch_anf._frontends.source.arrays import Arrays
from torch_anf._frontends.source.grads import Grads
from torch_anf._frontends.source.guarded_inputs import GuardedInputs
from torch_anf._frontends.source.heap import CONTAINERS
from torch_anf._frontends.source.iterators import Iterators
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import (
    Number,
    StagingHints,
    builtin_base,
)


class Machine(State):
    reads = GuardedInputs
    keeps_histories = True  # Whether autograd must see the results as it would eager's.

    def __init__(
        self,
        name: str,
        location: Location,
        root: tuple[Any, ...],
        hints: StagingHints,
        history: dict[Hashable, Any],
    ) -> None:
        super().__init__(name, location, hints)
        self.outside = self.reads(self, root, history)
        self.identities = Identities(self, self.outside)
        self.grads = Grads(self, self.outside, self.identities)
        self.iterators = Iterators(self)
        self.arrays = Arrays(self, self.outside)

    def is_instance(self, value: Any) -> bool:
        """Whether the program made this, from a class whose state is all in a dict."""
        made = self.heap.birth(value) > 0 and not self.is_stand_in(value)
        kind = type(value)
        base = builtin_base(kind)
        is_plain = base in (object, dict, list, OrderedDict) and kind is not base
        return (
            made
            and is_plain
            and kind.__dictoffset__ != 0
            and not any(vars(c).get("__slots__") for c in kind.__mro__)
        )

    def new_instance(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = self.run_python(builtin_base(kind).__new__, kind, *args, **kwargs)
        for part in (made, *self.parts_of(made)):
            self.heap.born(part)
        return made

    def parts_of(self, thing: Any) -> list[Any]:
        """The containers that hold an object's state."""
        parts = [self.outside.contents(thing)] if isinstance(thing, CONTAINERS) else []
        return [*parts, vars(thing)] if type(thing).__dictoffset__ != 0 else parts

    def can_pin(self, number: Any) -> bool:
        """Whether to take a number as a constant, under a guard."""
        if not isinstance(number, Number) or number.hint is None:
            return False
        return not any([self.outside.guards.has_varied(source) for source in number.sources])

    def run_python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        interrupts.deliver()
        result = self.attempt(function, *args, **kwargs)
        if isinstance(result, (*CONTAINERS, Iterator)) and not self.outside.owns(result):
            self.heap.born(result)
        return result

    def run_outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `run_python`, for what may make lasting objects, which must be no fakes."""
        with _compat.without_modes():
            return self.run_python(function, *args, **kwargs)
