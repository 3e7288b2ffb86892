"""The inputs of a recording that is made while torch.export traces, and so has only its fakes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.guarded_inputs import GuardedInputs
from torch_anf._frontends.source.guards import Guards
from torch_anf._frontends.source.state import State

_SIZE_FROM_DATA = 7  # Stands in for one that has no example.


def _hint(size: int | torch.SymInt) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.hint) if size.node.has_hint() else _SIZE_FROM_DATA


def _example(fake: Tensor) -> Tensor:
    """A real tensor of the same kind. Nothing reads its values."""
    sizes = [*map(_hint, fake.shape)]
    with _compat.without_modes(), torch.enable_grad():
        blank = torch.empty(sizes, dtype=fake.dtype, device=_compat.device_of(fake))
        if not _compat.is_surely_contiguous(fake):
            blank = blank.new_empty_strided(sizes, [*map(_hint, fake.stride())])
        if isinstance(fake, nn.Parameter):
            return nn.Parameter(blank, fake.requires_grad)
        blank.requires_grad_(fake.requires_grad)
        return blank if fake.is_leaf else blank.clone()


class _TracedGuards(Guards):
    def has_varied(self, source: Any) -> bool:
        """Whatever export doesn't know counts as varying, and the rest as constant."""
        given, dim = source if isinstance(source, tuple) else (source, None)
        traced = self._outside.reals[given.slot]
        unknown = _compat.FakeTensor | torch.SymInt
        return isinstance(traced if dim is None else traced.size(dim), unknown)

    def hold_in_export(self) -> bool:
        """Asks export's own sizes all that the recording relies on, so that export guards it."""
        reals, places = self._outside.reals, self._symbolic_places()
        sizes = [
            reals[slot].stride(dim) if is_stride else reals[slot].size(dim)
            for slot, dim, is_stride in places
        ]
        pinned = [x for x in self._outside.inputs if x in self._outside.pins]
        return _compat.size_test(self._m.shapes, [*places.values()])(*sizes) and all(
            reals[x.slot] == x.real for x in pinned if not isinstance(x.real, Tensor)
        )


class TracedInputs(GuardedInputs):
    """`reals` keeps export's fakes and symbolic ints, while each `Input` gets a real example."""

    guards: _TracedGuards

    def __init__(self, m: State, root: tuple[Any, ...], history: dict[Hashable, Any]) -> None:
        super().__init__(m, root, history)
        self.guards = _TracedGuards(m, self, history)
        self._examples: dict[int, Tensor] = {}
        m.recorder.assumptions.can_decide = lambda: False  # That would take a run.

    def _stand_in(self, slot: int, real: Any) -> Any:
        if type(real) in (int, float):
            return real
        if isinstance(real, torch.SymInt):
            return self._number(slot, _hint(real))
        if isinstance(real, _compat.Symbolic):
            raise Unsupported("a symbolic float or bool from export")
        if isinstance(real, _compat.FakeTensor):
            if id(real) not in self._examples:
                self._examples[id(real)] = _example(real)
            real = self._examples[id(real)]
        return super()._stand_in(slot, real)

    def as_data(self, items: Any) -> None:
        """A list of ints is constant too."""
