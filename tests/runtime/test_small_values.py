"""Values in loops live in blocks, not tensors. Users must see no sign of that."""

import threading

import pytest
import torch
from support import assert_parity, bytecode, leaf, source


def lorenz(state, rates, steps):
    for _ in range(steps):
        x, y, z = state.unbind(-1)
        state = state + 0.01 * torch.stack([rates[0] * (y - x), x * (rates[1] - z), x * y], -1)
    return state


def gated(xs, w, steps):
    h = xs.new_zeros(xs.size(0), 2)
    for t in range(steps):
        keep, _, new = (torch.cat([xs[:, t], h], 1) @ w).chunk(3, 1)
        h = keep.sigmoid() * h + new.tanh()
    return h


def forward_algorithm(scores, moves, steps):
    alpha = scores[0]
    for t in range(1, steps):
        alpha = torch.logsumexp(alpha.unsqueeze(2) + moves, 1) + scores[t]
    return alpha


def recurrent(h, w, bias, steps):
    for _ in range(steps):
        h = torch.nn.functional.linear(h, w, bias).tanh() @ w / 16
    return h


def balancing(u, kernel, steps):
    for _ in range(steps):
        u = (kernel @ (kernel.t() @ u).tanh() / 8).sin()
    return u


def swapping(a, b, steps):
    for _ in range(steps):
        a, b = b, (a * b).sin()
    return a - b


LOOPS = {
    lorenz: [(5, 3), (2,)],
    gated: [(3, 12, 4), (6, 6)],
    forward_algorithm: [(12, 2, 3), (3, 3)],
    recurrent: [(3, 16), (17, 16), (17,)],
    balancing: [(17,), (17, 20)],
    swapping: [(300,), (300,)],  # Large enough to be overwritten.
}


@pytest.mark.parametrize("function", LOOPS)
def test_loop_matches_eager(function):
    makers = [lambda n=n: (*(leaf(*x) for x in LOOPS[function]), n) for n in (10, 1, 12)]
    assert_parity(function, *makers, build=source)


@pytest.mark.parametrize("function", LOOPS)
def test_loop_makes_no_aten_call(function):
    text = bytecode(function, *(leaf(*x) for x in LOOPS[function]), 10)
    bodies = [code for code in text.split("code ") if "yield" in code]
    assert len(bodies) == 2 and not any("aten" in body for body in bodies), text


def test_results_are_ordinary_tensors():
    def halve(x, steps):
        for _ in range(steps):
            x = x / 2
        return x, x[1:]

    whole, tail = source(halve)(torch.ones(4), 10)
    tail.zero_()
    assert whole.tolist() == [2**-10, 0, 0, 0]
    assert whole.resize_(1000).untyped_storage().nbytes() == 4000


def test_a_large_result_can_be_resized_and_shared():
    result = source(torch.sin)(torch.zeros(100_000))
    assert result.resize_(200_000)[:100_000].abs().sum() == 0
    assert result.share_memory_().is_shared()


def test_a_tape_outlives_the_thread_that_wrote_it():
    a, b, results = leaf(4), leaf(4), []
    thread = threading.Thread(target=lambda: results.append(source(swapping)(a, b, 20)))
    thread.start()
    thread.join()
    got, want = (torch.autograd.grad(y.sum(), (a, b)) for y in (*results, swapping(a, b, 20)))
    torch.testing.assert_close(got, want)


def test_an_absent_gradient_meets_no_infinity():
    def roots(x, unused, steps):
        for _ in range(steps):
            x, unused = x.sin(), unused.sqrt()
        return x, unused

    x, unused = leaf(3), torch.zeros(3, dtype=torch.float64, requires_grad=True)
    result, _ = source(roots)(x, unused, 10)
    assert torch.autograd.grad(result.sum(), (x, unused), allow_unused=True)[1] is None


def test_logsumexp_keeps_its_infinities():
    inf = torch.inf
    x = torch.tensor([[-inf, -inf], [inf, 1], [inf, -inf], [torch.nan, 0], [1e30, 1e30], [0, 1]])
    got = source(lambda x: x.logsumexp(1))(x)
    torch.testing.assert_close(got, x.logsumexp(1), equal_nan=True)


@pytest.mark.parametrize("classes", [[0, 2, 1], [0, -100, 1], [-100] * 3])
def test_likelihood_ignores_what_eager_does(classes):
    loss = torch.nn.functional.nll_loss
    assert_parity(
        lambda x, y: loss(x, y), lambda: (leaf(3, 4), torch.tensor(classes)), build=source
    )
