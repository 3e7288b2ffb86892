"""Builds, after each run, the Python objects that hold a program's results."""

import copy
import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import cuts, lists, numbers
from torch_anf._frontends.source.heap import refill, snapshot
from torch_anf._frontends.source.values import Indexed, Text, has_run, like_tuple

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine

# Takes the run's results and the objects that the reader fetched.
Maker = Callable[[Sequence[Any], Sequence[Any]], Any]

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
CONVERSIONS: dict[int, Callable[[Any], Any]] = {-1: lambda x: x, 115: str, 114: repr, 97: ascii}


class Template:
    def __init__(self, m: "Machine", value: Any) -> None:
        self.operands: list[Any] = []  # What the run must give.
        self.values: list[Any] = []  # The fake or the number for each.
        self.make = _Describer(m, self).maker(value)


class _Describer:
    """Its makers outlive the recording, so they hold on to nothing of it."""

    def __init__(self, m: "Machine", template: Template) -> None:
        self._m = m
        self._template = template

    def _result(self, value: Any, operand: Any) -> Maker:
        position = len(self._template.operands)
        self._template.operands.append(operand)
        self._template.values.append(value)
        return lambda results, _: results[position]

    def maker(self, value: Any) -> Maker:
        m = self._m
        if isinstance(value, Tensor):
            return self._result(value, m.recorder.operand(m.recorder.faked(value)))
        if numbers.is_dynamic(value):
            return self._result(None, numbers.operand(m, value))
        if m.outside.owns(value):
            position = len(m.wanted_slots)
            m.wanted_slots.append(m.outside.slot_of(value))
            return lambda _, fetched: fetched[position]
        if isinstance(value, _CONSTANTS):
            return lambda *_: value
        if type(value).__module__ == "numpy":
            return lambda *_: copy.copy(value)
        if has_run(value):
            return self._list(value)
        if isinstance(value, Indexed):
            return self.maker(m.fixed(value))
        return self._composite(value)

    def _list(self, items: list[Any]) -> Maker:
        run, tail = items[0], self.maker(items[1:])
        if not isinstance(run.sample, Tensor):
            head = self._result(None, run.value)
            return lambda *given: (head(*given) or []) + tail(*given)
        cuts.keep_leaves_out_of_joins(self._m, run.sample)
        # Autograd knows no lists, so its items leave as one tensor.
        if (rows := lists.rows(self._m, run)) is None:
            return tail
        stacked = self.maker(rows)
        return lambda *given: [row.clone() for row in stacked(*given).unbind()] + tail(*given)

    def _composite(self, value: Any) -> Maker:
        kind: Any = type(value)
        keys: list[Any] | None = None
        fields: dict[str, Any] = {}
        items: Any = ()
        join: Callable[[list[Any]], Any]
        if isinstance(value, Text):
            parts = [(part, -1, "") if isinstance(part, str) else part for part in value.parts]
            items, formats = [part[0] for part in parts], [part[1:] for part in parts]
            join = lambda made: "".join(  # noqa: E731
                format(CONVERSIONS[how](x), spec) for x, (how, spec) in zip(made, formats)
            )
        elif isinstance(value, tuple):
            model = like_tuple(value, [0] * len(value))
            items, join = value, lambda made: like_tuple(model, made)
        elif isinstance(value, BaseException):
            items, fields, join = value.args, vars(value), lambda made: _exception(kind, made)
        elif kind is slice:
            items, join = (value.start, value.stop, value.step), lambda made: slice(*made)
        elif kind in (list, set):
            items, join = value, kind
        elif kind in (dict, OrderedDict) or self._m.is_instance(value):
            fields = vars(value) if kind is not dict else {}
            items = snapshot(value) if isinstance(value, list | dict) else ()
            if isinstance(items, dict):
                keys, items = list(items), [*items.values(), *items]
            count = None if keys is None else len(keys)
            join = lambda made: _instance(kind, made, count)  # noqa: E731
        else:
            raise Unsupported(f"a result of type {getattr(kind, '__name__', kind)}")
        makers = [self.maker(item) for item in items]
        field_makers = {name: self.maker(field) for name, field in fields.items()}

        def make(*given: Sequence[Any]) -> Any:
            made = join([maker(*given) for maker in makers])
            for name, maker in field_makers.items():
                vars(made)[name] = maker(*given)
            return made

        return make


def _exception(kind: Any, arguments: list[Any]) -> Any:
    return kind.__new__(kind, *arguments)


def _instance(kind: Any, items: list[Any], keys: int | None) -> Any:
    """A dict's values are followed by its keys."""
    base: Any = next(b for b in (OrderedDict, dict, list, object) if issubclass(kind, b))
    made = base.__new__(kind)
    if base is not object:
        refill(made, items if keys is None else dict(zip(items[keys:], items[:keys])))
    return made
