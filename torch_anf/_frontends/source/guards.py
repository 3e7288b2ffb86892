"""The checks that say whether a recording holds for a later call, and the sizes that may vary."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture.operators import type_of
from torch_anf._capture.trace import Value
from torch_anf._frontends.source.values import MISSING

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine


@dataclass(eq=False)
class Input:
    """A tensor, number or list of ints that the graph takes."""

    slot: int
    real: Any
    value: Value
    stand_in: Any = None
    check: int = 0  # The position of the step that checks it, which is filled in at the end.
    sizes: list[Any] = field(default_factory=list)  # Symbols, where they have been seen to vary.
    # The dimensions that every use so far has selected from, and those that a loop walks.
    selected: set[int] = field(default_factory=set)
    walked: set[int] = field(default_factory=set)
    gains_grad: bool = False


class Guards:
    def __init__(self, m: "Machine", history: dict[Hashable, Any]) -> None:
        self._m = m
        self._history = history  # What earlier recordings saw at each path.
        self.seen: dict[Hashable, Any] = {}
        self.steps: list[tuple[str, int, Any]] = []
        self.steps_in_use: list[tuple[str, int, Any]] = []

    def add(self, action: str, slot: int, key: Any) -> None:
        """A step of the `Reader`, which fetches a value or checks one."""
        self.steps.append((action, slot, key))

    def has_varied(self, source: Any) -> bool:
        """Whether a number or a size has differed from one recording to another."""
        given, dim = source if isinstance(source, tuple) else (source, None)
        path = self._m.outside.paths[given.slot], dim
        now = repr(given.real) if dim is None else given.real.size(dim)
        self.seen[path] = now if self._history.get(path, now) == now else None
        return self.seen[path] is None

    def fake_for(self, given: Input) -> Tensor:
        real: Tensor = given.real
        varied = [self.has_varied((given, d)) for d in range(real.dim())]
        given.sizes = [
            _compat.varying_size(self._m.shapes, size, f"size{given.slot}_{d}")
            if varied[d] and size > 1 and real.is_contiguous()
            else size
            for d, size in enumerate(real.shape)
        ]
        given.selected = set(range(real.dim()))
        return self._m.recorder.add_lazy_input(given.value, real, given.sizes)

    def loose_dims(self, given: Input) -> list[int]:
        """The dimensions of a tensor that nothing in the recording depends on."""
        if given in self._m.outside.pins or not given.real.is_contiguous() or 0 in given.real.shape:
            return []
        return [d for d in given.selected & given.walked if (given, d) not in self._m.outside.pins]

    def reader(self, wanted: list[int], is_refused: bool = False) -> _C.Reader:
        """A refusal is taken to hold for tensors of any size."""
        steps, slots = list(self.steps), len(self._m.outside.reals)
        for given in self._m.outside.inputs:
            if isinstance(given.real, Tensor) and is_refused:
                facts = _compat.kind_of_tensor(given.real)
                steps += [("call", given.slot, _compat.kind_of_tensor), ("equals", slots, facts)]
                slots += 1
            elif isinstance(given.real, Tensor):
                steps[given.check] = "tensor", given.slot, self._tensor_check(given)
            elif given in self._m.outside.pins:
                steps[given.check] = "equals", given.slot, given.real
        self.steps_in_use = [step for step in steps if step[0]]
        return _C.Reader(self.steps_in_use, wanted, MISSING)

    def _tensor_check(self, given: Input) -> tuple[Any, ...]:
        real: Tensor = given.real
        loose = self.loose_dims(given)
        sizes = tuple(
            -1 if d in loose or isinstance(size, torch.SymInt) else size
            for d, size in enumerate(given.sizes)
        )
        kind = real.dtype, real.device, sizes, type_of(real)[3]  # type: ignore[index]
        return kind, -1 in sizes, real.requires_grad, real.is_leaf, real.is_conj(), real.is_neg()

    def size_test(self, want: Callable[[Input], int]) -> Callable[[Sequence[Any]], bool] | None:
        symbols = [
            (want(x), d, size)
            for x in self._m.outside.inputs
            for d, size in enumerate(x.sizes)
            if isinstance(size, torch.SymInt)
        ]
        if not symbols:
            return None
        test = _compat.size_test(self._m.shapes, [x[2] for x in symbols])
        places = [x[:2] for x in symbols]
        return lambda fetched: test([fetched[i].size(d) for i, d in places])

    def causes(self) -> Callable[[int], str]:
        outside = self._m.outside
        slots = [step[1] for step in self.steps_in_use]
        names = [outside.name_of(slot) if slot < len(outside.paths) else "" for slot in slots]

        def cause(position: int) -> str:
            if position < 0:
                return "grad mode, autocast or another mode changed"
            return f"{names[position] or 'an argument'} changed"

        return cause
