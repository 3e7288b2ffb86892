"""Writes, views, constants, random draws and modes inside a graph."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, data, leaf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(f):
    """Registers f(x, b), where x is a 4 by 4 leaf and b is like it but needs no gradient."""
    PROGRAMS[f.__name__] = f
    return f


@program
def write_through_a_view(x, b):
    h = x * 2
    row = h[1]
    h.t()[0].mul_(b[0])
    return h, row.sin()


@program
def buffer_gains_a_history(x, b):
    b[1:3].add_(x[:2].sin())
    return b * x


@program
def indexed_writes(x, b):
    h = x.clone()
    h[torch.tensor([0, 2])] = x[1] * 3
    h[1, 2] = 5.0
    return h.masked_fill_(b > 0, 0.5)


@program
def write_under_no_grad(x, b):
    h = x + 1
    with torch.no_grad():
        h.mul_(x)
        h[0] = x[1]
        b.copy_(h)
    return h.sin()


@program
def leaf_updated_under_no_grad(x, b):
    with torch.no_grad():
        x -= 0.1 * b
    return x.sin()


@program
def write_through_data(x, b):
    x.data.clamp_(-0.5, 0.5)
    return x * x.data


@program
def detached_alias_sees_writes(x, b):
    h = x + 1
    frozen = h.detach()
    h.add_(b)
    return frozen * x, frozen


@program
def grad_mode_islands(x, b):
    with torch.no_grad():
        scale = x.exp()
        with torch.enable_grad():
            inner = x * scale
    return inner + scale, scale


@program
def inference_island(x, b):
    with torch.inference_mode():
        scale = F.linear(x, x)
    return x + scale


@program
def metadata_changed_in_place(x, b):
    h = x.exp()[:, :3].clone()
    h.t_().unsqueeze_(0)
    return h * 2, h.squeeze_(0)


@program
def out_argument(x, b):
    total = torch.zeros_like(b)
    torch.add(b, b.sin(), alpha=2, out=total)
    torch.cumsum(total, 0, out=b)
    return x * total


@program
def literal_is_fresh_on_each_call(x, b):
    k = torch.tensor([1.0, 2.0, 3.0, 4.0])
    k.add_(1)
    return x * k, k


@program
def dropout_in_eval_returns_its_argument(x, b):
    F.dropout(b, 0.5, training=False).add_(1)
    return x * b


@program
def draws_keep_their_order(x, b):
    torch.rand(3)
    noise = torch.randn_like(x) + torch.randint(5, (4,)) + torch.empty_like(b).uniform_()
    return F.dropout(x.t(), 0.4) * noise + F.dropout1d(x, 0.5) + torch.randperm(4)


@program
def attention_with_dropout(x, b):
    q = x[None, None]
    return F.scaled_dot_product_attention(q, q.sin(), q.cos(), dropout_p=0.3)


@program
def chosen_attention_kernel(x, b):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)


@program
def nested_checkpoints(x, b):
    def inner(h):
        return F.dropout(h @ x, 0.5).tanh()

    return checkpoint(
        lambda h: checkpoint(inner, h, use_reentrant=False) * h, x + b, use_reentrant=False
    )


@program
def batch_norm_updates_its_statistics(x, b):
    b[1].abs_()
    trained = F.batch_norm(x, b[0], b[1], x[0], x[1], training=True)
    return trained * F.batch_norm(x, None, None, training=True)


@program
def batch_norm_in_eval(x, b):
    return F.batch_norm(x, b[0], b[1].abs(), x[0], None, training=False)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, dynamic):
    makers = [lambda: (leaf(4, 4), data(4, 4))] * 2
    assert_parity(PROGRAMS[name], *makers, build=lambda f: backend(f, dynamic=dynamic))


def test_autocast_around_the_call():
    def f(x, w):
        with torch.no_grad():
            frozen = x @ w
        return (x @ w).softmax(1) + frozen

    def makers():
        return leaf(3, 4, dtype=torch.float32), leaf(4, 4, dtype=torch.float32)

    # Eager's cache of casts would carry the cast of w from under no_grad to the second product.
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_parity(f, makers, tolerance=5e-2)
    assert_parity(f, makers, tolerance=1e-4)


def test_recording_changes_no_setting_and_draws_nothing():
    def settings():
        flags = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        return flags, torch.backends.cuda.flash_sdp_enabled(), torch.rand(1).item()

    seen = []
    for f in (PROGRAMS["draws_keep_their_order"], backend(PROGRAMS["draws_keep_their_order"])):
        torch.manual_seed(0)
        f(leaf(4, 4), data(4, 4))
        seen.append(settings())
    assert seen[0] == seen[1]
