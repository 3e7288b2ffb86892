"""Recursion in the VM: its frames, its lists of residuals, and the lists that it is given."""

import pytest
import torch
from support import assert_parity, bytecode, leaf, source

LEFT, RIGHT = [-1, 0, -4, 1], [-2, -3, -5, 2]


def parse_tree(root, left, right, words, w):
    def encode(i):
        if i < 0:
            return words[-i - 1]
        return torch.tanh(torch.cat([encode(left[i]), encode(right[i])]) @ w)

    return encode(root)


def fibonacci(n, x, w):
    if n < 2:
        return x * n + w
    return (fibonacci(n - 1, x, w) * fibonacci(n - 2, w, x)).sin()


def halving(x, w):
    """Its test is a kernel, which stays in a frame of its own."""
    if x.abs().max() < 0.1:
        return x
    return halving(x / 2, w).tanh() * w


def tree_arguments():
    return 3, LEFT, RIGHT, leaf(5, 3), leaf(6, 3)


RECURSIONS = {
    parse_tree: tree_arguments,
    fibonacci: lambda: (6, leaf(3), leaf(3)),
    halving: lambda: (leaf(3), leaf(3)),
}


@pytest.mark.parametrize("function", RECURSIONS)
def test_recursion_matches_eager(function):
    assert_parity(function, RECURSIONS[function], RECURSIONS[function], build=source)


def test_a_call_takes_one_frame_and_one_list():
    code = bytecode(parse_tree, *tree_arguments())
    assert "invoke" not in code
    assert code.count("list_add") == 1


def test_a_retained_graph_keeps_its_residuals():
    args = tree_arguments()
    want = torch.autograd.grad(parse_tree(*args).sum(), args[3:])
    y = source(parse_tree)(*args).sum()
    for retains in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(y, args[3:], retain_graph=retains), want)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(y, args[3:])


def test_a_child_out_of_range_raises_and_the_function_goes_on():
    compiled, (root, left, right, *tensors) = source(parse_tree), tree_arguments()
    compiled(root, left, right, *tensors)
    with pytest.raises(IndexError):
        compiled(root, left, [-2, -3, -5, 9], *tensors)
    torch.testing.assert_close(
        compiled(root, left, right, *tensors), parse_tree(root, left, right, *tensors)
    )
