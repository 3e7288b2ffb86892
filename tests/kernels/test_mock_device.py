"""Runs the tests of on_mock_device.py in a process of their own, and NVRTC on their kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_cuda_sources import assert_nvrtc_compiles

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.backends.cuda.is_built(),
    reason="the mock needs Linux, and a torch that has no CUDA of its own",
)


def run_on_mock(*arguments, **settings):
    command = [sys.executable, HERE / "mock_device.py", *arguments]
    assert subprocess.run(command, env=os.environ | settings, timeout=3000).returncode == 0


def test_programs():
    run_on_mock("pytest", "-q", HERE / "on_mock_device.py")


@pytest.mark.slow
def test_the_workloads_and_what_nvrtc_makes_of_all_the_programs(tmp_path):
    run_on_mock("pytest", "-qm", "", HERE / "on_mock_device.py", MOCK_DEVICE_SOURCES=str(tmp_path))
    assert_nvrtc_compiles([path.read_text() for path in tmp_path.iterdir()])
