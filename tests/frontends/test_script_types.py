"""Where TorchScript's types and statements are not Python's."""

import pytest
import torch
from support import assert_parity, data, leaf, source
from torch import Tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def test_dtype_is_an_int():
    @torch.jit.script
    def f(x: Tensor, other: torch.dtype):
        scale = torch.tensor([2.0], dtype=x.dtype) if x.dtype == torch.float64 else x.to(other)
        return x * scale * (3 if x.dtype == other else 5)

    makers = [lambda d=d: (leaf(3, dtype=d), torch.float32) for d in (torch.float64, torch.float32)]
    assert_parity(f, *makers, build=source, tolerance=1e-5)


def test_int_becomes_a_float_where_one_is_declared():
    @torch.jit.script
    def f(index: Tensor, step: float, steps: list[float], last: float | None, level: int):
        assert last is not None
        return index * step, index * steps[0], index * last, index * 2**level

    assert_parity(f, lambda: (torch.arange(3), 1, [2], 3, 4), build=source)


def test_no_grad_and_dict_get():
    @torch.jit.script
    def f(batch: dict[str, Tensor]):
        x = batch["x"]
        with torch.no_grad():
            centre = x.mean()
        shift = batch.get("shift")
        return (x * centre if shift is None else x + shift) * min(x.shape)

    makers = [lambda: {"x": leaf(3, 2)}, lambda: {"x": leaf(3, 2), "shift": data(2)}]
    assert_parity(f, *makers, build=source)
