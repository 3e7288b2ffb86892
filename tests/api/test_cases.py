"""The acceptance cases in tests/cases, compared with eager by parity.py."""

import subprocess
import sys

import edges
import models
import parity
import programs
import pytest
import real_work
import reported
import transforms
from support import may_fall_back, slow_except

SLOW = {"gpt2", "llama", "t5", "resnet", "deep_loop", "gru_variable_lengths", "adaptive_rk45"}
# How many each has in libraries.py.
LIBRARY_CASES = {"torchdiffeq": 3, "deepxde": 3, "schnet": 1, "e3nn": 1, "mace": 2, "step_": 2}


def cases(*modules, slow=SLOW):
    found = {k[5:]: v for x in modules for k, v in vars(x).items() if k.startswith("case_")}
    marks = {name: pytest.mark.slow if name in slow else () for name in found}
    return pytest.mark.parametrize(
        "case", [pytest.param(v, id=k, marks=marks[k]) for k, v in found.items()]
    )


@cases(edges)
def test_edge(case):
    assert parity.fault("backend", case, allow_native=False) is None


@cases(models, slow=SLOW | {"bert"})
def test_model(case):
    assert parity.fault("backend", case, allow_native=False) is None


@cases(programs, edges, models, real_work)
def test_from_source(case):
    assert parity.fault("strict", case, allow_native=False) is None


@cases(transforms)
def test_transform(case, request):
    if case is transforms.case_gradient_of_each_sample:
        reason = "eager's vmap loses part of a layer norm's second derivative. See test_vmap.py."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert parity.fault("strict", case, allow_native=False) is None


@may_fall_back
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@cases(reported)
def test_reported(case):
    assert parity.fault("compile", case, allow_native=True) is None


@pytest.mark.parametrize("library", slow_except(LIBRARY_CASES, LIBRARY_CASES.keys() - {"mace"}))
def test_library_from_source(library):
    # In a process of its own, since importing some of these changes global settings.
    command = [sys.executable, parity.__file__, "strict", "libraries", "-k", library]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert f"{LIBRARY_CASES[library]} passed, 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@may_fall_back
@cases(real_work)
def test_real_work(case):
    assert parity.fault("anf", case, allow_native=True) is None
