"""An `autograd.Function` in forward mode, where its own `jvp` gives its results' tangents."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.rules import FunctionCall
from torch_anf._frontends.source.machine import Machine


class ForwardRule:
    """One call. Its forward is given `primals`, which are the arguments without their tangents."""

    def __init__(self, m: Machine, kind: Any, args: Sequence[Any], takes_ctx: bool) -> None:
        self._m, self._jvp, forward = m, m.attribute(kind, "jvp"), m.runner.tangents
        if self._jvp is Function.jvp or (takes_ctx and not forward.is_in_dual_level):
            raise RecordingError("an autograd.Function that has no rule for forward mode")
        pairs = [forward.split(x) if isinstance(x, Tensor) else (x, None) for x in args]
        self.primals = tuple(primal for primal, _ in pairs)
        self._tangents = [tangent for _, tangent in pairs]

    def duals(
        self, context: Any, call: FunctionCall, saved: Sequence[Any], finals: Sequence[Any]
    ) -> tuple[Any, ...]:
        """The results, with their tangents. `saved` is what the Function saved for its `jvp`."""
        m = self._m
        if not call.fills_in:
            raise Unsupported("a jvp that may be given None")
        context.saved_tensors = tuple(saved)
        try:
            found = m.call(self._jvp, context, *self._tangents)
        finally:
            del context.saved_tensors
        tangents = found if isinstance(found, tuple) else (found,)
        return tuple(
            y if tangent is None else m.record(m.runner.tangents.make_dual, (y, tangent), {}, False)
            for y, tangent in zip(finals, tangents, strict=True)
        )
