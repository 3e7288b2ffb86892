"""Small writes, copies and tests that the VM makes without ATen."""

import pytest
import torch
from support import assert_parity, bytecode, data, leaf, source


def write_to_argument(x, bank, rows):
    bank[rows] = x.detach().tanh()
    return x * bank.sum()


def write_to_copy(x, bank, rows):
    copy = bank * 2
    copy[rows] = x
    return copy.sin()


@pytest.mark.parametrize("function", [write_to_argument, write_to_copy])
@pytest.mark.parametrize("rows", [[5, 0, 70], [-1, 2, 3]])
def test_rows_are_written_as_in_eager(function, rows):
    assert_parity(function, lambda: (leaf(3, 4), data(100, 4), torch.tensor(rows)), build=source)


def test_a_bad_row_raises_and_writes_what_eager_does():
    x, banks = leaf(2, 4), torch.zeros(2, 100, 4, dtype=torch.float64)
    for function, bank in zip((write_to_argument, source(write_to_argument)), banks):
        with pytest.raises(IndexError):
            function(x, bank, torch.tensor([1, 100]))
    torch.testing.assert_close(banks[1], banks[0])


def test_a_saved_table_is_copied_before_it_is_written():
    def stages(x, steps):
        for _ in range(steps):
            k = torch.zeros(3, 2, dtype=x.dtype)
            for i in range(3):
                stage = (x + (k * k).sum(0)).sort().values
                k = k.clone()
                k[i] = stage
            x = k.mean(0).sin()
        return x

    assert_parity(stages, lambda: (leaf(2), 9), build=source)


def masks(x):
    inside = (x > 0) * (x < 2)
    return ~inside, inside.all(), inside.any()


@pytest.mark.parametrize("values", [[1.0, 1.5], [1.0, 3.0], [-1.0, 3.0], []])
def test_masks_multiply_and_reduce(values):
    x = torch.tensor(values)
    torch.testing.assert_close(source(masks)(x), masks(x))


def test_a_product_of_masks_fuses():
    assert "aten mul" not in bytecode(masks, data(3))
