"""PyTorch's operator samples, compiled strictly and compared with eager to second order."""

import operators
import parity
import pytest
import torch
from support import slow_except

import torch_anf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

CASES = {name[5:]: case for name, case in vars(operators).items() if name.startswith("case_")}
# Eager itself cannot run these as parity.py does.
NO_REFERENCE = {"linalg.eig", "sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"}
# Eager's gradient is wrong, so finite differences are the reference.
WRONG_IN_EAGER = {"as_strided_scatter"}
# Each release of torch has only some of these.
REFUSED = CASES.keys() & {
    "_segment_reduce.lengths",
    "_segment_reduce.offsets",
    "index_reduce.prod",
    "linalg.matrix_sqrth",
    "linalg.polar",
    "nn.functional.ctc_loss",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
    "scatter_reduce.prod",
}


COMPARED = sorted(CASES.keys() - NO_REFERENCE - WRONG_IN_EAGER - REFUSED)


@pytest.mark.parametrize("name", slow_except(COMPARED, COMPARED[::12]))
def test_operator_matches_eager(name):
    assert parity.fault("strict", CASES[name], allow_native=False) is None


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_operator_without_a_rule_is_refused(name):
    with pytest.raises(torch_anf.UnsupportedError, match="no rule"):
        parity.fault("strict", CASES[name], allow_native=False)


@pytest.mark.parametrize("name", sorted(WRONG_IN_EAGER))
def test_operator_matches_finite_differences(name):
    graph, args = CASES[name]()
    compiled = torch_anf.compile(graph, strict=True)
    assert torch.autograd.gradcheck(lambda *xs: tuple(compiled(*xs)), args)
