"""The results, on fake tensors, of operators that PyTorch runs on them wrongly, slowly or never."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported


def _ctc_loss(
    log_probs: _compat.FakeTensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Sequence[int] | Tensor,
    *options: Any,
) -> tuple[Tensor, ...]:
    steps, batch, _ = log_probs.shape
    states: Any
    if isinstance(target_lengths, Tensor):
        shapes = log_probs.fake_mode.shape_env
        assert shapes is not None
        states = _compat.unknown_int(shapes, is_size=True)
    else:
        states = 2 * max(target_lengths, default=0) + 1
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, states)


def _least_squares(
    a: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None
) -> tuple[Tensor, ...]:
    driver = (driver or ("gelsy" if a.is_cpu else "gels")).lower()
    rows, columns = a.shape[-2:]
    uses_svd, has_residuals = driver in ("gelsd", "gelss"), driver != "gelsy" and rows > columns
    if uses_svd and has_residuals:
        raise Unsupported(f"lstsq by {driver}, whose residuals exist only at full rank")
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    matrix = b.unsqueeze(-1) if is_vector else b
    batch, count = torch.broadcast_shapes(a.shape[:-2], matrix.shape[:-2]), matrix.shape[-1]
    # LAPACK leaves the solution in the first rows of a column-major copy of b.
    solution = a.new_empty(*batch, count, max(rows, columns))[..., :columns].mT
    real = a.dtype.to_real()
    return (
        solution.squeeze(-1) if is_vector else solution,
        a.new_empty((*batch, count) if has_residuals else 0, dtype=real),
        a.new_empty(0 if driver == "gels" else a.shape[:-2], dtype=torch.int64),
        a.new_empty((*a.shape[:-2], min(rows, columns)) if uses_svd else 0, dtype=real),
    )


def _attention_on_cpu(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Torch 2.12 has the log-sum-exp in float32 even for doubles, as its kernel does not."""
    batch, heads, length, _ = query.shape
    dtype = torch.promote_types(query.dtype, torch.float32)
    return torch.empty_like(query), query.new_empty(batch, length, heads, dtype=dtype).mT


def _cudnn_convolution(x: Tensor, weight: Tensor, padding: Any, *options: Any) -> Tensor:
    stride, dilation, groups = options[:3]
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


def _cudnn_transposed(x: Tensor, weight: Tensor, padding: Any, *options: Any) -> Tensor:
    extra, stride, dilation, groups = options[:4]
    return torch.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


_ELEMENTWISE = {
    *("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "rsub.Scalar", "pow.Tensor_Scalar"),
    *("neg", "reciprocal", "sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "relu", "silu"),
}


def plain_result(name: str, args: Sequence[Any]) -> Tensor | None:
    """Of the commonest calls, with no dispatch. None leaves the call to PyTorch."""
    if name not in _ELEMENTWISE:
        return None
    tensors = [x for x in args if type(x) not in (int, float)]
    if not tensors or not all(_is_plain(x, tensors[0]) for x in tensors):
        return None
    sizes = max((x.shape for x in tensors), key=len)
    if any(n not in (1, whole) for x in tensors for n, whole in zip(x.shape[::-1], sizes[::-1])):
        return None
    return _compat.new_fake(tensors[0], sizes)


def _is_plain(x: Any, model: Any) -> bool:
    """Whether it is like `model`, with the sizes and strides of a new tensor of floats."""
    if not _compat.is_blank_fake(x) or x.dtype not in (torch.float32, torch.float64):
        return False
    step = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1]):
        if type(size) is not int or type(stride) is not int or stride != step or size == 0:
            return False
        step *= size
    return bool(x.dtype == model.dtype and x.fake_device == model.fake_device)


FAKE_RESULTS: dict[str, Callable[..., Any]] = {
    "_ctc_loss": _ctc_loss,
    "_ctc_loss.Tensor": _ctc_loss,
    "_scaled_dot_product_flash_attention_for_cpu": _attention_on_cpu,
    "cudnn_convolution": _cudnn_convolution,
    "cudnn_convolution_transpose": _cudnn_transposed,
    "linalg_lstsq": _least_squares,
}
