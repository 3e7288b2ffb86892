"""The acceptance cases in tests/cases, compared with eager by parity.py."""

import edges
import models
import parity
import programs
import pytest
import real_work
from support import may_fall_back

SLOW = {"gpt2", "llama", "t5", "resnet", "deep_loop", "gru_variable_lengths", "adaptive_rk45"}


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


# Those that the source front end leaves to PyTorch.
FALL_BACK = (real_work.case_deep_equilibrium, models.case_t5)


@may_fall_back
@cases(programs, edges, models, real_work)
def test_from_source(case):
    falls_back = case in FALL_BACK
    assert parity.fault("compile" if falls_back else "strict", case, falls_back) is None


@pytest.mark.slow
@may_fall_back
@cases(real_work)
def test_real_work(case):
    assert parity.fault("anf", case, allow_native=True) is None
