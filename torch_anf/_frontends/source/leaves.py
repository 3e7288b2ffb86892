"""A tensor's autograd fields, as far as its fake can tell them. nn.Module reads and sets these."""

from typing import Any

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import type_of
from torch_anf._capture.trace import values_in
from torch_anf._frontends.source.guards import Input
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING


def attribute(m: Machine, tensor: Tensor, name: str) -> Any:
    """MISSING for any other attribute, and for one that only the real tensor has."""
    if name == "is_leaf":
        m.attribute(tensor, "requires_grad")  # Settles it, if it depends on the path taken.
        return tensor.is_leaf
    if name == "grad_fn" and tensor.is_leaf:
        return None
    return m.grads.get(tensor) if name == "grad" else MISSING


def set_data(m: Machine, tensor: Tensor, value: Any) -> None:
    """`tensor.data = value`, for an input, or a new parameter that no gradient can reach yet."""
    if isinstance(value, Tensor) and _is_same_view(m, tensor, value):  # As by `p.data -= step`.
        return
    recorder = m.recorder
    if given := m.outside.input_for(tensor):
        return _replace_data(m, given, value)
    uses = (call.args for call in recorder.trace.calls if call.op != "detach")
    is_new = _compat.is_new_parameter(tensor) and not m.regions and not recorder.joins
    if not is_new or recorder.operand(tensor) in values_in(list(uses)):
        raise Unsupported("setting the data of a tensor that is in use")
    detached = m.run_torch(Tensor.detach, value)
    with recorder.paused():
        m.run_python(setattr, tensor, "data", detached)
    recorder.bind_variable(tensor, recorder.operand(detached))


def _replace_data(m: Machine, given: Input, value: Any) -> None:
    """The input gets its new memory after the run. Until then, it is read from the value."""
    recorder, tensor = m.recorder, given.stand_in
    if m.regions:
        raise m.hints.unstage(m.regions[-1])
    if not isinstance(value, Tensor) or not tensor.is_leaf or recorder.rule:
        raise Unsupported("setting the data of a tensor that is in use")
    data = m.run_torch(Tensor.detach, value)
    if _form(m.for_torch(tensor)) != _form(data) or given in m.outside.losing_grad:
        raise Unsupported("giving an input data of another dtype, size or layout")
    for memory in (given.value, recorder.operand(data)):
        recorder.freeze(memory, recorder.write_count, "a write to a tensor whose data has been set")
    operands = [recorder.operand(data), recorder.operand(tensor)]
    recorder.bind(tensor, recorder.emit("attach", operands, type_of(tensor)))
    m.outside.new_data[given] = data


def _form(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, x.shape, x.stride(), x.is_conj(), x.is_neg()


def _is_same_view(m: Machine, tensor: Tensor, value: Tensor) -> bool:
    made = m.recorder.operand(m.recorder.faked(value))
    while made.op == "detach" and made is not m.recorder.operand(tensor):
        made = made.args[0]
    return made is m.recorder.operand(tensor)


def keep_leaves_out_of_joins(m: Machine, result: Tensor) -> None:
    """The result of a staged branch or loop is never a leaf, though eager's may be a new one."""
    recorder, hints = m.recorder, m.hints
    todo, seen = [result], {id(result)}
    while todo:
        tensor = todo.pop()
        if tensor.requires_grad and tensor.is_leaf and tensor is not result:
            if not recorder.is_input(tensor):
                raise hints.peel_last(recorder.joins[result.grad_fn].site)
        elif join := recorder.joins.get(tensor.grad_fn):
            index = next(i for i, output in enumerate(join.outputs) if output is tensor)
            sources = [path[index] for path in join.paths]
            todo += [x for x in sources if x is not None and id(x) not in seen]
            seen.update(map(id, sources))
