"""Formatted strings. One that holds run-time values is put together only if it is ever needed."""

import string
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torch_anf._frontends.source import numbers
from torch_anf._frontends.source.results import CONVERSIONS
from torch_anf._frontends.source.values import MISSING, Text

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine


def is_late(m: "Machine", value: Any) -> bool:
    """Whether only a run can give the value's text."""
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    if not isinstance(value, Text):
        m.convert(value, note)
    return isinstance(value, Text) or any(
        [isinstance(x, Tensor) or (numbers.is_dynamic(x) and not m.can_pin(x)) for x in leaves]
    )


def formatted(m: "Machine", parts: list[Any]) -> Any:
    """A part is a string, or a value with its conversion and format, as in an f-string."""
    has_late = any([is_late(m, part[0]) for part in parts if isinstance(part, tuple)])
    return Text(parts) if has_late else text_of(m, Text(parts))


def from_template(m: "Machine", template: Any, /, *args: Any, **kwargs: Any) -> Any:
    """str.format, for the templates whose fields are plain names or positions."""
    if type(template) is not str or not any([is_late(m, x) for x in (*args, *kwargs.values())]):
        return MISSING
    pieces = m.run_python(list, string.Formatter().parse(template))
    names = [name for _, name, _, _ in pieces if name is not None]
    if not any(names):
        names = list(map(str, range(len(names))))
    values = {str(position): x for position, x in enumerate(args)} | kwargs
    parts: list[Any] = []
    for literal, name, spec, conversion in pieces:
        parts.append(literal)
        if name is not None:
            value, how = values.get(names.pop(0), MISSING), ord(conversion) if conversion else -1
            if value is MISSING or "{" in spec or how not in CONVERSIONS:
                return MISSING
            parts.append((value, how, spec))
    return Text(parts)


def text_of(m: "Machine", text: Text) -> str:
    return "".join(
        part
        if isinstance(part, str)
        else m.run_python(format, CONVERSIONS[part[1]](m.fixed(part[0])), part[2])
        for part in text.parts
    )
