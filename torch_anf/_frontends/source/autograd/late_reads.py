"""Notes the Python state that a backward or a hook reads.

Eager reads it when backward runs. A rule in the IR has read it where the Function was applied, so
the rule is right only for as long as that state stays the same.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Location, UnsupportedError
from torch_anf._frontends.source import closures
from torch_anf._frontends.source.guarded_inputs import GuardedInputs
from torch_anf._frontends.source.heap import CONTAINERS, snapshot
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.patterns import are_same
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.values import MISSING, Number

# The program's own text is taken to stay as it is between a forward and its backward.
_CODE = (
    *(types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType, types.CodeType),
    *(staticmethod, classmethod, property, types.CellType, type(MISSING)),
    *(types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
    *(_compat.OpOverload, _compat.OpOverloadPacket),
)


def _entry(table: dict[Any, Any], key: Any) -> list[Any]:
    return [dict.get(table, key, MISSING)]


def _attribute(thing: Any, name: str) -> list[Any]:
    return [getattr(thing, name, MISSING)]


def _cell(cell: types.CellType, _: str) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # It is empty.
        return [MISSING]


def _items(container: Any, _: None = None) -> list[Any]:
    copy = snapshot(container)
    return [*copy, *copy.values()] if isinstance(copy, dict) else list(copy)


def _is_same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(map(_is_same_item, old, new))


def _is_same_item(old: Any, new: Any) -> bool:
    return are_same(old, new) or (type(old) is type(new) is tuple and _is_same(old, new))


def _is_switch(value: Any, is_item: bool) -> bool:
    return isinstance(value, bool) or (is_item and isinstance(value, Number))


@dataclass
class Reads:
    """What one rule has read."""

    # Each as a function that reads it from the real object, with its arguments.
    outside: dict[Any, tuple[Callable[[Any, Any], list[Any]], Any, Any]] = field(
        default_factory=dict
    )
    # Each as a function that reads it in the recording, and what that gave.
    recorded: list[tuple[Callable[[], list[Any]], list[Any]]] = field(default_factory=list)
    # Whether it has read a flag, or a number in a list or dict. Those are there to be changed.
    has_switch: bool = False

    def note(self, read: Callable[[], list[Any]]) -> None:
        self.recorded.append((read, read()))

    def still_hold(self) -> bool:
        """Whether the program has left all of it alone so far."""
        return all(_is_same(old, read()) for read, old in self.recorded)

    def note_reachable(self, m: Machine, roots: Sequence[Any]) -> None:
        """Of what the program has made, all that these lead to counts as read."""
        todo, seen = list(roots), set()
        while todo:
            if id(item := todo.pop()) in seen or m.outside.owns(item):
                continue
            seen.add(id(item))
            count = len(self.recorded)
            if isinstance(item, Closure):
                for name in closures.code_of(item).co_freevars:
                    if (variables := closures.variables_with(item, name)) is not None:
                        self.note(functools.partial(_entry, variables, name))
                todo += [*item.defaults, *item.keyword_defaults.values()]
            elif isinstance(item, types.MethodType):
                todo += [item.__func__, item.__self__]
            elif isinstance(item, functools.partial):
                todo += [item.func, *item.args, item.keywords]
            elif isinstance(item, tuple):
                todo += item
            elif isinstance(item, CONTAINERS) or m.is_instance(item):
                for part in m.parts_of(item):
                    self.note(functools.partial(_items, part))
            todo += [found for _, values in self.recorded[count:] for found in values]


class _Listener:
    """Stands in for the machine's `GuardedInputs`, and passes everything on to it."""

    def __init__(self, outside: GuardedInputs, reads: Reads) -> None:
        vars(self).update(_outside=outside, _reads=reads)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outside, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._outside, name, value)

    def _note(self, read: Callable[[], Any], real: Any, owner: Any, key: Any) -> Any:
        found = read()
        is_structure = isinstance(key, str) and key.startswith("__")
        if not is_structure and (id(owner), key) not in self._reads.outside:
            self._reads.note(lambda: [read()])
            if not isinstance(found, _CODE):
                self._reads.outside[id(owner), key] = real, owner, key
                is_item = real is _entry and not self._is_namespace(owner)
                self._reads.has_switch |= _is_switch(found, is_item)
        return found

    def _is_namespace(self, table: dict[Any, Any]) -> bool:
        name = self._outside.name_of(self._outside.slot_of(table))
        return name == "__dict__" or "__builtins__" in table

    def entry(self, table: Any, key: Any) -> Any:
        return self._note(functools.partial(self._outside.entry, table, key), _entry, table, key)

    def attribute(self, thing: Any, name: str) -> Any:
        read = functools.partial(self._outside.attribute, thing, name)
        return self._note(read, _attribute, thing, name)

    def variable(self, cell: types.CellType, name: str) -> Any:
        read = functools.partial(self._outside.variable, cell, name)
        return self._note(read, _cell, cell, "cell_contents")

    def inherited(self, owner: type, name: str, real: Any) -> Any:
        read = functools.partial(self._outside.inherited, owner, name, real)
        return self._note(read, _attribute, owner, name)

    def contents(self, container: Any) -> Any:
        mirror = self._outside.contents(container)
        if mirror is not container and (id(container), None) not in self._reads.outside:
            self._reads.outside[id(container), None] = _items, container, None
            self._reads.note(functools.partial(_items, mirror))
            values = mirror.values() if isinstance(mirror, dict) else mirror
            self._reads.has_switch |= any(_is_switch(value, is_item=True) for value in values)
        return mirror


@contextlib.contextmanager
def listening(m: Machine, reads: Reads) -> Iterator[None]:
    outside = m.outside
    m.outside = _Listener(outside, reads)  # type: ignore[assignment]
    try:
        yield
    finally:
        m.outside = outside


def check_before_backward(
    file: str, line: int, reads: Sequence[tuple[Any, Any, Any]], *results: Tensor
) -> None:
    """Runs after each call, for a rule that had to stay in the IR though it reads outside state."""
    before = [read(owner, key) for read, owner, key in reads]

    def check(_: Any) -> None:
        for (read, owner, key), old in zip(reads, before):
            if not _is_same(old, read(owner, key)):
                raise UnsupportedError(_changed(Location(file, line), key))

    for node in {result.grad_fn for result in results}:
        if node is not None:
            node.register_prehook(check)


def _changed(location: Location, key: Any) -> str:
    what = repr(key) if isinstance(key, str) and key != "cell_contents" else "a variable"
    return (
        f"{location.file}:{location.line}: a compiled backward or hook reads {what}, which has "
        "changed since forward. Make the change before the call, or leave this code uncompiled"
    )
