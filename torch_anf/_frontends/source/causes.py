"""Says which value failed a recording's guards, and which line of the program read it."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_anf._capture.fallback import Location
from torch_anf._frontends.source.values import MISSING

Cause = tuple[str, Location | None]


@dataclass
class SizeChecks:
    """What a recording relies on about its inputs' symbolic sizes."""

    # For each size or stride: its slot, dimension and whether it is a stride; its name; its symbol.
    places: list[tuple[tuple[int, int, bool], str, Any]]
    guards: list[tuple[Any, Location]]  # sympy relations, with the lines that made them.

    def cause(self, slots: Sequence[Any]) -> Cause:
        values, names = {}, {}
        for (slot, dim, is_stride), name, symbol in self.places:
            value = slots[slot].stride(dim) if is_stride else slots[slot].size(dim)
            if value < 2 and not is_stride:
                return f"{name} is {value}", None
            if symbol.is_Symbol:
                values[symbol], names[symbol] = value, name
        for guard, location in self.guards:
            if guard.free_symbols <= values.keys() and not guard.xreplace(values):
                symbols = sorted(guard.free_symbols, key=names.__getitem__)
                return " and ".join(f"{names[x]} is {values[x]}" for x in symbols), location
        return "the order of an input's strides changed", None


@dataclass
class Causes:
    """It holds nothing of the call that was recorded, since it lasts as long as the variant."""

    steps: list[tuple[str, int, Any]]
    names: list[str]
    locations: list[Location | None]
    sizes: SizeChecks

    def of(self, position: int, slots: Sequence[Any]) -> Cause:
        """For the step that failed, given what the steps before it fetched."""
        if position < 0:
            return "grad mode, autocast or another mode changed", None
        action, slot, expected = self.steps[position]
        if action == "sizes":
            return self.sizes.cause(slots)
        if action == "distinct":
            return "two objects that the code tells apart are now one", None
        change = _change(action, expected, slots[slot])
        return f"{self.names[position] or 'an argument'} {change}", self.locations[position]


def _change(action: str, expected: Any, found: Any) -> str:
    if action == "tensor" and type(found).__name__ in ("Tensor", "Parameter"):
        return _tensor_change(expected, found)
    if action in ("equals", "is"):
        return f"changed from {_text(expected)} to {_text(found)}"
    if action == "length":
        return f"changed its length from {expected} to {len(found)}"
    if action == "keys":
        return "changed its keys"
    if action in ("same", "other"):
        return f"is {'no longer' if action == 'same' else 'now'} the same object as another value"
    return "holds more than ints" if action == "integers" else f"became {_text(found)}"


def _tensor_change(expected: Any, found: Tensor) -> str:
    (dtype, device, sizes, _), _, requires_grad, is_leaf, *_ = expected
    if found.is_nested or found.dim() != len(sizes):
        return f"changed its rank from {len(sizes)} to {found.dim()}"
    for dim, size in enumerate(sizes):
        if size not in (-1, found.size(dim)):
            return f"changed its size in dimension {dim} from {size} to {found.size(dim)}"
    facts = {"dtype": dtype, "device": device, "requires_grad": requires_grad, "is_leaf": is_leaf}
    for name, before in facts.items():
        if getattr(found, name) != before:
            return f"changed its {name} from {before} to {getattr(found, name)}"
    return "changed its layout"


def _text(value: Any) -> str:
    """Never by the user's own __repr__, which may do anything."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return reprlib.repr(value)
    return "nothing" if value is MISSING else f"a {type(value).__name__}"
