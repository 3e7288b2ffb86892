"""The checks that say whether a recording holds for a later call, and the sizes that may vary."""

import itertools
import types
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture.fallback import Location
from torch_anf._capture.log import CompilationLog
from torch_anf._capture.sizes import UNKNOWN
from torch_anf._capture.trace import Value
from torch_anf._frontends.source.causes import Causes, SizeChecks
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import MISSING

_FETCHES = ("object", "item", "attribute", "inherited", "call")
# Each runs the program so far. Past this, sizes that meet are taken to be equal, under a check.
_MOST_PROBES = 8


@dataclass(eq=False)
class Input:
    """A tensor, number or list of ints that the graph takes."""

    slot: int
    real: Any
    value: Value
    stand_in: Any = None
    check: int = 0  # The position of the step that checks it, which is filled in at the end.
    sizes: list[Any] = field(default_factory=list)  # Symbols, where they have been seen to vary.
    strides: list[Any] = field(default_factory=list)
    # The dimensions that every use so far has selected from, and those that a loop walks.
    selected: set[int] = field(default_factory=set)
    walked: set[int] = field(default_factory=set)
    gains_grad: bool = False
    is_rate: bool = False  # An optimiser's learning rate, which is taken to vary from the start.


class Reads(Protocol):
    """What has been read from outside, by slot. See guarded_inputs.py."""

    paths: list[Hashable]
    reals: list[Any]
    inputs: list[Input]
    pins: set[Any]

    def name_of(self, slot: int) -> str: ...


class Guards:
    def __init__(self, m: State, outside: Reads, history: dict[Hashable, Any]) -> None:
        self._m = m
        self._outside = outside
        self._history = history  # What earlier recordings saw at each path.
        self.seen: dict[Hashable, Any] = {}
        self.steps: list[tuple[str, int, Any]] = []
        self.distinct: set[int] = set()  # Slots of which no two may hold one object.
        self.settings: dict[Any, None] = {}  # Functions whose results must stay as they are now.
        self.log: CompilationLog | None = None
        self.locations: list[Location] = []  # Of each step.
        self._symbols = 0
        self._size_guards: list[tuple[Any, Location]] = []
        self._steps_in_use: list[tuple[tuple[str, int, Any], Location | None]] = []
        recorder = m.recorder
        m.shapes.on_guard = recorder.weakly(
            lambda guard: self._size_guards.append((guard, recorder.location))
        )
        recorder.assumptions.decide = m.static
        recorder.assumptions.can_decide = lambda: not m.regions and m.decisions < _MOST_PROBES
        recorder.assumptions.require = self._require

    def _require(self, fact: Any) -> None:
        self._m.exit_unless(self._m.recorder.symbols.condition(fact))
        self._m.exits[-1].construct = "two sizes from the data that meet and are not equal"

    def add(self, action: str, slot: int, key: Any) -> None:
        """A step of the `Reader`, which fetches a value or checks one."""
        self.steps.append((action, slot, key))
        self.locations.append(self._m.recorder.location)

    def has_varied(self, source: Any) -> bool:
        """Whether a number or a size has differed from one recording to another."""
        given, dim = source if isinstance(source, tuple) else (source, None)
        if given.is_rate:
            return True
        return self._differs(given, dim, repr(given.real) if dim is None else given.real.size(dim))

    def _differs(self, given: Input, part: Hashable, now: Any) -> bool:
        path = self._outside.paths[given.slot], part
        self.seen[path] = now if self._history.get(path, now) == now else None
        return self.seen[path] is None

    def fake_for(self, given: Input) -> Tensor:
        real: Tensor = given.real
        given.sizes = [
            self._symbol(given, size) if self.has_varied((given, dim)) and size > 1 else size
            for dim, size in enumerate(real.shape)
        ]
        given.strides = self._strides(given)
        given.selected = set(range(real.dim()))
        return self._m.recorder.add_lazy_input(given.value, real, (given.sizes, given.strides))

    def _symbol(self, given: Input, value: int) -> Any:
        self._symbols += 1
        return _compat.varying_size(self._m.shapes, value, f"size{given.slot}_{self._symbols}")

    def _strides(self, given: Input) -> list[Any]:
        """Each continues the dimension inside it or leaves a gap, which may vary as a size does."""
        real: Tensor = given.real
        strides: list[Any] = list(real.stride())
        is_contiguous, has_symbols = real.is_contiguous(), _any_symbol(given.sizes)
        if is_contiguous and not has_symbols:
            return strides
        dims = range(real.dim() - 1, -1, -1)
        step, real_step, varies_inside = 1, 1, False
        for dim in dims if is_contiguous else sorted(dims, key=strides.__getitem__):
            stride, size = strides[dim], real.size(dim)
            if is_contiguous or stride == real_step:
                strides[dim] = step
            elif stride == 0 or size == 1:
                continue
            elif stride > 1 and (varies_inside or self._differs(given, ("stride", dim), stride)):
                strides[dim] = self._symbol(given, stride)
            step, real_step = strides[dim] * (given.sizes[dim] if size else 1), stride * size
            varies_inside = isinstance(step, torch.SymInt)
        return strides

    def loose_dims(self, given: Input) -> list[int]:
        """The dimensions of a tensor that nothing in the recording depends on."""
        if given in self._outside.pins or not given.real.is_contiguous() or 0 in given.real.shape:
            return []
        return [d for d in given.selected & given.walked if (given, d) not in self._outside.pins]

    def varying(self, parameters: Sequence[Value]) -> list["_C.Varying"]:
        walked = {
            x.value: self._type_of(x)
            for x in self._outside.inputs
            if isinstance(x.real, Tensor) and self.loose_dims(x)
        }
        return self._m.recorder.symbols.varying(parameters, walked)

    def reader(self, wanted: list[int], is_refused: bool = False) -> _C.Reader:
        """A refusal is taken to hold for tensors of any size."""
        steps, slots = list(self.steps), len(self._outside.reals)
        for given in self._outside.inputs:
            if isinstance(given.real, Tensor) and is_refused:
                facts = _compat.kind_of_tensor(given.real)
                steps += [("call", given.slot, _compat.kind_of_tensor), ("equals", slots, facts)]
                slots += 1
            elif isinstance(given.real, Tensor):
                steps[given.check] = "tensor", given.slot, self._tensor_check(given)
            elif given in self._outside.pins:
                steps[given.check] = "equals", given.slot, given.real
        if len(self.distinct) > 1:
            steps.append(("distinct", 0, sorted(self.distinct)))
        for ask in self.settings:
            steps += [("call", 0, ask), ("equals", slots, ask(None))]
            slots += 1
        if not is_refused and (places := self._symbolic_places()):
            test = _compat.size_test(self._m.shapes, list(places.values()))
            steps.append(("sizes", 0, (test, list(places))))
        located = itertools.zip_longest(steps, self.locations)
        self._steps_in_use = [(step, location) for step, location in located if step[0]]
        return _C.Reader([step for step, _ in self._steps_in_use], wanted, MISSING)

    def _type_of(self, given: Input) -> "_C.TensorType":
        loose = self.loose_dims(given)
        sizes = tuple(
            UNKNOWN if dim in loose or isinstance(size, torch.SymInt) else size
            for dim, size in enumerate(given.sizes)
        )
        is_exact = UNKNOWN not in sizes and not _any_symbol(given.strides)
        return given.real.dtype, given.real.device, sizes, given.real.stride() if is_exact else None

    def _tensor_check(self, given: Input) -> tuple[Any, ...]:
        real, kind = given.real, self._type_of(given)
        is_contiguous = kind[3] is None and real.is_contiguous()
        return kind, is_contiguous, real.requires_grad, real.is_leaf, real.is_conj(), real.is_neg()

    def _symbolic_places(self) -> dict[tuple[int, int, bool], Any]:
        """The sizes and strides that the check of each tensor leaves open."""
        places: dict[tuple[int, int, bool], Any] = {}
        for given in self._outside.inputs:
            if not _any_symbol(given.sizes + given.strides):
                continue
            for dim, (size, stride) in enumerate(zip(given.sizes, given.strides)):
                if isinstance(size, torch.SymInt):
                    places[given.slot, dim, False] = size
                if not given.real.is_contiguous() and given.real.size(dim) != 1:
                    places[given.slot, dim, True] = stride
        return places

    def causes(self) -> Causes:
        """For the last reader."""
        outside = self._outside
        inputs = {x.slot: x.value.op for x in outside.inputs}
        code = getattr(outside.reals[0][0], "__code__", None)
        skipped = int(isinstance(outside.reals[0][0], types.MethodType))
        parameters = code.co_varnames[skipped : code.co_argcount] if code else ()
        positional: dict[Hashable, str] = {(((), 1), i): name for i, name in enumerate(parameters)}

        def name(slot: int) -> str:
            if slot >= len(outside.paths):
                return ""
            return (
                positional.get(outside.paths[slot]) or outside.name_of(slot) or inputs.get(slot, "")
            )

        places = [
            (
                (slot, dim, is_stride),
                f"{name(slot)}.{'stride' if is_stride else 'size'}({dim})",
                _compat.own_symbol(size),
            )
            for (slot, dim, is_stride), size in self._symbolic_places().items()
        ]
        steps = [step for step, _ in self._steps_in_use]
        names = ["" if step[0] in _FETCHES else name(step[1]) for step in steps]
        locations = [location for _, location in self._steps_in_use]
        return Causes(steps, names, locations, SizeChecks(places, self._size_guards))


def _any_symbol(sizes: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)
