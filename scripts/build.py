"""Writes build/build.ninja and runs it. The extension and the C++ tests share their objects.

python scripts/build.py extension    # torch_anf/_C.*.so
python scripts/build.py tests        # build/anf_tests, from tests/cpp
python scripts/build.py benchmarks   # one program in build/ for each file in benchmarks/cpp
"""

import functools
import importlib.util
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from batches import MAX_LINES, ROOT, write_batches

BUILD = ROOT / "build"
EXTENSION = ROOT / "torch_anf" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
# torch_anf/_built.py reads this before it loads the extension.
BUILT_AGAINST = ROOT / "torch_anf" / "built_against.txt"
GOOGLETEST = "googletest/googletest"  # Below BUILD, where scripts/get_googletest.sh puts it.
GOOGLETEST_SOURCES = [BUILD / GOOGLETEST / "src" / f for f in ("gtest-all.cc", "gtest_main.cc")]

# GCC 12 raises these inside torch's headers, the standard library and its own intrinsics.
FALSE_ALARMS = "-Wno-stringop-overflow -Wno-maybe-uninitialized -Wno-psabi"

# Each file in csrc/kernels/cpu/isa is built once for each of these.
INSTRUCTION_SETS = {"DEFAULT": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["AVX2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["AVX512"] = (
        "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -Wno-uninitialized"
    )


@functools.cache
def torch_folder() -> Path:
    """Found without importing torch, which would add seconds to every rebuild."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("torch_anf builds against an installed torch: install torch first")
    return Path(spec.origin).parent


def torch_version() -> str:
    """Without a suffix such as +cpu, since all the builds of a release have one C++ interface."""
    return str(runpy.run_path(str(torch_folder() / "version.py"))["__version__"]).partition("+")[0]


def escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def common_flags() -> list[str]:
    system = [torch_folder() / "include", sysconfig.get_path("include"), f"{GOOGLETEST}/include"]
    warnings = ["-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    includes = ["-I../csrc", *(f"-isystem{folder}" for folder in system)]
    return ["-std=c++20", "-fPIC", "-fvisibility=hidden", *warnings, *includes]


def rules() -> str:
    torch = torch_folder()
    launcher = "ccache " if shutil.which("ccache") else ""
    return f"""
cxx = {os.environ.get("CXX", "c++")}
common = {shlex.join(common_flags())} -fopenmp -pipe {FALSE_ALARMS} {os.environ.get("CXXFLAGS", "")}
libraries = -L"{torch}/lib" -ltorch_cpu -lc10 -fopenmp {os.environ.get("LDFLAGS", "")}
rpath = -Wl,-rpath,"{torch}/lib"

rule compile
  command = {launcher}$cxx $common $flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $in
rule link_extension
  command = $cxx -shared $in -o $out $libraries -ltorch_python
  description = link $out
rule note_version
  command = echo {torch_version()} > $out
  description = write $out
rule link_program
  command = $cxx $in -o $out $libraries $rpath
  description = link $out
"""


def sources(folder: str) -> list[Path]:
    return sorted((ROOT / folder).rglob("*.cpp"))


KERNELS = sources("csrc/kernels/cpu/isa")
BINDINGS = sources("csrc/python")
CORE = [source for source in sources("csrc") if source not in KERNELS + BINDINGS]

# Each folder's flags and lines to a batch. Small batches keep the edit of a pass quick to build.
FOLDERS = {
    "csrc/runtime": ("-O2", MAX_LINES),
    "csrc/lower": ("-O2", MAX_LINES),
    "csrc/autograd": ("-O2", MAX_LINES),
    "csrc/kernels": ("-O2", MAX_LINES),
    "csrc/pipeline": ("-O2", MAX_LINES),
    "csrc/ops": ("-O2", MAX_LINES),
    "csrc/ir": ("-O2", MAX_LINES),
    "csrc/opt": ("-O2", 600),
    "csrc/transforms": ("-O1", 2500),
    "csrc/composite": ("-O1", MAX_LINES),
}


def kernel_flags(isa: str) -> str:
    # No contraction: a recomputed value must have the bits that it had before. Arithmetic on the
    # bits of a float wraps in the lanes whose results are thrown away.
    exact = "-fno-math-errno -ffp-contract=off -fwrapv"
    return f"{exact} -DCPU_CAPABILITY={isa} -DCPU_CAPABILITY_{isa} {INSTRUCTION_SETS[isa]}"


def object_of(source: Path) -> str:
    return escape(Path("objects", f"{source.relative_to(ROOT)}.o"))


def compile_step(source: Path, flags: str) -> str:
    # Depfiles leave out torch's headers, so this file stands for them when torch is upgraded.
    inputs = f"../{escape(source.relative_to(ROOT))} | {escape(torch_folder() / 'version.py')}"
    return f"build {object_of(source)}: compile {inputs}\n  flags = {flags}"


def folder_batches(folder: str, max_lines: int = MAX_LINES) -> list[Path]:
    files = [path for path in sources(folder) if path not in KERNELS]
    return write_batches(files, BUILD / "batches" / folder.replace("/", "_"), max_lines)


def kernel_batches(isa: str) -> list[Path]:
    return write_batches(KERNELS, BUILD / "batches" / f"kernels_{isa}_")


def manifest() -> str:
    lines = [rules()]

    def compile_files(files: list[Path], flags: str) -> list[str]:
        lines.extend(compile_step(path, flags) for path in files)
        return list(map(object_of, files))

    def compile_folder(folder: str, flags: str, max_lines: int = MAX_LINES) -> list[str]:
        return compile_files(folder_batches(folder, max_lines), flags)

    bindings = compile_folder("csrc/python", "-O2")
    core = [x for name, settings in FOLDERS.items() for x in compile_folder(name, *settings)]
    # The linker keeps the first copy of an inline function, which must run on every machine.
    for isa in INSTRUCTION_SETS:
        core += compile_files(kernel_batches(isa), f"-O3 {kernel_flags(isa)}")

    extension, note = (f"../{escape(x.relative_to(ROOT))}" for x in (EXTENSION, BUILT_AGAINST))
    lines.append(f"build {extension}: link_extension {' '.join(bindings + core)}")
    lines.append(f"build {note}: note_version {extension}")
    lines.append(f"build extension: phony {extension} {note}")

    tests = compile_folder("tests/cpp", "-O0")
    tests += compile_files(GOOGLETEST_SOURCES, f"-O0 -I{GOOGLETEST}")
    lines.append(f"build anf_tests: link_program {' '.join(tests + core)}")
    lines.append("build tests: phony anf_tests")

    programs = sources("benchmarks/cpp")
    for path in programs:
        objects = compile_files([path], "-O2") + core
        lines.append(f"build {path.stem}: link_program {' '.join(objects)}")
    lines.append(f"build benchmarks: phony {' '.join(path.stem for path in programs)}")
    return "\n".join(lines) + "\n"


def job_count() -> int:
    return int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)


def build(arguments: list[str], more_steps: str = "") -> None:
    BUILD.mkdir(exist_ok=True)
    (BUILD / "build.ninja").write_text(manifest() + more_steps)
    # An environment that hasn't been activated has it beside Python, and not on the path.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
    command = [ninja, "-j", str(job_count()), *arguments]
    if status := subprocess.run(command, cwd=BUILD, check=False).returncode:
        raise SystemExit(status)


if __name__ == "__main__":
    build(sys.argv[1:] or ["extension"])
