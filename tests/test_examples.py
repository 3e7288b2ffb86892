"""The examples that need no download, run briefly as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_poisson_pinn_learns_as_in_eager():
    output = run(EXAMPLES / "poisson_pinn.py", "--steps", 50)
    residuals = [float(number) for number in re.findall(r"residual (\S+)", output)]
    eager, compiled = residuals[:5], residuals[5:]
    assert compiled == pytest.approx(eager, rel=0.02)
    assert compiled[-1] < compiled[0] / 4
