"""Formatted strings. One that holds run-time values is put together only if it is ever needed."""

import string
from typing import Any

from torch import Tensor

from torch_anf._frontends.source import numbers, objects, purity
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.results import CONVERSIONS
from torch_anf._frontends.source.values import MISSING, Raised, Text, inherits

PLAIN, STR, REPR, ASCII = -1, *map(ord, "sra")  # The conversions, as the syntax tree has them.

# Each method gives way to the next, unless the class defines it.
_METHODS = {PLAIN: ("__format__", "__str__", "__repr__"), STR: ("__str__", "__repr__")}


def _own_text(m: Machine, value: Any, conversion: int, spec: str) -> Any:
    """What the methods of the value's class make of it. MISSING if they are not in Python."""
    if isinstance(value, Tensor) or numbers.is_dynamic(value) or m.is_stand_in(value):
        return MISSING
    if purity.is_plain(value, is_outside=True) and not purity.is_users(type(value)):
        return MISSING
    for name in _METHODS.get(conversion, ("__repr__",)):
        method = objects.special(m, value, name)
        if method and isinstance(value, tuple) and not purity.is_users(method.__func__):
            return MISSING  # A named tuple's.
        if method:
            made = m.call(method, spec) if name == "__format__" else m.call(method)
            if not isinstance(made, str | Text):
                raise Raised(TypeError(f"{name} returned non-string"))
            if conversion == ASCII:
                made = m.fixed(made).encode("ascii", "backslashreplace").decode()
            return made if name == "__format__" else field(m, made, PLAIN, spec)
        if not inherits(type(value), name):
            break
    return MISSING


def _shown(m: Machine, value: Any) -> tuple[Any, bool]:
    """The value as it is now, and whether only a run can give its text."""
    late: list[Any] = []

    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            late.append(item)
            if m.hints.copies_shown:
                return m.run_torch(Tensor.clone, item)
            m.shown.append((item, m.recorder.write_count))
            return item
        is_object = not numbers.is_dynamic(item) and not purity.is_plain(item, is_outside=True)
        if (is_object and m.is_raising) or (numbers.is_dynamic(item) and not m.can_pin(item)):
            late.append(item)
            return item
        return m.fixed(item)

    now = m.convert(value, leaf, keeps_text=True)
    return now, bool(late)


def field(m: Machine, value: Any, conversion: int = PLAIN, spec: str = "") -> str | Text:
    """One `{value!conversion:spec}`."""
    if isinstance(value, Text) and conversion in (PLAIN, STR) and not spec:
        return value
    if not m.is_raising and (own := _own_text(m, value, conversion, spec)) is not MISSING:
        return own  # type: ignore[no-any-return]
    if isinstance(value, BaseException) and conversion in (PLAIN, STR):
        args = m.attribute(value, "args")
        if len(args) == 1 and type(value).__str__ is BaseException.__str__:
            return field(m, args[0], STR, spec)
    return native_field(m, value, conversion, spec)


def native_field(m: Machine, value: Any, conversion: int = PLAIN, spec: str = "") -> str | Text:
    """As Python itself formats it, now or after the run."""
    value, is_late = _shown(m, value)
    return (
        Text([(value, conversion, spec)]) if is_late else _native_text(m, value, conversion, spec)
    )


def joined(pieces: list[str | Text]) -> str | Text:
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(pieces)  # type: ignore[arg-type]
    return Text([part for x in pieces for part in (x.parts if isinstance(x, Text) else [x])])


def from_template(m: Machine, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    """str.format, for the templates whose fields are plain names or positions."""
    if type(template) is not str:
        return MISSING
    pieces = m.run_python(list, string.Formatter().parse(template))
    names = [name for _, name, _, _ in pieces if name is not None]
    if not any(names):
        names = list(map(str, range(len(names))))
    values = {str(position): x for position, x in enumerate(args)} | kwargs
    fields = [
        (ord(how) if how else PLAIN, spec) for _, name, spec, how in pieces if name is not None
    ]
    if not values.keys() >= set(names) or any(
        "{" in s or how not in CONVERSIONS for how, s in fields
    ):
        return MISSING
    texts = iter([field(m, values[name], *how) for name, how in zip(names, fields)])
    parts: list[Any] = []
    for literal, name, _, _ in pieces:
        parts += [literal] if name is None else [literal, next(texts)]
    return joined(parts)


def _native_text(m: Machine, value: Any, conversion: int, spec: str) -> str:
    m.arrays.note_shown(value := m.fixed(value))
    made: str = m.attempt(format, m.attempt(CONVERSIONS[conversion], value), spec)
    return made


def text_of(m: Machine, text: Text) -> str:
    def piece(value: Any, conversion: int, spec: str) -> Any:
        if (own := _own_text(m, value, conversion, spec)) is not MISSING:
            return m.fixed(own)
        return _native_text(m, value, conversion, spec)

    return "".join(part if isinstance(part, str) else piece(*part) for part in text.parts)
