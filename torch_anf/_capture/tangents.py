"""Forward mode while recording: torch.func.jvp and dual tensors.

A dual tensor is an alias of its primal. Reading a tangent emits the IR's `jvp`, which lists each
such alias with the tangent that it was given. Misuse raises a plain error here, so that PyTorch
makes the call and raises its own.

Only the expanded IR knows which tensors a tangent depends on. Its fake is taken to depend on all
that it may, and so may require a gradient where the real one does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import UnpackedDualTensor

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.enclosures import Enclosure
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.gradients import Gradients
from torch_anf._capture.operators import is_inexact, type_of
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import ZERO, Value


@dataclass
class _Level:
    enclosure: Enclosure
    is_jvp: bool  # Otherwise it is a dual_level.
    duals: list[Value] = field(default_factory=list)
    tangents: list[Any] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)  # The fakes of both.
    gradients_before_split: int | None = None  # How many had been taken by the first `split`.


class Tangents:
    def __init__(self, recorder: Recorder, gradients: Gradients) -> None:
        self._recorder = recorder
        self._gradients = gradients
        self._levels: list[_Level] = []

    @property
    def is_in_dual_level(self) -> bool:
        return bool(self._levels) and not self._levels[-1].is_jvp

    def enter_jvp(self) -> int:
        if self.is_in_dual_level:
            raise RuntimeError("a jvp inside a dual level")
        self._levels.append(_Level(Enclosure(self._recorder, "jvp"), is_jvp=True))
        return self._gradients.enter_transform()

    def exit_jvp(self) -> int:
        self._close()
        return self._gradients.exit_transform()

    def enter_dual_level(self) -> int:
        """In Dynamo's graphs, the outermost jvp enters one before it makes its duals."""
        if not self._levels:
            self._levels.append(_Level(Enclosure(self._recorder, "jvp"), is_jvp=False))
        elif self.is_in_dual_level or self._levels[-1].duals:
            raise RuntimeError("a dual level inside another")
        return 0

    def exit_dual_level(self, level: Any = None) -> None:
        if not self._levels:
            raise Unsupported("leaving a dual level that the caller entered")
        if self.is_in_dual_level:
            self._close()

    def _close(self) -> None:
        level = self._levels.pop()
        level.enclosure.close()
        if level.gradients_before_split not in (None, len(self._gradients.taken)):
            # What its backward reads has lost its tangents.
            raise Unsupported("a gradient after an autograd.Function, in forward mode")

    def set_forward_mode(self, is_on: bool) -> None:
        if "jvp" in self._recorder.open_transforms and not is_on:
            raise Unsupported("turning forward mode off inside it")

    def hides_flag_of(self, tensor: Tensor) -> bool:
        """Whether eager's requires_grad may be false, though the fake's is true."""
        recorder = self._recorder
        if not tensor.requires_grad:
            return False
        if recorder.is_transformed or (self._levels and self._levels[-1].is_jvp):
            return True  # Eager's tensor is a wrapper there.
        behind = history.edges_behind(history.edges_of([tensor])) if recorder.overstated else ()
        return any(node in recorder.overstated for node, _ in behind)

    def _innermost(self) -> _Level:
        if not self._levels:
            raise Unsupported("a dual tensor of a level that the caller entered")
        self._levels[-1].enclosure.require_own_trace()
        return self._levels[-1]

    def _depending_on(self, like: Tensor, sources: Sequence[Tensor]) -> Tensor:
        recorder = self._recorder
        live = [x for x in sources if x.requires_grad]
        with recorder.paused():
            if not live or not is_inexact(like):
                return like.new_empty(like.shape)
            with torch.enable_grad():
                (joined,) = history.Joined.apply([like], *live)
                recorder.overstated.add(joined.grad_fn)
                return joined.clone()  # type: ignore[no-any-return]

    def _add_source(self, level: _Level, primal: Tensor, tangent: Any) -> Tensor:
        alias: Tensor = _compat.aten.alias(primal)
        level.duals.append(self._recorder.operand(alias))
        level.tangents.append(tangent)
        level.enclosure.forbid_writes(alias)
        return alias

    def make_dual(self, primal: Tensor, tangent: Tensor, level: Any = None) -> Tensor:
        recorder, own = self._recorder, self._innermost()
        if not is_inexact(primal) or primal.shape != tangent.shape:
            raise ValueError("a tangent that does not fit its primal")
        if (primal.dtype, primal.device) != (tangent.dtype, tangent.device):
            raise Unsupported("a tangent whose dtype or device is not its primal's")
        tangent = recorder.faked(tangent)
        if not torch.is_grad_enabled():
            primal, tangent = (recorder.without_history(x) for x in (primal, tangent))
        dual = self._add_source(own, primal, recorder.operand(tangent))
        own.enclosure.forbid_writes(tangent)
        if tangent.requires_grad:
            # So that `no_grad` and a staged loop know of the history that the tangent has.
            dual = self._depending_on(dual, [dual, tangent])
            recorder.bind(dual, recorder.emit("alias", [own.duals[-1]], type_of(dual)))
            own.enclosure.forbid_writes(dual)
        own.sources += [dual, tangent]
        return dual

    def of(self, ys: Sequence[Tensor], shows_none: bool) -> list[Tensor | None]:
        """The tensors' tangents. An absent one is None or zeros."""
        recorder, level = self._recorder, self._innermost()
        operands = [recorder.operand(recorder.faked(y)) for y in ys]
        request = recorder.emit("jvp", [operands, [*level.duals], [*level.tangents]])
        results: list[Tensor | None] = []
        are_present = [is_inexact(y) for y in ys]
        if shows_none:
            flags = [recorder.emit("present", [request, i], bool) for i in range(len(ys))]
            are_present = self._gradients.decide(flags)
        for index, y in enumerate(ys):
            if not are_present[index]:
                results.append(None if shows_none else torch.zeros_like(y))
                continue
            result = self._depending_on(y, [y, *level.sources] if y.requires_grad else [])
            value = recorder.emit("getitem", [request, index])
            if not result.requires_grad:
                value = recorder.emit("no_grad", [value])
            # Later views are recorded for one layout.
            copy = recorder.emit("clone", [value, torch.contiguous_format], type_of(result))
            recorder.bind(result, copy)
            results.append(result)
        return results

    def split(self, dual: Tensor) -> tuple[Tensor, Tensor | None]:
        """The primal and the tangent, for a Function that has its own rule for forward mode."""
        open_transforms = self._recorder.open_transforms
        if open_transforms.count("jvp") > 1 or open_transforms[-1] != "jvp":
            raise Unsupported("an autograd.Function under a transform inside a jvp")
        level = self._innermost()
        if level.gradients_before_split is None:
            level.gradients_before_split = len(self._gradients.taken)
        primal, tangent = self.unpack_dual(dual)
        return primal, tangent if is_inexact(dual) else None

    def unpack_dual(self, dual: Tensor, level: Any = None, shows_none: bool = False) -> Any:
        """Dynamo has already decided what to do about a tangent that is None."""
        own = self._innermost()
        (tangent,) = self.of([dual], shows_none)
        if tangent is not None:
            own.enclosure.forbid_writes(tangent)  # In eager it is the dual's own.
        return UnpackedDualTensor(self._add_source(own, dual, ZERO), tangent)
