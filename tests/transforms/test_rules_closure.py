"""Every operator that a rule uses has a rule, so that no order of derivative falls back.

A formula names an operator in one of two ways: by a string in its source, or as the kernel of the
operator that it differentiates. One test covers each.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch

from torch_anf import _C
from torch_anf._capture.operators import operator_named

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = [*(CSRC / "transforms/rules").iterdir(), CSRC / "ops/expr.cpp"]
REMOVED = {"cholesky"} if torch.__version__ >= "2.14" else set()
REGISTRY = [x for x in _C.operators_with_rules() if "::" not in x and x not in REMOVED]

# ATen has a kernel for each of these, but their formulas are written out.
WITHOUT_KERNEL = {
    "_cdist_forward",
    "_fused_rms_norm",
    "_pdist_forward",
    "_prelu_kernel",
    "_weight_norm_interface",
    "cumprod",
    "dist",
    "embedding",
    "fake_quantize_per_channel_affine_cachemask",
    "fake_quantize_per_tensor_affine_cachemask",
    "gather",
    "index_select",
    "logit",
    "masked_select",
    "trace",
}


def is_operator(name):
    packet, _, overload = name.partition(".")
    found = getattr(torch.ops.aten, packet, None)
    return hasattr(found, "overloads") and (overload or "default") in found.overloads()


def test_every_rule_belongs_to_an_operator():
    assert len(REGISTRY) > 400
    assert [name for name in REGISTRY if not is_operator(name)] == []


def test_operators_that_formulas_name_have_rules():
    strings = {s for path in SOURCES for s in re.findall(r'"(\w[\w.]*)"', path.read_text())}
    arguments = {a.name for name in REGISTRY for a in operator_named(name).arguments}
    stems = {name.removesuffix("_forward") for name in REGISTRY if name.endswith("_forward")}
    named = {s for s in strings - arguments - stems - {"_backward"} if is_operator(s)}
    assert {"mul.Tensor", "threshold_backward", "linalg_solve_triangular"} <= named
    assert sorted(name for name in named if not _C.has_rule(name)) == []


def test_kernels_of_operators_with_rules_have_rules():
    def kernels(name):
        packet, dot, overload = name.partition(".")
        stem = packet.removesuffix("_forward")
        names = (f"{stem}_backward", f"{stem}_backward{dot}{overload}", f"{stem}_backward_data")
        return [kernel for kernel in names if is_operator(kernel)]

    lacking = {name for name in REGISTRY if not all(map(_C.has_rule, kernels(name)))}
    assert lacking == WITHOUT_KERNEL


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it lists those of 2.13")
def test_manual_lists_the_operators_that_have_no_rule():
    script = runpy.run_path(str(CSRC.parent / "scripts/list_operators.py"))
    assert script["updated_page"]() == script["PAGE"].read_text(), "run scripts/list_operators.py"
