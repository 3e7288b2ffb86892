"""PyTorch's operator samples under jvp and vmap, compiled strictly and compared with eager."""

import parity
import pytest
import torch
from support import slow_except, source
from test_rules_opinfo import CASES, COMPARED
from torch.func import jvp, vmap

import torch_anf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFUSED = {
    "jvp": """
        _batch_norm_with_update _native_batch_norm_legit cholesky_inverse linalg.cholesky
        linalg.cholesky_ex logcumsumexp native_batch_norm nn.functional.batch_norm
        nn.functional.instance_norm nn.functional.max_unpool1d nn.functional.max_unpool2d
        nn.functional.max_unpool3d
        nn.functional.max_unpool1d.grad nn.functional.max_unpool2d.grad
        nn.functional.max_unpool3d.grad triangular_solve
    """,
    "vmap": """
        _unsafe_masked_index _unsafe_masked_index_put_accumulate as_strided
        as_strided.partial_views as_strided_copy block_diag combinations linalg.solve
        linalg.solve_ex masked_select narrow_copy native_group_norm
        nn.functional.adaptive_avg_pool1d nn.functional.adaptive_avg_pool3d
        nn.functional.multi_margin_loss nn.functional.multilabel_margin_loss
        nn.functional.unfold normal.number_mean renorm roll stft
    """,
}


def under_jvp(graph, args):
    tangents = tuple(parity.cotangent(x) for x in args)
    return lambda xs, ts: jvp(graph, xs, ts)[1], (args, tangents)


def under_vmap(graph, args):
    """Every other argument is shared. The samples are close, so as to stay in the domain."""
    in_dims = tuple(None if i % 4 in (1, 2) else 0 for i in range(len(args)))
    batches = [
        x if dim is None else torch.stack([x, x * 0.96875]).detach().requires_grad_()
        for x, dim in zip(args, in_dims)
    ]
    return vmap(graph, in_dims, randomness="different"), tuple(batches)


TRANSFORMS = {"jvp": under_jvp, "vmap": under_vmap}


def results(function, args):
    torch.manual_seed(0)
    return [y.detach() for y in function(*args)]


def compare(name, transform):
    function, args = TRANSFORMS[transform](*CASES[name]())
    try:
        want = results(function, args)
    except (RuntimeError, ValueError) as error:
        pytest.skip(f"eager refuses it: {error}")
    got = results(source(function), args)
    tolerance = parity.tolerance(want)
    atol = tolerance * parity.magnitude(want)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=atol, equal_nan=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", slow_except(COMPARED, COMPARED[::24]))
def test_operator_matches_eager(name, transform):
    if name not in REFUSED[transform].split():
        return compare(name, transform)
    with pytest.raises(torch_anf.UnsupportedError):
        compare(name, transform)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_few_operators_are_refused(transform):
    assert len(REFUSED[transform].split()) < 0.05 * len(COMPARED)
