"""Configures CMake in build/, for this Python and its torch, and builds the given targets.

python scripts/build.py extension         # torch_anf/_C.*.so
python scripts/build.py anf_tests         # build/anf_tests, from tests/cpp
python scripts/build.py anf_benchmarks    # build/anf_benchmarks, from benchmarks/cpp
python scripts/build.py --for-editors     # build/editors/compile_commands.json, a file at a time
"""

import compileall
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
EXTENSION = ROOT / "torch_anf" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
BUILT_AGAINST = ROOT / "torch_anf" / "built_against.txt"
BYTES_PER_JOB = 2 << 30


def tool(name: str) -> str:
    """An environment that hasn't been activated has pip's tools beside Python, not on the path."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which(name, path=folders) or name


def job_count() -> int:
    """By the cores and the memory that this process may use, unless MAX_JOBS says."""
    if "MAX_JOBS" in os.environ:
        return int(os.environ["MAX_JOBS"])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")  # A container's.
    if limit.exists() and (text := limit.read_text().strip()) != "max":
        memory = min(memory, int(text))
    return max(1, min(cores, memory // BYTES_PER_JOB))


def cmake(*arguments: object) -> None:
    if status := subprocess.run([tool("cmake"), *map(str, arguments)], check=False).returncode:
        raise SystemExit(status)


def configure(folder: Path = BUILD, *settings: str) -> None:
    """Once it has been done with these tools, the build does it again by itself where it must."""
    tools = f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}"
    stamp, wanted = folder / "configured_with.txt", "\n".join([tool("cmake"), *tools, *settings])
    if not stamp.exists() or stamp.read_text() != wanted:
        options = "--fresh", "--log-level=WARNING", "-G", "Ninja"
        cmake("-S", ROOT, "-B", folder, *options, *tools, *settings)
        stamp.write_text(wanted)


def build(*targets: str, folder: Path = BUILD) -> None:
    configure(folder)
    cmake("--build", folder, "--parallel", job_count(), "--target", *targets)
    if "extension" in targets:  # As pip would, since Python may not write bytecode in a checkout.
        compileall.compile_dir(EXTENSION.parent, quiet=1)


if __name__ == "__main__":
    if sys.argv[1:] == ["--for-editors"]:
        configure(BUILD / "editors", "-DCMAKE_UNITY_BUILD=OFF")
    else:
        build(*sys.argv[1:] or ["extension"])
