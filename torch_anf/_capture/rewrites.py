"""Operators that the IR does not take as they are, and what is recorded in their place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import Operator, operator_named, tensors_in
from torch_anf._capture.trace import Value
from torch_anf._compat import FakeTensor, autograd_dispatch, is_surely_contiguous, is_view


class Recorder(Protocol):
    """What a rewrite may ask of the recorder that calls it."""

    def call(self, op: Operator, args: Sequence[Any]) -> Any: ...
    def call_as_is(self, op: Operator, args: Sequence[Any], has_grad: bool) -> Any: ...
    def constant(self, real: Tensor) -> Value: ...
    def operand(self, item: Any) -> Any: ...
    def bind(self, result: Any, value: Value) -> None: ...
    def is_input(self, tensor: Tensor) -> bool: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...


Rewrite = Callable[[Recorder, Operator, Sequence[Any]], Any]


def _refuse(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    raise Unsupported(f"the operator {op.name}")


def _literal(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """torch.tensor(...) is a copy of a constant."""
    if isinstance(args[0], FakeTensor):
        return recorder.call(operator_named("clone"), args)
    recorder.bind(result := op(*args), recorder.constant(args[0]))
    return result


def _batch_norm(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """Uses the operators whose schemas admit that they write the running statistics."""
    x, weight, bias, mean, variance, training, momentum, eps = args
    if mean is None and variance is None:
        name, rest = "_native_batch_norm_legit.no_stats", [training]
    elif mean is None or variance is None:
        raise Unsupported("batch norm with only one running statistic")
    elif training:
        name, rest = "_native_batch_norm_legit", [mean, variance, training]
    else:
        name, rest = "_native_batch_norm_legit_no_training", [mean, variance]
    results = recorder.call(operator_named(name), [x, weight, bias, *rest, momentum, eps])
    if op.name == "cudnn_batch_norm":
        return *results, recorder.call(operator_named("new_empty"), [x, [0], torch.uint8])
    return results


def _without_history(recorder: Recorder, *pieces: Tensor) -> tuple[Tensor, ...]:
    """Autograd is about to give an operator's results a history, so they must not have one yet."""
    results = tuple(torch.empty_like(piece) for piece in pieces)
    for result, piece in zip(results, pieces):
        recorder.bind(result, recorder.operand(piece))
    return results


def _lstm_step(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    entry, forget, candidate, exit = gates.chunk(4, 1)
    c = forget.sigmoid() * c + entry.sigmoid() * candidate.tanh()
    return exit.sigmoid() * c.tanh(), c


def _lstm_layer(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """oneDNN's layer keeps its gates in a private workspace, so its steps are recorded instead."""
    xs, input_weight, hidden_weight, input_bias, hidden_bias, h, c, is_reversed = args[:8]
    has_biases = args[12]
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in args[:7]):
        return recorder.call_as_is(op, args, has_grad=False)
    with autograd_dispatch(), recorder:
        steps = F.linear(
            xs, input_weight, input_bias + hidden_bias if has_biases else None
        ).unbind()
        outputs = []
        for step in reversed(steps) if is_reversed else steps:
            h, c = _lstm_step(torch.addmm(step, h, hidden_weight.t()), c)
            outputs.append(h)
        stacked = torch.stack(outputs[::-1] if is_reversed else outputs)
        pieces = stacked, h, c, xs.new_empty(0, dtype=torch.uint8)
    return _without_history(recorder, *pieces)


def _fused_cell(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """CUDA's LSTM and GRU cells keep a private workspace too. Their last result stands for it."""
    from_input, from_hidden, state = args[:3]
    input_bias, hidden_bias = [*args[3:], None, None][:2]
    with autograd_dispatch(torch.is_grad_enabled()), recorder:
        if input_bias is not None:
            from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
        states: Sequence[Tensor]
        if op.name == "_thnn_fused_lstm_cell":
            states = _lstm_step(from_input + from_hidden, state)
        else:
            (reset, keep, new), hidden = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
            new = (new + (reset + hidden[0]).sigmoid() * hidden[2]).tanh()
            states = [new + (keep + hidden[1]).sigmoid() * (state - new)]
        workspace = state.new_empty(0)
    return _without_history(recorder, *states, workspace)


def _resize(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """Resizing an empty intermediate makes a new tensor."""
    tensor, size = args[0], args[1] if op.name == "resize_" else args[1].shape
    if any(arg is not None for arg in args[2:]):
        return _refuse(recorder, op, args)
    if tensor.shape != tuple(size):
        if tensor.numel() or recorder.is_input(tensor) or is_view(tensor):
            raise Unsupported("resizing an input or a tensor that has elements")
        blank = recorder.call(operator_named("new_empty"), [tensor, size])
        recorder.bind(tensor.resize_(size), recorder.operand(blank))
    return tensor


def _change_metadata(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """After x.t_(), x stands for t(x)."""
    if op.functional is None or not op.functional.is_view or recorder.is_input(args[0]):
        raise Unsupported(f"{op.name}, which changes a tensor's metadata in place")
    if args[0].requires_grad and not torch.is_grad_enabled():
        raise Unsupported(f"{op.name} under no_grad on a tensor that requires a gradient")
    value = recorder.operand(recorder.call(op.functional, args))
    recorder.bind(result := op(*args), value)
    return result


def _write_out(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Any:
    """f(x, out=y) is y.copy_(f(x))."""
    if op.functional is None or op.is_random or len(op.written) != len(op.outs):
        return _refuse(recorder, op, args)
    outs = [args[i] for i in op.outs]
    results = recorder.call(op.functional, [a for i, a in enumerate(args) if i not in op.outs])
    for out, result in zip(tensors_in(outs), tensors_in(results), strict=True):
        if out.dtype != result.dtype:  # Some operators would compute in the dtype of `out`.
            raise Unsupported(f"{op.name} with an `out` of another dtype")
        recorder.call(operator_named("resize_"), [out, result.shape])
        recorder.call(operator_named("copy_"), [out, result])
    if not op.has_results:
        return None
    return outs[0] if len(outs) == 1 else tuple(outs)


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """On fakes, PyTorch's own drops its check that each class is in range. A scatter makes one."""
    if input.dtype != torch.int64 or not num_classes > 0:
        return F.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)


# Eager's results are contiguous. Ours would be laid out as the operand at this position is.
_CONTIGUOUS_FROM = {
    **dict.fromkeys(("index_add", "index_copy", "index_reduce", "scatter_add"), 0),
    **dict.fromkeys(("scatter.src", "scatter.value", "scatter_reduce.two"), 0),
    "pow.Scalar": 1,
}


def with_eagers_layout(recorder: Recorder, op: Operator, args: Sequence[Any]) -> Sequence[Any]:
    """A layout decides the order of later draws, and which later calls are views."""
    position = _CONTIGUOUS_FROM.get(op.name)
    if position is None or is_surely_contiguous(args[position]):
        return args
    copy = recorder.call(operator_named("clone"), [args[position], torch.contiguous_format])
    return [*args[:position], copy, *args[position + 1 :]]


_BY_NAME: dict[str, Rewrite] = {
    "lift_fresh": _literal,
    "lift_fresh_copy": _literal,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "miopen_batch_norm": _batch_norm,
    "mkldnn_rnn_layer": _lstm_layer,
    "_thnn_fused_lstm_cell": _fused_cell,
    "_thnn_fused_gru_cell": _fused_cell,
    "resize_": _resize,
    "resize_as_": _resize,
    # Their schemas hide a write, or they read where a tensor lies in its storage.
    "batch_norm_update_stats": _refuse,
    "batch_norm_gather_stats": _refuse,
    "batch_norm_gather_stats_with_counts": _refuse,
    "record_stream": _refuse,
    "is_set_to": _refuse,
}


@functools.cache
def rewrite_for(op: Operator) -> Rewrite | None:
    if op.name in _BY_NAME:
        return _BY_NAME[op.name]
    if op.changes_metadata or op.name.startswith("set_."):
        return _change_metadata
    return _write_out if op.outs and not op.is_custom else None
