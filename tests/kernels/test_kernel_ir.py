"""The kernel IR through its text form: printed, verified, and run as machine code."""

import ctypes

import pytest
import torch
from llvmlite import binding
from support import leaf

import torch_anf
from torch_anf import _C
from torch_anf._capture import llvm

pytestmark = pytest.mark.skipif(llvm.vector_bytes() == 0, reason="this processor has no FMA")

# Its words are a pointer to floats, their count, and the place for the sum of their squares.
SUM_OF_SQUARES = """{ %0:ptr =
  %1:ptr = load %0
  %2:i64 = constant 8
  %3:ptr = offset %0 %2
  %4:i64 = load %3
  %5:i64 = constant 0
  %6:b8 = less_equal %5 %4
  require %6 7
  %7:f64 = constant 0
  %14:f64 = for %5 %4 %7 1 { %8:i64 %9:f64 =
    %10:i64 = mul %8 %2
    %11:ptr = offset %1 %10
    %12:f64 = load %11
    %13:f64 = fma %12 %12 %9
  yield %13 }
  %15:ptr = offset %3 %2
  store %15 %14
yield }
"""


def run(text, words):
    code = llvm.compile_module(_C.kernel_to_llvm(text))
    kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p).from_address(code.address)
    return kernel(words.data_ptr())


def test_text_is_printed_as_it_was_read():
    assert _C.kernel_text(SUM_OF_SQUARES) == SUM_OF_SQUARES


@pytest.mark.parametrize("count, status, total", [(3, 0, 14), (0, 0, 0), (-1, 7, 0)])
def test_loop_with_a_run_time_extent(count, status, total):
    x = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    words = torch.tensor([x.data_ptr(), count, 0])
    assert run(SUM_OF_SQUARES, words) == status
    assert words.view(torch.float64)[2] == total


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("fma %12 %12 %9", "fma %12 %10 %9"),
        ("store %15 %14", "store %15 %13"),
        ("%15:ptr = offset", "%3:ptr = offset"),
        ("require %6", "require %4"),
        ("yield %13", "yield"),
        ("load %11", "load %10"),
        ("%7:f64", "%7:f16"),
        ("mul", "times"),
        ("yield }\n", ""),
    ],
)
def test_a_faulty_function_is_refused(right, wrong):
    with pytest.raises(ValueError):
        _C.kernel_text(SUM_OF_SQUARES.replace(right, wrong))


def kernels_of_a_simulator():
    def simulate(x, w):
        for _ in range(20):
            x = torch.where(x > 0, x.sin(), x.roll(1, 1)).t().softmax(0).t() @ w
        return x.sum()

    text = torch_anf.explain(simulate, leaf(5, 19), leaf(19, 19)).stages["kernels"]
    return ["{ %0" + function for function in text.split("{ %0")[1:]]


def test_explain_shows_kernels_that_can_be_read_back():
    forward, backward = (x[: x.rindex("}") + 2] for x in kernels_of_a_simulator())
    assert _C.kernel_text(forward) == forward and _C.kernel_text(backward) == backward


@pytest.mark.parametrize("size, is_prefetched", [(256, False), (8192, True)])
def test_only_long_operands_are_prefetched(size, is_prefetched):
    def decay(x):
        for _ in range(20):
            x = x - 0.1 * x * x
        return x.sum()

    text = torch_anf.explain(decay, leaf(size)).stages["kernels"]
    assert ("prefetch" in text) == is_prefetched


def test_the_code_compiles_for_aarch64():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("this llvmlite was built without AArch64")
    for text in kernels_of_a_simulator():
        module = binding.parse_assembly(_C.kernel_to_llvm(text[: text.rindex("}") + 1]))
        module.verify()
        assert "fmla" in machine.emit_assembly(module)
