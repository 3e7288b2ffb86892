"""The acceptance cases in tests/cases, compared with eager by parity.py."""

import edges
import models
import parity
import pytest
import real_work
from support import may_fall_back


def cases(module):
    found = {name[5:]: case for name, case in vars(module).items() if name.startswith("case_")}
    return pytest.mark.parametrize("case", found.values(), ids=found)


@cases(edges)
def test_edge(case):
    assert parity.fault("backend", case, allow_native=False) is None


@cases(models)
def test_model(case):
    assert parity.fault("backend", case, allow_native=False) is None


@may_fall_back
@cases(real_work)
def test_real_work(case):
    assert parity.fault("anf", case, allow_native=True) is None
