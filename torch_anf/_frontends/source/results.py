"""Builds, after each run, the Python objects that hold a program's results."""

import copy
import enum
import functools
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C
from torch_anf._capture import history
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.trace import Value
from torch_anf._frontends.source import closures, exceptions, leaves, lists, numbers
from torch_anf._frontends.source.heap import refill, snapshot
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.state import Maker
from torch_anf._frontends.source.values import (
    MISSING,
    Fetched,
    Indexed,
    Intrinsic,
    Number,
    Run,
    StagedFunction,
    Text,
    builtin_base,
    has_run,
    like_tuple,
)

_CONSTANTS = (
    *(int, float, complex, str, bytes, range, frozenset, type, enum.Enum),
    *(types.NoneType, types.EllipsisType, types.ModuleType),
    *(
        types.FunctionType,
        types.BuiltinFunctionType,
        types.WrapperDescriptorType,
        types.MethodDescriptorType,
    ),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PLAIN_TENSORS = Tensor, torch.nn.Parameter
CONVERSIONS: dict[int, Callable[[Any], Any]] = {-1: lambda x: x, 115: str, 114: repr, 97: ascii}


@dataclass(eq=False)
class FromStep:
    """An object that a step between two pieces gives."""

    value: Value


class MadeByCall:
    """A stand-in for what a function returns, which is called once, after each run."""

    def recipe(self) -> tuple[Any, ...]:
        """The function and its arguments."""
        raise NotImplementedError


class _Run:
    """One run's results, and the objects that have been built from them so far."""

    __slots__ = ("fetched", "made", "results", "unfilled")

    def __init__(self, results: Sequence[Any], fetched: Sequence[Any]) -> None:
        self.results, self.fetched = results, fetched
        self.made: dict[int, Any] = {}  # An object that is held in two places is made once.
        self.unfilled: list[tuple[types.CellType, _Part]] = []


_Part = Callable[[_Run], Any]


class Template:
    def __init__(self, m: Machine, value: Any) -> None:
        self.operands: list[Any] = []  # What the run must give.
        self.values: list[Any] = []  # The fake or the number for each.
        self.lists: list[tuple[Run, Tensor]] = []  # Each with the result that has its items.
        self.make: Maker = functools.partial(_make, _Describer(m, self).part(value))

    def check_lists(self, m: Machine) -> None:
        """Restarts if the caller could tell that a staged list's items are copies."""
        for run, rows in self.lists:
            assert isinstance(run.sample, Tensor)
            others = [x for x in self.values if x is not None and x is not rows]
            others += [x.sample for x, _ in self.lists if x is not run]
            if not m.recorder.is_copy_harmless(run.sample, others):
                raise m.hints.unstage(run.site)


def _make(whole: _Part, results: Sequence[Any], fetched: Sequence[Any]) -> Any:
    made = whole(run := _Run(results, fetched))
    # Cells are filled last, since a closure often refers to what holds it.
    for cell, contents in run.unfilled:
        cell.cell_contents = contents(run)
    return made


class _Describer:
    """Its parts outlive the recording, so they hold on to nothing of it."""

    def __init__(self, m: Machine, template: Template) -> None:
        self._m = m
        self._template = template
        self._taken: dict[_Part, tuple[str, int]] = {}
        self._shared: dict[Any, tuple[Any, _Part]] = {}  # Each holds its object, to keep its id.

    def _result(self, value: Any, operand: Any) -> _Part:
        position = len(self._template.operands)
        self._template.operands.append(operand)
        self._template.values.append(value)
        return self._taking("results", position)

    def _taking(self, source: str, position: int) -> _Part:
        """An item of the run's `results` or `fetched`."""
        part: _Part = (
            (lambda run: run.results[position])
            if source == "results"
            else (lambda run: run.fetched[position])
        )
        self._taken[part] = source, position
        return part

    def _tuple(self, items: Sequence[Any]) -> _Part:
        """A step's many grads are taken all at once."""
        parts = [self.part(item) for item in items]
        places = [self._taken[part] for part in parts if part in self._taken]
        if len(places) == len(parts) > 1 and len({source for source, _ in places}) == 1:
            source, take = places[0][0], operator.itemgetter(*(position for _, position in places))
            return lambda run: take(getattr(run, source))
        match parts:  # A comprehension costs a call more.
            case []:
                return lambda _: ()
            case [a]:
                return lambda run: (a(run),)
            case [a, b]:
                return lambda run: (a(run), b(run))
            case [a, b, c]:
                return lambda run: (a(run), b(run), c(run))
        return lambda run: tuple([part(run) for part in parts])

    def part(self, value: Any) -> _Part:
        m = self._m
        if isinstance(value, Tensor):
            if (given := m.outside.input_for(value)) and given in m.outside.new_data:
                return self.part(Fetched(given.slot))
            if m.grads.is_freed(value):
                return self._once(id(value), value, self._freed)
            result = self._result(value, m.recorder.operand(m.recorder.faked(value)))
            return self._or_an_input(result, value)
        if isinstance(value, Number) and value.numpy:
            return self._call(numbers.class_of(m, value), [numbers.with_numpy_flag(value, False)])
        if numbers.may_be_int(value):
            return self._call(_int_or_float, [numbers.as_float(value), value.is_int])
        if numbers.is_dynamic(value):
            return self._result(None, numbers.operand(m, value))
        if m.outside.owns(value):
            value = Fetched(m.outside.slot_of(value))
        if isinstance(value, Fetched):
            position = len(m.wanted_slots)
            m.wanted_slots.append(value.slot)
            return self._taking("fetched", position)
        if isinstance(value, _CONSTANTS):
            return lambda _: value
        if isinstance(value, StagedFunction):
            raise m.hints.unstage(value.site)
        if isinstance(value, Indexed):
            return self.part(m.fixed(value))
        if isinstance(value, FromStep):
            return self._result(None, value.value)
        if isinstance(value, tuple | slice | Text | types.MethodType):
            return self._immutable(value)
        return self._once(id(value), value, self._mutable)

    def _or_an_input(self, result: _Part, tensor: Tensor) -> _Part:
        """A loop of no trips, or a branch, may give back an input. The caller must then get that
        very tensor, since a gradient for it also comes from its other uses."""
        m = self._m
        if m.recorder.is_transformed or not tensor.requires_grad:
            return result
        found = m.recorder.inputs_that_it_may_be(tensor)
        slots = [Fetched(given.slot) for given in map(m.outside.input_for, found) if given]
        if len(slots) < len(found) or not any(x.requires_grad for x in found):
            return result
        if site := m.recorder.blame_for_view_of_input(tensor):
            raise m.hints.assume_entry(site)
        first = len(m.wanted_slots)
        inputs = self._tuple(slots)
        m.candidates.append(range(first, len(m.wanted_slots)))
        return lambda run: _input_or(result(run), inputs(run))

    def _once(self, key: Any, value: Any, describe: Callable[[Any, int], _Part]) -> _Part:
        """The part that `describe` gives must put its object in `made`, under the given number."""
        if key not in self._shared:
            number = len(self._shared)

            def shared(run: _Run) -> Any:
                return run.made[number] if number in run.made else first(run)

            self._shared[key] = value, shared
            first = describe(value, number)
        return self._shared[key][1]

    def _freed(self, tensor: Tensor, number: int) -> _Part:
        """A result that backward() has been through, and for which nothing need be saved."""
        m = self._m
        inputs = map(m.outside.input_for, history.leaves_behind([tensor]).values())
        sources = tuple(Fetched(given.slot) for given in inputs if given)
        new = self._call(_C.with_freed_history, [m.run_torch(Tensor.detach, tensor), sources])
        return lambda run: run.made.setdefault(number, new(run))

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> _Part:
        given = self._tuple(arguments)
        return lambda run: function(*given(run))

    def _immutable(self, value: Any) -> _Part:
        if isinstance(value, types.MethodType):
            if isinstance(value.__func__, types.MethodDescriptorType | types.WrapperDescriptorType):
                return self._call(value.__func__.__get__, [value.__self__])
            return self._call(types.MethodType, [value.__func__, value.__self__])
        if isinstance(value, slice):
            return self._call(slice, [value.start, value.stop, value.step])
        if isinstance(value, Text):
            pieces = [(x, -1, "") if isinstance(x, str) else x for x in value.parts]
            formats = [piece[1:] for piece in pieces]
            return self._call(functools.partial(_text, formats), [piece[0] for piece in pieces])
        if type(value) is tuple:
            return self._tuple(value)
        model = like_tuple(value, [0] * len(value))
        return self._call(lambda *items: like_tuple(model, list(items)), value)

    def _mutable(self, value: Any, number: int) -> _Part:
        """The object is made empty and then filled, so that it may hold itself."""
        kind: Any = type(value)
        items: Any = None
        fields: Any = vars(value) if hasattr(value, "__dict__") else {}
        if kind.__module__ == "numpy":
            self._m.arrays.note_result(value)
            new: _Part = lambda _: copy.copy(value)  # noqa: E731
        elif has_run(value):
            new = self._list(value)
        elif isinstance(value, Closure):
            new, fields = self._function(value), {}
            items = closures.attributes_of(value)
        elif isinstance(value, MadeByCall):
            function, *arguments = value.recipe()
            new, fields = self._call(function, arguments), {}
        elif isinstance(value, BaseException):
            links = value.__cause__, value.__context__, value.__suppress_context__
            new = self._call(_exception, [kind, value.args, *links])
        elif isinstance(value, functools.partial):
            given = [kind, value.func, value.args, value.keywords]
            new = self._call(lambda k, f, args, named: k.__new__(k, f, *args, **named), given)
        elif kind is defaultdict:  # See State.callable for its factory.
            factory = value.default_factory and value.default_factory.function.args[0]
            new, items = self._call(defaultdict, [factory]), snapshot(value)
        elif kind in (list, set, dict, OrderedDict) or self._m.is_instance(value):
            base = builtin_base(kind)
            new = lambda _: base.__new__(kind)  # noqa: E731
            items = None if base is object else snapshot(value)
        else:
            raise Unsupported(
                f"a result of type {'function' if isinstance(value, Intrinsic) else kind.__name__}"
            )
        fill = closures.set_attributes if isinstance(value, Closure) else refill
        contents = self._contents(items) if items else None
        attributes = [(name, self.part(field)) for name, field in fields.items()]

        def make(run: _Run) -> Any:
            made: Any = new(run)
            run.made[number] = made
            if contents:
                fill(made, contents(run))
            for name, part in attributes:
                vars(made)[name] = part(run)
            return made

        return make

    def _contents(self, items: Any) -> _Part:
        if not isinstance(items, dict):
            return self._immutable(tuple(items))
        pairs = [(self.part(key), self.part(item)) for key, item in items.items()]
        return lambda run: {key(run): item(run) for key, item in pairs}

    def _list(self, items: list[Any]) -> _Part:
        first, tail = items[0], self.part(items[1:])
        if not isinstance(first.sample, Tensor):
            head = self._result(None, first.value)
            return lambda run: (head(run) or []) + tail(run)
        leaves.keep_leaves_out_of_joins(self._m, first.sample)
        # Autograd knows no lists, so its items leave as one tensor.
        if (rows := lists.rows(self._m, first)) is None:
            return tail
        stacked = self.part(rows)
        self._template.lists.append((first, rows))
        return lambda run: [row.clone() for row in stacked(run).unbind()] + tail(run)

    def _function(self, closure: Closure) -> _Part:
        m, outer = self._m, closure.scope.function
        code = closures.code_of(closure)
        names = self.part(m.outside.attribute(outer, "__globals__"))
        defaults = self.part(closure.defaults or None)
        cells = []
        for name in code.co_freevars:
            if (variables := closures.variables_with(closure, name)) is None:
                index = outer.__code__.co_freevars.index(name)
                cells.append(self.part(m.outside.attribute(outer, "__closure__")[index]))
            else:
                contents = closures.final_value(m, variables, name)
                cells.append(self._once((id(variables), name), contents, self._cell))
        return lambda run: types.FunctionType(
            code, names(run), None, defaults(run), tuple([cell(run) for cell in cells])
        )

    def _cell(self, value: Any, number: int) -> _Part:
        contents = None if value is MISSING else self.part(value)

        def make(run: _Run) -> types.CellType:
            cell = run.made[number] = types.CellType()
            if contents:
                run.unfilled.append((cell, contents))
            return cell

        return make


def _input_or(result: Tensor, inputs: Sequence[Any]) -> Tensor:
    return next((x for x in inputs if has_same_elements(result, x)), result)


def has_same_elements(a: Any, b: Any) -> bool:
    """At the same addresses. A tensor that is empty, or that export is tracing, has none."""
    are_real = type(a) in _PLAIN_TENSORS and type(b) in _PLAIN_TENSORS
    return are_real and a.is_set_to(b) and a.numel() > 0


def _text(formats: list[Any], *values: Any) -> str:
    return "".join(format(CONVERSIONS[how](x), spec) for x, (how, spec) in zip(values, formats))


def _int_or_float(value: float, is_int: bool) -> float:
    return int(value) if is_int else value


def _exception(kind: type, args: Any, cause: Any, context: Any, hides_context: bool) -> Any:
    made = exceptions.rebuilt(kind, *args)
    made.__cause__, made.__context__, made.__suppress_context__ = cause, context, hides_context
    return made
