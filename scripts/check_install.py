"""Installs the last commit from git, and as a wheel that is built from its sdist, and tries each.

python scripts/check_install.py [FOLDER]

Both go into a new environment with this one's release of torch, which neither may replace. The
first is built in pip's isolation, and the second without. The interface and stress tests then run
against the wheel. FOLDER keeps the sdist, the wheel and the environment.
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
import importlib.metadata, importlib.resources, sys, llvmlite, torch

x = torch.randn(5, requires_grad=True)
y = torch.compile(lambda x: x.sin().sum(), backend="anf", options={"strict": True})(x)
(slope,) = torch.autograd.grad(y, x, create_graph=True)
assert "Anf" in slope.grad_fn.name()
torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -x.sin())

package = importlib.resources.files("torch_anf")
assert str(package).startswith(sys.prefix), package
assert (package / "py.typed").is_file() and (package / "_C.pyi").is_file()
assert "torch" in importlib.metadata.requires("torch_anf"), "a bound would replace another torch"
"""


def run(folder: Path, *command: object) -> None:
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if status := subprocess.run(list(map(str, command)), cwd=folder, env=outside).returncode:
        sys.exit(status)


def python(folder: Path, *arguments: object) -> None:
    run(folder, folder / "environment" / "bin" / "python", *arguments)


def pip(folder: Path, *arguments: object) -> None:
    python(folder, "-m", "pip", "--quiet", *arguments)


def torch_files(folder: Path) -> list[tuple[Path, int]]:
    """Installing torch again, even in the same release, would change this."""
    found = (folder / "environment").glob("lib/*/site-packages/torch-*.dist-info/RECORD")
    return [(path, path.stat().st_mtime_ns) for path in found]


def install(folder: Path, package: object) -> None:
    before = torch_files(folder)
    pip(folder, "install", "--no-compile", "--no-cache-dir", package)
    if not before or torch_files(folder) != before:
        sys.exit(f"installing {package} has replaced torch")
    python(folder, "-c", TRIAL)
    print(f'{package}: torch is untouched, and backend="anf" works', flush=True)


def check(folder: Path) -> None:
    clone, dist = folder / "clone", folder / "dist"
    venv.create(folder / "environment", with_pip=True)
    pip(folder, "install", "--no-compile", f"torch=={TORCH}", "numpy")
    install(folder, f"git+{ROOT.as_uri()}")
    pip(folder, "uninstall", "--yes", "torch_anf", "llvmlite")

    pip(folder, "install", "--no-compile", "setuptools>=77", "cmake>=4", "ninja", "build", "pytest")
    run(folder, "git", "clone", "--quiet", ROOT, clone)
    python(folder, "-m", "build", "--quiet", "--sdist", "--no-isolation", "--outdir", dist, clone)
    (sdist,) = dist.glob("*.tar.gz")
    from_source = "--no-build-isolation", "--no-cache-dir", "--no-deps"
    pip(folder, "wheel", *from_source, "--wheel-dir", dist, sdist)
    pip(folder, "uninstall", "--yes", "cmake", "ninja")
    (wheel,) = dist.glob("*.whl")
    install(folder, wheel)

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
