"""The examples that need no download, run briefly as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_poisson_pinn_learns_as_in_eager():
    output = run(EXAMPLES / "poisson_pinn.py", "--steps", 50)
    residuals = [float(number) for number in re.findall(r"residual (\S+)", output)]
    eager, compiled = residuals[:5], residuals[5:]
    assert compiled == pytest.approx(eager, rel=0.02)
    assert compiled[-1] < compiled[0] / 4


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_critic_finds_the_distance_on_two_processes():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    distances = []
    for flags in ([], ["--fsdp"]):
        output = run(*torchrun.split(), EXAMPLES / "distributed_penalty.py", "--steps", 200, *flags)
        distances.append([float(number) for number in re.findall(r"distance (\S+)", output)])
    assert distances[0] == pytest.approx(distances[1], abs=0.01)
    assert distances[0][-1] == pytest.approx(1, abs=0.25)
