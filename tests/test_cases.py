"""The acceptance cases in tests/cases, compared with eager by parity.py."""

import edges
import models
import parity
import programs
import pytest
import real_work
from support import may_fall_back


def cases(*modules):
    found = {k[5:]: v for x in modules for k, v in vars(x).items() if k.startswith("case_")}
    return pytest.mark.parametrize("case", found.values(), ids=found)


@cases(edges)
def test_edge(case):
    assert parity.fault("backend", case, allow_native=False) is None


@cases(models)
def test_model(case):
    assert parity.fault("backend", case, allow_native=False) is None


# Those that the source front end leaves to PyTorch.
FALL_BACK = (real_work.case_deep_equilibrium, models.case_t5)


@may_fall_back
@cases(programs, edges, models, real_work)
def test_from_source(case):
    falls_back = case in FALL_BACK
    assert parity.fault("compile" if falls_back else "strict", case, falls_back) is None


@may_fall_back
@cases(real_work)
def test_real_work(case):
    assert parity.fault("anf", case, allow_native=True) is None
