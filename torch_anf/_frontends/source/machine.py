"""The state of one recording, and the two boundaries: calls into torch, and calls into Python."""

import ast
import contextlib
import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.interpreter import Runner
from torch_anf._capture.trace import Value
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
from torch_anf._frontends.source.addresses import Identities
from torch_anf._frontends.source.arrays import Arrays
from torch_anf._frontends.source.callees import CodeTable
from torch_anf._frontends.source.heap import CONTAINERS, Heap, snapshot
from torch_anf._frontends.source.identity import JoiningRecorder
from torch_anf._frontends.source.iterators import Iterators
from torch_anf._frontends.source.outside import Outside
from torch_anf._frontends.source.results import Maker, Template
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.values import (
    Address,
    Diverges,
    Indexed,
    Intrinsic,
    Lessons,
    Number,
    Raised,
    Restart,
    Run,
    Site,
    StagedFunction,
    Text,
    builtin_base,
    inherits,
    items_of,
    with_items,
)

MAX_DECISIONS = 32  # Run-time values that one compiled variant may assume.
MAX_QUESTIONS = 4  # That one torch function may ask of sizes, before they are taken as constants.
MAX_CALLS = 200_000  # Of torch functions, once everything has been unrolled and inlined.

_OURS = (Raised, Restart, Diverges, Unsupported, RecursionError)


@dataclass
class Exit:
    """A way out of a run: the user's exception or, without one, a wrong assumption."""

    location: Location
    error: Maker | None = None


class Machine:
    def __init__(
        self,
        name: str,
        location: Location,
        root: tuple[Any, ...],
        lessons: Lessons,
        history: dict[Hashable, Any],
        probe: Callable[["Machine", Any], Any],
    ) -> None:
        self.lessons = lessons
        self.heap = Heap(lessons)
        self.shapes = _compat.OwnShapes()
        self.recorder = JoiningRecorder(name, location, self.heap.clock)
        self.runner = Runner(self.recorder, trusts_functions=False)
        self.runner.gradients.is_present = lambda value: self.static(Number(value, bool))
        self.outside = Outside(self, root, history)
        self.recorder.draw = functools.partial(draws.draw, self)
        self.identities = Identities(self)
        self.callees = CodeTable()
        self.iterators = Iterators(self)
        self.arrays = Arrays(self)
        self.hidden_settings = _compat.hidden_settings()
        self.questions: dict[Hashable, Callable[[Any], Any]] = {}  # See settings.py.
        self.inference_modes: list[bool] = []  # The grad mode from before each that is open.
        self.regions: list[Site] = []
        self.activations: list[calls.Activation] = []
        self.exits: list[Exit] = []
        self.wanted_slots: list[int] = []
        self.effects: list[tuple[Any, ...]] = self.heap.born([])  # Carried out after a run.
        self.has_effects = False  # Those or writes to outside objects. Known at the end.
        self.context: dict[Any, Any] = self.heap.born({})  # What context variables were set to.
        self.handling: list[BaseException] = []
        self.handlers: list[Location] = []  # The `try` statements that operators ran inside.
        self.open_handlers = 0
        self.has_numpy_floats = False  # Among run-time numbers. They give inf where Python raises.
        self.is_raising = False  # While a `raise` statement is being evaluated.
        self.shown: list[tuple[Tensor, int]] = []  # In a text, with the count of writes by then.
        self.generators: dict[int, torch.Generator] = {}  # Those that torch has been given.
        self.folded: list[Value] = []  # Tensors whose values the recording relies on.
        self.decisions = 0
        self.torch_calls = 0
        # Whether to go on after an error in a function's statement. Only `explain` does.
        self.passes_over: Callable[[Exception, Any, ast.stmt], bool] = lambda *_: False
        self._probe = probe

    # Calls, for the modules that calls.py itself uses

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, function, args, kwargs)

    def attribute(self, thing: Any, name: str, *default: Any) -> Any:
        return objects.attribute(self, thing, name, *default)

    def iterate(self, thing: Any) -> Iterator[Any]:
        return objects.iterate(self, thing)

    def callable(self, function: Any) -> Any:
        """A form that Python's own functions can call back."""
        return None if function is None else functools.partial(self.call, function)

    # Objects

    def is_stand_in(self, value: Any) -> bool:
        return isinstance(
            value, Closure | StagedFunction | Intrinsic | Indexed | Text | types.GeneratorType
        )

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

    def is_outer_size(self, size: Any) -> bool:
        return not isinstance(size, torch.SymInt) or bool(size.node.has_hint())

    # From run-time values to Python's

    def can_pin(self, number: Any) -> bool:
        """Whether to take a number as a constant, under a guard."""
        if not isinstance(number, Number) or number.hint is None:
            return False
        return not any([self.outside.guards.has_varied(source) for source in number.sources])

    def static(self, number: Any, lightly: bool = False) -> Any:
        """A number's value. `lightly` assumes this value alone, and not what it is made from."""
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
            raise self.lessons.unstage(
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

    def check_repeatable(self) -> None:
        """To learn a value, or after assuming a wrong one, the program so far is run again."""
        if op := self.recorder.effect:
            raise Unsupported(
                f"code whose form depends on a run-time value, after the effect of {op}"
            )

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
        """Restarts if the program could tell that a join has made a new tensor."""
        lessons, recorder = self.lessons, self.recorder
        if not constants.are_unwritten(self, self.folded):
            lessons.folds_constants = False
            raise Restart
        if any(recorder.may_be_written_since(*shown) for shown in self.shown):
            lessons.copies_shown = True
            raise Restart
        if site := recorder.blame_for_writes():
            raise lessons.unstage(site)
        if site := recorder.blame_for_gradients() or recorder.blame_for_results(results):
            # Outside its loop, the last trip has the edges that eager gives it.
            is_counted = isinstance(site, ast.For)
            raise lessons.learn(lessons.last_peeled if is_counted else lessons.unstaged, site, site)

    def convert(self, value: Any, leaf: Callable[[Any], Any], keeps_text: bool = False) -> Any:
        """The value with its containers read, and `leaf` applied to everything inside."""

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
                raise self.lessons.unstage(value.site)
            if kind is Text:
                return Text(walk(value.parts)) if keeps_text else text.text_of(self, value)
            return self.outside.contents(value).copy() if kind is set else leaf(value)

        return walk(value)

    def fixed(self, value: Any, is_compared: bool = False) -> Any:
        """The value as plain Python, which it is then assumed to be on every call.

        Python's own code could read anything from an object, unguarded. So it is given only the
        kinds that hold nothing that changes, unless all that it will do is compare or hash them.
        """

        def leaf(item: Any) -> Any:
            if isinstance(item, Tensor):
                raise purity.NotPlain("tensor")
            if is_compared and isinstance(item, torch.SymInt) and item.node.has_hint():
                return item
            if numbers.is_dynamic(item):
                return self.static(item)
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
        """The items of a torch.Size, which holds symbols as well as ints."""
        return tuple(
            self.for_torch(x) if numbers.kind_of(x) is int else self.fixed(x) for x in items
        )

    def key(self, value: Any) -> Any:
        """As `fixed`, for a dict or a set, where a tensor counts by its identity."""

        def leaf(item: Any) -> Any:
            if isinstance(item, Tensor):
                self.identities.note(item)
            return (
                item
                if isinstance(item, Tensor | Address)
                else self.fixed(self.static(item), is_compared=True)
            )

        return self.convert(value, leaf)

    # The boundaries

    def attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls it on the arguments as they are. Its errors are the program's own."""
        try:
            return function(*args, **kwargs)
        except _OURS:
            raise
        except Exception as error:
            if _compat.is_undecidable(error):
                raise Unsupported(
                    "a choice that depends on a size known only at run time"
                ) from None
            error.__context__ = None
            raise Raised(error) from None

    def run_python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `attempt`, for what may make a container or an iterator."""
        result = self.attempt(function, *args, **kwargs)
        if isinstance(result, (*CONTAINERS, Iterator)) and not self.outside.owns(result):
            self.heap.born(result)
        return result

    def run_outside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `run_python`, for what may make lasting objects, which must be no fakes."""
        with _compat.without_modes():
            return self.run_python(function, *args, **kwargs)

    def for_torch(self, item: Any) -> Any:
        """What a torch function takes in the place of one of our values."""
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
        """Records the operators that a torch function calls."""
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

    def record(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any, is_step: bool = True
    ) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        required_grad = first is not None and first.requires_grad
        self.runner.follow_symbols()
        try:
            with self.recorder.step() if is_step else contextlib.nullcontext():
                result = function(*args, **kwargs)
        except _OURS:
            raise
        except Exception as error:
            raise RecordingError.of(error) from error
        if first is not None and first.requires_grad != required_grad:
            self.recorder.follow_requires_grad(first)
        return self.heap.born(result) if type(result) is list else result
