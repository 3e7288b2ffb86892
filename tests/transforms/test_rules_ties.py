"""Gradients at ties, which change from one release of torch to another."""

import pytest
import torch
from support import source
from torch.testing import assert_close


def choices(x, low, high):
    with_numbers = x.clamp(0, 1), x.clamp_min(1), x.clamp_max(1)
    with_tensors = x.clamp(low, high), x.clamp(min=low), x.clamp(max=high)
    with_tensors += x.clamp_min(low), x.clamp_max(high)
    return *with_numbers, *with_tensors, x.fmax(low), x.fmin(low), x.maximum(low), x.minimum(low)


@pytest.mark.parametrize("values", [[0.0, 1.0, 2.0], [0.0, 1.0, torch.nan]], ids=["ties", "nan"])
def test_every_order_of_the_operands_has_eagers_gradient(values):
    columns = torch.cartesian_prod(*[torch.tensor(values)] * 3).T
    inputs = [column.clone().requires_grad_() for column in columns]

    def gradients(f):
        return [
            torch.autograd.grad(y.sum(), inputs, None, True, allow_unused=True) for y in f(*inputs)
        ]

    assert_close(gradients(source(choices)), gradients(choices))
