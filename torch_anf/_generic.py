"""Functions over types and trees. The choice and the walk are the ones that gradient code uses."""

from collections.abc import Callable
from typing import Any

from torch_anf import _C
from torch_anf._frontends.source.registry import intrinsic

Function = Callable[..., Any]


class MultitypeFuncGraph:
    """A function with one overload for each combination of argument types."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._table = _C.Overloads(name)
        self._overloads: list[Function] = []

    def register(self, *classes: type) -> Callable[[Function], Function]:
        """A decorator for the overload that takes these classes, or subclasses of them."""
        if not all(isinstance(kind, type) for kind in classes):
            raise TypeError(f"{self.name}.register takes classes, not {classes}")

        def add(overload: Function) -> Function:
            self._table.add(classes, len(self._overloads))
            self._overloads.append(overload)
            return overload

        return add

    def __call__(self, *args: Any) -> Any:
        return self._overloads[choose(self._table, tuple(type(x) for x in args))](*args)


class HyperMap:
    """Applies a function to the leaves of tuples, lists and dicts that have one structure.

    Without a function of its own, it takes one as its first argument.
    """

    def __init__(self, function: Function | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        function, trees = (args[0], args[1:]) if self._function is None else (self._function, args)
        return hyper_map(function, trees)


def choose(table: _C.Overloads, classes: tuple[type, ...]) -> int:
    return table.choose(classes)


def hyper_map(function: Function, trees: Any) -> Any:
    return _C.hyper_map(function, trees)


# Inside compiled code


@intrinsic(choose)
def _choose(m: Any, table: Any, classes: Any) -> int:
    m.outside.pin(table)
    found: int = m.run_python(table.choose, classes)
    return found


@intrinsic(hyper_map)
def _hyper_map(m: Any, function: Any, trees: Any) -> Any:
    return m.run_python(hyper_map, m.callable(function), m.convert(trees, lambda x: x))
