"""Installs the last commit from git, from an sdist and from a wheel, and tries each.

python scripts/check_install.py [FOLDER]

Each goes into a new environment, with this one's version of torch. The interface and stress tests
then run against the wheel. FOLDER keeps the sdist, the wheel and the last environment.
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from build import ROOT

TORCH = importlib.metadata.version("torch").partition("+")[0]

# It does not import torch_anf first: PyTorch must find the backend by its name.
TRIAL = """
import importlib.metadata, importlib.resources, sys, torch

x = torch.randn(5, requires_grad=True)
y = torch.compile(lambda x: x.sin().sum(), backend="anf", options={"strict": True})(x)
(slope,) = torch.autograd.grad(y, x, create_graph=True)
assert "Anf" in slope.grad_fn.name()
torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -x.sin())

package = importlib.resources.files("torch_anf")
assert str(package).startswith(sys.prefix), package
assert (package / "py.typed").is_file() and (package / "_C.pyi").is_file()
assert importlib.metadata.requires("torch_anf") == ["torch==" + torch.__version__.split("+")[0]]
"""


def run(folder: Path, *command: object) -> None:
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if status := subprocess.run(list(map(str, command)), cwd=folder, env=outside).returncode:
        sys.exit(status)


def python(folder: Path, *arguments: object) -> None:
    run(folder, folder / "environment" / "bin" / "python", *arguments)


def pip(folder: Path, *arguments: object) -> None:
    python(folder, "-m", "pip", "--quiet", *arguments)


def new_environment(folder: Path, *packages: str) -> None:
    venv.create(folder / "environment", clear=True, with_pip=True)
    pip(folder, "install", "--no-compile", f"torch=={TORCH}", "numpy", *packages)


def try_backend(folder: Path, way: str) -> None:
    python(folder, "-c", TRIAL)
    print(f'{way}: backend="anf" works', flush=True)


def check(folder: Path) -> None:
    build_tools = "setuptools>=77", "cmake>=4", "ninja"
    from_source = "--no-build-isolation", "--no-cache-dir"
    clone, dist = folder / "clone", folder / "dist"

    new_environment(folder, *build_tools, "build")
    pip(folder, "install", *from_source, f"git+{ROOT.as_uri()}")
    try_backend(folder, "git")

    run(folder, "git", "clone", "--quiet", ROOT, clone)
    python(folder, "-m", "build", "--quiet", "--sdist", "--no-isolation", "--outdir", dist, clone)
    (sdist,) = dist.glob("*.tar.gz")
    new_environment(folder, *build_tools)
    pip(folder, "install", *from_source, sdist)
    try_backend(folder, sdist.name)

    pip(folder, "wheel", *from_source, "--no-deps", "--wheel-dir", dist, sdist)
    (wheel,) = dist.glob("*.whl")
    new_environment(folder, "pytest")
    pip(folder, "install", wheel)
    try_backend(folder, wheel.name)

    tests = "test_interface.py", "test_stress.py"
    for name in ("conftest.py", *(f"api/{test}" for test in tests)):
        shutil.copy(clone / "tests" / name, folder)
    python(folder, "-m", "pytest", "--quiet", *tests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="one that does not exist yet")
    folder = parser.parse_args().folder
    if folder is None:
        with tempfile.TemporaryDirectory() as temporary:
            check(Path(temporary))
    elif folder.exists():
        parser.error(f"{folder} exists already")
    else:
        folder.mkdir(parents=True)
        check(folder.resolve())


if __name__ == "__main__":
    main()
