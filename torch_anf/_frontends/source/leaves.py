"""A tensor's autograd fields, as far as its fake can tell them. nn.Module reads and sets these."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import type_of
from torch_anf._capture.trace import values_in
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine


def attribute(m: "Machine", tensor: Tensor, name: str) -> Any:
    """MISSING for any other attribute, and for one that only the real tensor has."""
    if name == "is_leaf":
        m.attribute(tensor, "requires_grad")  # Settles it, if it depends on the path taken.
        return tensor.is_leaf
    if name == "grad_fn" and tensor.is_leaf:
        return None
    # No backward has run since a parameter was made.
    return None if name == "grad" and _compat.is_new_parameter(tensor) else MISSING


def set_data(m: "Machine", tensor: Tensor, value: Any) -> None:
    """`tensor.data = value`, for a new parameter that no gradient can reach yet."""
    if value is tensor:
        return
    recorder = m.recorder
    uses = (call.args for call in recorder.trace.calls if call.op != "detach")
    is_new = _compat.is_new_parameter(tensor) and not m.regions and not recorder.joins
    if not is_new or recorder.operand(tensor) in values_in(list(uses)):
        raise Unsupported("setting the data of a tensor that is in use")
    detached = m.run_torch(Tensor.detach, value)
    with recorder.paused():
        m.run_python(setattr, tensor, "data", detached)
    recorder.bind(tensor, recorder.emit("alias", [recorder.operand(detached)], type_of(tensor)))


@intrinsic(Tensor.requires_grad_)
def _set_requires_grad(m: "Machine", tensor: Tensor, requires_grad: Any = True) -> Any:
    """An input keeps its flag during the run, and loses it after. Until then, it is detached."""
    given, recorder = m.outside.input_for(tensor), m.recorder
    if given is None or m.regions or m.fixed(requires_grad) == tensor.requires_grad:
        return MISSING
    if given in m.outside.losing_grad:
        m.outside.keep_grad(given)
        return tensor
    if not tensor.requires_grad or not tensor.is_leaf:
        return MISSING
    m.outside.losing_grad.append(given)
    recorder.freeze(given.value, 0, "a write to an input whose requires_grad changes")
    with recorder.paused():
        tensor.requires_grad_(False)
    recorder.bind(tensor, recorder.emit("detach", [given.value], type_of(tensor)))
    return tensor
