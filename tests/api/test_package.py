"""What importing the package says when its extension doesn't suit the installed torch."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from torch_anf import _built


def test_another_torch_is_refused_in_one_sentence(monkeypatch):
    built = torch.__version__.partition("+")[0]
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu130")
    with pytest.raises(ImportError, match=f"built against torch {built}, but this is torch 2.9.1:"):
        runpy.run_path(_built.__file__)


def test_another_build_of_the_same_torch_is_accepted(monkeypatch):
    built = torch.__version__.partition("+")[0]
    monkeypatch.setattr(torch, "__version__", f"{built}+cu130")
    assert runpy.run_path(_built.__file__)["_found"] == built


@pytest.mark.parametrize(
    "version, is_refused",
    [("2.9.1", True), ("2.12.0", False), ("2.14.1", False), ("2.15.0.dev20261001", True)],
)
def test_the_build_refuses_an_unsupported_torch(version, is_refused):
    root = Path(__file__).parents[2]
    cmake = runpy.run_path(root / "scripts" / "build.py")["tool"]("cmake")
    command = [cmake, f"-DTORCH_VERSION={version}", "-P", root / "cmake" / "torch_range.cmake"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(done.returncode) == is_refused == (f"has torch {version}." in done.stderr)


def test_a_checkout_that_is_not_built_says_so(tmp_path):
    with pytest.raises(ImportError, match="has not been built: run `make build`"):
        runpy.run_path(shutil.copy(_built.__file__, tmp_path))
