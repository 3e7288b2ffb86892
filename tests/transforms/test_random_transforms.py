"""Random programs under jvp and vmap. The reference for vmap is a loop over the samples."""

import runpy

import pytest
import random_programs
import torch
from support import assert_parity, leaf, slow_except, source
from torch.func import grad, jvp, vmap

import torch_anf


class Writer(random_programs.Writer):
    """Its programs draw nothing, and no size in them depends on data."""

    def other_forms(self, scope):
        return []

    def some_rows(self, scope):
        return self.pick(*scope.values)

    def write(self, scope):
        while " > " in (lines := super().write(scope))[0].partition("=")[0] or "no_grad" in str(
            lines
        ):
            pass
        return lines


def random_function(seed, folder):
    path = folder / "program.py"
    path.write_text(Writer(seed, bodies=1 + seed % 3).program())
    program = runpy.run_path(str(path))["program"]
    return lambda x, y: program(x * 1, x * y, (x + y).sin().clone(), 2, y)[0].sin()


def along(f):
    return lambda x, y: jvp(f, (x, y), (y, x.cos()))[1]


def gradient(f):
    return grad(lambda x, y: f(x, y).square().sum())


def looped(f):
    return lambda xs, y: torch.stack([f(x, y) for x in xs])


@pytest.mark.parametrize("seed", slow_except(range(48), range(3)))
def test_random_program_under_transforms(seed, tmp_path):
    f = random_function(seed, tmp_path)
    inner = [lambda f: f, along, gradient, lambda f: along(gradient(f))][seed // 2 % 4](f)
    try:
        if seed % 2:
            assert_parity(along(inner), lambda: (leaf(3, 3), leaf(3, 3)), build=source)
        else:
            compiled = source(vmap(inner, (0, None)))
            assert_parity(
                looped(inner), lambda: (leaf(4, 3, 3), leaf(3, 3)), build=lambda _: compiled
            )
    except torch_anf.UnsupportedError as refusal:
        pytest.skip(str(refusal))
    except RuntimeError as error:
        # A branch that cannot be staged falls back, and PyTorch's vmap refuses it.
        if not str(error).startswith("vmap: It looks like"):
            raise
        pytest.skip(str(error))
