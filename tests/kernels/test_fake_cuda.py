"""The model cases are imported, differentiated and lowered on fake CUDA tensors.

The test runs this file as a script, since letting torch take such tensors can't be undone.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from torch_anf import _C
from torch_anf._capture.operators import type_of
from torch_anf._frontends.dynamo.backend import backend


def on_cuda(tensor):
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cuda:0")


def capture(case):
    """Each function that the backend makes of a case, with stand-ins for its arguments."""
    function, ((inputs, _), _) = case()
    captured = []

    def keep(graph, examples):
        captured.append((backend(graph, examples, {"strict": True}), examples))
        return graph

    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in inspect.getclosurevars(function).nonlocals["model"].modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(on_cuda(parameter)))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, on_cuda(buffer))
        torch.compile(function, backend=keep)(tree_map_only(torch.Tensor, on_cuda, inputs), None)
    return captured


def stand_in(fake):
    return _C.stand_in(type_of(fake)).requires_grad_(fake.requires_grad)


def check(case):
    stages, captured = [], capture(case)

    def lower():
        for function, fakes in captured:
            stages.append(function.explain(*map(stand_in, fakes))["texts"])

    sources = _C.cuda_sources(lower)
    program = "".join(stage["optimized"] for stage in stages)
    bytecode = "".join(stage["bytecode"] for stage in stages)
    assert "_backward(" in program and "@cuda:0" in program
    calls = re.findall(r"^ +(?:pin |recompute )*\w+(.*?) = (.*)", program, re.MULTILINE)
    assert [call for declared, call in calls if not declared] == [], "their types are unknown"
    on_cpu = [call for declared, call in calls if declared.count("[") != declared.count("@cuda:0")]
    # torch.tensor makes a literal on the host, and then moves it.
    assert [call for call in on_cpu if not call.startswith("clone(constant")] == []
    assert "workspace" not in bytecode and "callback" not in bytecode
    assert sources and "fused {" in bytecode


@pytest.mark.slow
def test_no_cpu_tensor_leaks_into_a_model():
    assert subprocess.run([sys.executable, __file__], timeout=600).returncode == 0


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "cases"))
    import models

    _C.allow_fake_cuda()
    for name, case in dict(vars(models)).items():
        if name.startswith("case_"):
            print(name, flush=True)
            check(case)
