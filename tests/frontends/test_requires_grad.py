"""Whether a result needs a gradient, where inner branches and loops decide."""

import itertools

import pytest
import torch
from support import data, leaf, source
from torch.testing import assert_close

import torch_anf


def nested_branches(w, h, a, b):
    if a > 0:
        h = h * w if b > 0 else h + 1
    return h


def branch_in_a_loop(w, h, a, b):
    for i in range(a):
        if i == b:
            h = h * w
    return h.sin()


def handed_on(w, h, a, b):
    g = k = h
    for _ in range(a):
        h, g, k = g * 2, k * 2, k * w
    return h


def lost_again(w, h, a, b):
    h = h * w
    for i in range(a):
        h = h.detach() if i == b else h.sin()
    return h * 2


def nested_loops(w, h, a, b):
    for _ in range(a):
        for _ in range(b):
            h = h * w
    return h


@pytest.mark.parametrize(
    "f", [nested_branches, branch_in_a_loop, handed_on, lost_again, nested_loops]
)
def test_it_follows_the_path_taken(f):
    def with_counts(w, h, counts):
        return f(w, h, int(counts[0]), int(counts[1]))

    compiled, w, h = source(with_counts), leaf(3), data(3)
    for counts in map(torch.tensor, itertools.product((3, 0, 1, 2), (0, 2))):
        got, want = compiled(w, h, counts), with_counts(w, h, counts)
        assert got.requires_grad == want.requires_grad, counts
        if want.requires_grad:
            assert_close(*(torch.autograd.grad(y.sum(), w) for y in (got, want)))


def test_a_buffer_brings_it_to_a_later_trip():
    def f(w, h, n):
        buffer, z = torch.zeros_like(h), h
        for _ in range(int(n)):
            z = buffer + 1
            buffer[0] = h[0]
            h = h * w
        return z

    w, h, n = leaf(3), data(3), torch.tensor(4)
    assert_close(*(torch.autograd.grad(g(w, h, n).sum(), w) for g in (source(f), f)))


def test_a_loop_that_always_gives_it_carries_no_flag():
    def stages(f):
        return torch_anf.explain(f, leaf(3), data(3), 20, 30).stages["imported"]

    assert "needs_grad" in stages(handed_on)
    assert "needs_grad" not in stages(lambda w, h, a, b: nested_loops(w, h * w, a, b))
