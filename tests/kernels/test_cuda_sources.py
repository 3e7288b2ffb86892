"""NVRTC compiles every region of the benchmarks and the model cases, with no GPU."""

import functools
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import pytest
import torch
from support import lenient, slow_except
from torch.utils._pytree import tree_leaves

import torch_anf
from torch_anf import _C

WORKLOADS = runpy.run_path(Path(__file__).parents[2] / "benchmarks/workloads.py")["WORKLOADS"]


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        _C.compile_cuda("", 80)
    except RuntimeError as absent:
        pytest.skip(f"{absent}: requirements-dev.txt names its package")


def assert_compiles(step):
    sources = _C.cuda_sources(step)
    assert sources
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for architecture in (80, 90):
            compile_all = functools.partial(pool.map, _C.compile_cuda, sources)
            assert {code[1:4] for code in compile_all([architecture] * len(sources))} == {b"ELF"}


@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmark(name):
    workload = WORKLOADS[name]
    compiled = torch_anf.compile(workload.loss, strict=True)
    assert_compiles(lambda: compiled(*workload.make_args()).backward())


@pytest.mark.parametrize(
    "name", slow_except([x for x in vars(models) if x.startswith("case_")], ["case_vit"])
)
def test_model(name):
    function, (args, *_) = getattr(models, name)()
    assert_compiles(lambda: tree_leaves(lenient(function)(*args))[0].backward())
