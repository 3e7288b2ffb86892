"""Supplies the abstract methods of state.py, from the modules that know each construct."""

import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._frontends.source import (
    calls,
    constants,
    draws,
    exceptions,
    numbers,
    objects,
    purity,
    text,
)
from torch_anf._frontends.source.heap import CONTAINERS, snapshot
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.results import Template
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.state import Exit
from torch_anf._frontends.source.values import (
    Address,
    Indexed,
    Intrinsic,
    Number,
    Raised,
    Restart,
    Run,
    StagedFunction,
    StagingHints,
    Text,
    builtin_base,
    inherits,
    items_of,
    with_items,
)

MAX_DECISIONS = 32  # Run-time values that one compiled variant may assume.
MAX_QUESTIONS = 4  # That one torch function may ask of sizes, before they are taken as constants.
MAX_CALLS = 200_000  # Of torch functions, once everything has been unrolled and inlined.


class Interpreter(Machine):
    def __init__(
        self,
        name: str,
        location: Location,
        root: tuple[Any, ...],
        hints: StagingHints,
        history: dict[Hashable, Any],
        probe: Callable[[Machine, Any], Any],
    ) -> None:
        super().__init__(name, location, root, hints, history)
        self.recorder.draw = functools.partial(draws.draw, self)
        self._probe = probe

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def attribute(self, thing: Any, name: str, *default: Any) -> Any:
        return objects.attribute(self, thing, name, *default)

    def iterate(self, thing: Any) -> Iterator[Any]:
        return objects.iterate(self, thing)

    def is_stand_in(self, value: Any) -> bool:
        return isinstance(
            value, Closure | StagedFunction | Intrinsic | Indexed | Text | types.GeneratorType
        )

    # From run-time values to Python's

    def static(self, number: Any, lightly: bool = False) -> Any:
        if isinstance(number, _compat.Symbolic) and number.node.has_hint():
            return number.node.pytype(number)
        if not isinstance(number := numbers.as_number(self, number), Number):
            return number
        if numbers.may_be_int(number):
            return self.static(numbers.of_one_kind(self, number), lightly)
        if number.hint is not None and (self.regions or not lightly):
            self.can_pin(number)
            self.outside.pins |= number.sources
            return number.hint
        if self.regions:
            raise self.hints.unstage(
                number.loop if number.loop in self.regions else self.regions[-1]
            )
        if self.decisions >= MAX_DECISIONS:
            raise Unsupported(
                f"code whose form depends on more than {MAX_DECISIONS} run-time values"
            )
        self.check_repeatable()
        self.decisions += 1
        value = self._probe(self, number.value) if number.hint is None else number.hint
        test = ("num.eq", value) if value == value else ("num.ne", number.value)  # For NaN.
        self.exit_unless(self.recorder.emit(test[0], [number.value, test[1]], bool))
        number.hint, number.sources = value, frozenset()
        return value

    def exit_unless(self, condition: Any, error: BaseException | None = None) -> None:
        if error is None:
            self.check_repeatable()
        template = None if error is None else Template(self, error)
        self.exits.append(Exit(self.recorder.location, template.make if template else None))
        self.recorder.emit(
            "exit", [condition, len(self.exits) - 1, template.operands if template else []]
        )

    def require(self, condition: Any, error: BaseException) -> None:
        condition = numbers.as_number(self, condition)
        if isinstance(condition, Number):
            self.exit_unless(condition.value, error)
        elif not condition:
            raise Raised(error)

    def check_joins(self, results: Sequence[Tensor] = ()) -> None:
        hints, recorder = self.hints, self.recorder
        if not constants.are_unwritten(self, self.folded):
            hints.folds_constants = False
            raise Restart
        if any(recorder.may_be_written_since(*shown) for shown in self.shown):
            hints.copies_shown = True
            raise Restart
        if site := recorder.blame_for_writes():
            raise hints.unstage(site)
        if site := recorder.blame_for_changes():
            raise hints.peel_first(site)
        self.layouts.check()
        if site := recorder.blame_for_gradients() or recorder.blame_for_results(results, True):
            raise hints.peel_last(site)
        if site := recorder.blame_for_results(results, False):
            raise hints.learn(hints.entered, site, site)
        for site in recorder.regions_round_every_write():
            if site not in hints.entered:
                raise hints.assume_entry(site)
        for x in results if len(results) > 1 and recorder.written else ():
            if site := recorder.blame_for_rewrites(x, results):
                raise hints.peel_last(site)
            if recorder.is_read_before_a_hidden_write(x, results):
                raise Unsupported("a write under no_grad to a result that another depends on")

    def convert(self, value: Any, leaf: Callable[[Any], Any], keeps_text: bool = False) -> Any:

        def walk(value: Any) -> Any:
            kind = type(value)
            if value is None or kind in (int, float, str, bool):
                return value
            if isinstance(value, tuple):
                items = [walk(item) for item in items_of(value)]
                is_same = all(map(operator.is_, items, items_of(value)))
                return value if is_same else with_items(value, items)
            if kind is list:
                return [walk(item) for item in self.outside.contents(value)]
            if kind in (dict, OrderedDict, defaultdict):
                pairs = ((k, walk(x)) for k, x in snapshot(self.outside.contents(value)).items())
                return OrderedDict(pairs) if kind is OrderedDict else dict(pairs)
            if kind is deque:
                return deque(map(walk, self.outside.contents(value)), value.maxlen)
            if kind is slice:
                return slice(*walk((value.start, value.stop, value.step)))
            if kind is Run or kind is StagedFunction:
                raise self.hints.unstage(value.site)
            if kind is Text:
                return Text(walk(value.parts)) if keeps_text else text.text_of(self, value)
            return self.outside.contents(value).copy() if kind is set else leaf(value)

        return walk(value)

    def fixed(self, value: Any, is_compared: bool = False) -> Any:

        def leaf(item: Any) -> Any:
            if isinstance(item, Tensor):
                raise purity.NotPlain("tensor")
            if is_compared and isinstance(item, torch.SymInt) and item.node.has_hint():
                return item
            if numbers.is_dynamic(item):
                return numbers.exact(self, item)
            if isinstance(item, Indexed):
                return self.fixed(objects.fixed_range(self, item))
            if isinstance(item, Address):
                return self.identities.fixed(item)
            if self.arrays.is_array(item):
                return self.arrays.values(item)
            if isinstance(item, types.MethodType):
                return types.MethodType(leaf(item.__func__), self.key(item.__self__))
            if is_compared:
                self._fix_fields(item)
            elif isinstance(item, BaseException) and not purity.has_own_text(item):
                return exceptions.rebuilt(type(item), *self.fixed(self.attribute(item, "args")))
            elif not purity.is_plain(item, is_outside=self.outside.owns(item)):
                raise purity.NotPlain(objects.class_of(self, item).__name__)
            self.outside.pin(item)
            return item

        return self.convert(value, leaf)

    def _fix_fields(self, thing: Any) -> None:
        """An object that is not compared by identity is taken to be compared by its attributes."""
        kind = type(thing)
        is_by_identity = inherits(kind, "__eq__") and inherits(kind, "__hash__")
        if is_by_identity or purity.is_plain(thing, is_outside=self.outside.owns(thing)):
            return
        if builtin_base(kind) is not object or not hasattr(thing, "__dict__"):
            raise purity.NotPlain(kind.__name__)
        fields = self.outside.contents(objects.fields(self, thing))
        known = self.fixed(dict(fields), is_compared=True)
        if not self.outside.owns(thing):
            self.heap.touch(fields).update(
                {k: known[k] for k, x in fields.items() if not isinstance(x, CONTAINERS)}
            )
        elif self.heap.has_changed(fields):
            raise purity.NotPlain(kind.__name__)

    def sizes(self, items: Any) -> tuple[Any, ...]:
        return tuple(
            self.for_torch(x) if numbers.kind_of(x) is int else self.fixed(x) for x in items
        )

    def key(self, value: Any) -> Any:

        def leaf(item: Any) -> Any:
            if isinstance(item, Tensor):
                self.identities.note(item)
            return (
                item
                if isinstance(item, Tensor | Address)
                else self.fixed(self.static(item), is_compared=True)
            )

        return self.convert(value, leaf)

    # Calls into torch

    def for_torch(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            self.outside.pin_sizes(item)
        elif isinstance(item, Number):
            return numbers.symbol(self, item)
        elif isinstance(item, Indexed):
            return objects.fixed_range(self, item)
        elif type(item).__module__ == "numpy":
            return float(item) if isinstance(item, float) else self.fixed(item).copy()
        elif isinstance(item, torch.Generator):
            return draws.for_torch(self, item)
        return item

    def run_torch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.torch_calls += 1
        if self.torch_calls > MAX_CALLS:
            raise Unsupported(f"a program of more than {MAX_CALLS} calls into torch")
        symbols: list[Any] = []
        tensors: list[Tensor] = []

        def leaf(item: Any) -> Any:
            item = self.for_torch(item)
            if isinstance(item, Tensor):
                tensors.append(item)
            if isinstance(item, _compat.Symbolic) and not item.node.has_hint():
                symbols.append(item)
            return item

        # Beside tensors of floats, or with a dtype, it makes no difference that a number is an int.
        dtypes = [x.dtype for x in args if isinstance(x, Tensor)]
        if kwargs.get("dtype") or (dtypes and all(x.is_floating_point for x in dtypes)):
            given = self.convert((tuple(map(numbers.as_float, args)), kwargs), leaf)
        else:
            given = self.convert((args, kwargs), leaf)
        for _ in range(MAX_QUESTIONS):
            try:
                return self.record(function, *given)
            except Unsupported as refusal:
                sizes = {id(n): n for x in tensors for n in x.shape if not self.is_outer_size(n)}
                if refusal.__cause__ is None or not (symbols or sizes):
                    raise
                question = _compat.open_question(self.shapes, refusal.__cause__)
            if question is None:
                break
            # Many sizes share the answer to a question such as "is it empty?".
            _compat.assume(question if self.static(question) else torch.sym_not(question))
        # PyTorch needed the value of a number or a size.
        for size in sizes.values():
            _compat.assume(size == self.static(size))
        fix = functools.partial(self.convert, leaf=lambda item: leaf(self.static(item)))
        return self.record(function, *fix((args, kwargs)))
