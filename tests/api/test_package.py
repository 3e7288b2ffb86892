"""What importing the package says when its extension doesn't suit the installed torch."""

import runpy
import shutil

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


def test_a_checkout_that_is_not_built_says_so(tmp_path):
    with pytest.raises(ImportError, match="has not been built: run `make build`"):
        runpy.run_path(shutil.copy(_built.__file__, tmp_path))
