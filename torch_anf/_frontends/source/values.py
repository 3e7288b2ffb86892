"""What stands in for the values that are known only at run time. All others are themselves."""

import ast
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_anf._capture.fallback import Refusal, Unsupported
from torch_anf._capture.trace import Value

# A statement, an expression or a function: something that may be staged.
Site = Hashable

MISSING: Any = type("Missing", (), {})()

_HEAP_TYPE = 1 << 9  # The flag of a class that was made as Python ran.
_IMMUTABLE_TYPE = 1 << 8


@dataclass(eq=False)
class Number:
    """A bool, int or float. One that is read from outside has a hint: its value in this call."""

    value: Value
    kind: type
    hint: Any = None
    sources: frozenset[Any] = frozenset()  # What to guard, so as to rely on the hint.
    loop: Site | None = None  # The loop whose counter it follows.
    symbol: torch.SymInt | torch.SymFloat | None = None
    # The function and the operands that gave it. A loop's counter has `range`, and its bounds.
    made_from: tuple[Any, tuple[Any, ...]] | None = None
    # For a float that stands for an int on some paths, as `max(0, x)` does: whether it does now.
    is_int: "Number | None" = None
    # Whether it is a scalar of NumPy's. If only on some paths, the site that joined them.
    numpy: bool | Site = False


@dataclass(eq=False)
class Indexed:
    """A sequence that a loop can walk with a counter."""

    length: Any
    item: Callable[[Any], Any]
    known: list[int] | None = field(default=None, kw_only=True)  # The list from outside that it is.
    tensor: Tensor | None = field(default=None, kw_only=True)  # The one whose rows it is.
    lists: tuple[Any, ...] = field(default=(), kw_only=True)  # Those that it reads as they were.


@dataclass(eq=False)
class Run:
    """As the first item of a list, any number of items. Those after it are ordinary."""

    value: Value
    sample: Tensor | type
    site: Site


@dataclass(eq=False)
class StagedFunction:
    """A function that only a run can tell: a closure of the IR. See callees.py."""

    value: Value
    codes: frozenset[Any]  # That it may have, or that any function inside it may.
    sample: Tensor | None  # A fake that stands for every tensor that it may hold.
    site: Site
    number: Number | None = None  # Of its code, where that need not be read from the closure.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """So that it may be held where a callable must be, as by functools.partial."""
        raise Unsupported("a call, from code that is not compiled, of a function chosen by data")


@dataclass(eq=False)
class Maybe:
    """A variable that only some paths have bound."""

    is_bound: Any
    value: Any


@dataclass(eq=False)
class Lost:
    """A variable that a branch or loop did not keep, in the hope that nothing would read it."""

    site: Site
    name: str
    is_unbound: bool  # On some path. Otherwise its values could not be joined.


@dataclass(eq=False)
class Condition(Lost):
    """A variable that is a bool on one path and a tensor on another. Only its truth is kept."""

    truth: Number


@dataclass(eq=False)
class Text:
    """An f-string. A part is a string, or a value with its conversion and format."""

    parts: list[Any]


@dataclass(eq=False)
class Address:
    """What id() gives for an object that is another on every call. It serves only as a key."""

    thing: Any
    value: int  # In this call.

    def __eq__(self, other: object) -> bool:
        number = other.value if isinstance(other, Address) else other
        return type(number) is int and number == self.value

    def __hash__(self) -> int:
        return hash(self.value)


@dataclass(eq=False)
class Fetched:
    """Among a run's results, the object that the reader has fetched into this slot."""

    slot: int


@dataclass(eq=False)
class Intrinsic:
    """A callable that works on stand-ins as they are."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Raised(Exception):
    """An exception of the user's program, which its own handlers may catch."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Conflict(Exception):
    """No one pattern covers the values that a place has on different paths."""


class Restart(Exception):
    """The recording must begin again, with what `StagingHints` has just learnt."""


class Diverges(Exception):
    """This path calls a recursive function whose result has no type yet."""


@dataclass
class StagingHints:
    """Every site is first staged in the cheapest way. These are the ones that needed more."""

    unstaged: set[Site] = field(default_factory=set)
    first_peeled: set[Site] = field(default_factory=set)
    last_peeled: set[Site] = field(default_factory=set)
    entered: set[Site] = field(default_factory=set)  # Loops that are assumed to make a trip.
    decided: set[Hashable] = field(default_factory=set)  # Calls whose sizes of 0 or 1 matter.
    recursive: set[Site] = field(default_factory=set)
    read: set[Hashable] = field(default_factory=set)  # Lists from outside, after an append.
    kept: set[tuple[Site, str]] = field(default_factory=set)
    avoided: Refusal | None = None  # The last that a site was left unstaged for.
    folds_constants: bool = True  # Until a tensor that was taken as a constant is written.
    copies_shown: bool = False  # Once a tensor that is printed or formatted is written afterwards.

    def learn(self, table: set[Any], entry: Any, site: Site) -> Restart:
        """If this has been tried already, the site is not staged at all."""
        if entry in table:
            self.unstaged.add(site)
        table.add(entry)
        return Restart()

    def recover(self, lost: Lost) -> Restart:
        """A variable has been read after all."""
        if lost.is_unbound:
            return self.learn(self.kept, (lost.site, lost.name), lost.site)
        return self.peel_first(lost.site)

    def peel_first(self, site: Site) -> Restart:
        """A loop's first trip often gives its variables the form that they then keep."""
        is_loop = isinstance(site, ast.For | ast.While)
        return self.learn(self.first_peeled if is_loop else self.unstaged, site, site)

    def peel_last(self, site: Site) -> Restart:
        """Outside its loop, the last trip has the edges that eager gives it."""
        is_counted = isinstance(site, ast.For)
        return self.learn(self.last_peeled if is_counted else self.unstaged, site, site)

    def assume_entry(self, site: Site) -> Restart:
        """Whether a loop makes a trip, or which way a branch goes, is then known."""
        is_loop = isinstance(site, ast.For | ast.While)
        return self.learn(self.entered if is_loop else self.unstaged, site, site)

    def unstage(self, site: Site) -> Restart:
        return self.learn(self.unstaged, site, site)


def has_run(items: Any) -> bool:
    return type(items) is list and bool(items) and isinstance(items[0], Run)


def builtin_base(kind: type) -> Any:
    """The nearest class that is written in C, which decides how instances keep their state."""
    return next(
        base
        for base in kind.__mro__
        if not base.__flags__ & _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def is_mutable_class(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def inherits(kind: type, name: str) -> bool:
    """Whether a class has this method from `object`."""
    return getattr(kind, name) is getattr(object, name)


def items_of(value: tuple[Any, ...]) -> list[Any]:
    """A tuple's own items, whatever methods its class overrides."""
    return list(tuple.__iter__(value))


def with_items(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the model's class, which shares the model's attributes."""
    kind: Any = type(model)
    is_structure = kind is torch.Size or hasattr(kind, "n_sequence_fields")
    made: tuple[Any, ...] = kind(items) if is_structure else tuple.__new__(kind, items)
    if kind.__dictoffset__ != 0:
        object.__setattr__(made, "__dict__", vars(model))
    return made


def like_tuple(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the model's class that outlives the recording, and so shares nothing with it."""
    kind = type(model)
    if getattr(model, "__dict__", None) or kind.__iter__ is not tuple.__iter__:
        raise Unsupported(f"a result of type {kind.__name__}")
    made = with_items(model, items)
    if kind.__dictoffset__ != 0:
        object.__setattr__(made, "__dict__", {})
    return made
