"""The examples that need no download, run briefly as a user runs them."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs one in this process, which has done the imports already."""

    def run_here(name, steps, *options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, "--steps", str(steps), *options])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_here


def assert_learns(output):
    losses = [float(number) for number in re.findall(r"step +\d+ +\w+ (\S+)", output)]
    assert len(losses) == 10 and min(losses[5:]) < 0.7 * losses[0]
    assert "ms in eager" in output


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


@pytest.mark.parametrize("name", ["burgers_pinn", "potential", "neural_ode", "tree_network"])
def test_example_learns_and_reports(name, example, tmp_path):
    assert_learns(example(name, 200))
    assert len(list(tmp_path.glob("*.png"))) == (name != "tree_network")


@needs("torchdiffeq")
@pytest.mark.parametrize("options", [[], pytest.param(["--adjoint"], marks=pytest.mark.slow)])
def test_ode_is_learned_through_the_library(options, example):
    assert_learns(example("torchdiffeq_ode", 100, *options))


@pytest.mark.slow
@needs("mace")
def test_mace_learns_from_batches_of_different_sizes(tmp_path):
    # In a process of its own, since importing mace changes global settings.
    options = "--steps", 20, "--width", 4, "--plot", tmp_path / "forces.png"
    output = run(EXAMPLES / "mace_forces.py", *options)
    assert_learns(output)
    assert len(set(re.findall(r"(\d+) atoms", output))) > 3


@pytest.mark.slow
def test_wave_function_finds_the_exact_energy(example):
    output = example("wave_function", 200)
    assert_learns(output)
    assert "Taylor mode" in output
    found, exact = re.search(r"energy (\S+) .* exactly (\S+)", output).groups()
    assert float(found) == pytest.approx(float(exact), abs=0.03)


def test_poisson_pinn_learns_as_in_eager(example):
    output = example("poisson_pinn", 50)
    residuals = [float(number) for number in re.findall(r"residual (\S+)", output)]
    eager, compiled = residuals[:5], residuals[5:]
    assert compiled == pytest.approx(eager, rel=0.02)
    assert compiled[-1] < compiled[0] / 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_critic_finds_the_distance_on_two_processes():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    distances = []
    for flags in ([], ["--fsdp"]):
        output = run(*torchrun.split(), EXAMPLES / "distributed_penalty.py", "--steps", 200, *flags)
        distances.append([float(number) for number in re.findall(r"distance (\S+)", output)])
    assert distances[0] == pytest.approx(distances[1], abs=0.01)
    assert distances[0][-1] == pytest.approx(1, abs=0.25)
