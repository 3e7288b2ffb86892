"""NVRTC compiles every kernel of the benchmarks, the models and the library cases, with no GPU.

The programs run on the CPU, which stands in for the device: each region, gather, concatenation and
loop that is lowered for it is also written for CUDA.
"""

import importlib
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import libraries
import models
import parity
import pytest
import torch
from support import lenient, slow_except, source
from torch.utils._pytree import tree_leaves

import torch_anf
from torch_anf import _C


def all_workloads():
    folder = Path(__file__).parents[2] / "benchmarks"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        modules = [importlib.import_module(x.stem) for x in sorted(folder.glob("*workloads.py"))]
    return {f"{x.__name__}.{name}": w for x in modules for name, w in x.WORKLOADS.items()}


WORKLOADS = all_workloads()
QUICK = ["workloads.forces", "workloads.pendulum", "science_workloads.heston"]


def cases_in(module):
    return [name for name in vars(module) if name.startswith("case_")]


def assert_nvrtc_compiles(sources):
    try:
        _C.compile_cuda("", 80)
    except RuntimeError as absent:
        pytest.skip(f"{absent}: requirements-dev.txt names its package")
    assert sources
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        codes = pool.map(lambda job: _C.compile_cuda(*job), itertools.product(sources, (80, 90)))
        assert {code[1:4] for code in codes} == {b"ELF"}


@pytest.mark.parametrize("name", slow_except(WORKLOADS, QUICK))
def test_benchmark(name):
    workload = WORKLOADS[name]
    compiled = source(workload.loss)
    assert_nvrtc_compiles(_C.cuda_sources(lambda: compiled(*workload.make_args()).backward()))


@pytest.mark.parametrize("name", slow_except(cases_in(models), ["case_vit"]))
def test_model(name):
    function, (args, *_) = getattr(models, name)()
    assert_nvrtc_compiles(
        _C.cuda_sources(lambda: tree_leaves(lenient(function)(*args))[0].backward())
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", cases_in(libraries))
def test_library(name, tmp_path):
    # In a process of its own, since importing some of these changes global settings.
    settings = {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, name, tmp_path]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=900)
    assert_nvrtc_compiles([path.read_text() for path in tmp_path.iterdir()])


def train(case):
    function, calls = parity.calls(case)
    compiled = torch_anf.compile(function)
    for args in calls:
        results = [y for y in parity.tensors(compiled(*args)) if y.requires_grad]
        torch.autograd.backward(results, [torch.ones_like(y) for y in results])


if __name__ == "__main__":
    _, case_name, folder = sys.argv
    for number, text in enumerate(_C.cuda_sources(lambda: train(getattr(libraries, case_name)))):
        Path(folder, f"{number}.cu").write_text(text)
