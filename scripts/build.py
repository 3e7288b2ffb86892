"""Writes build/build.ninja and runs it. The extension and the C++ tests share their objects.

python scripts/build.py extension    # torch_anf/_C.*.so
python scripts/build.py tests        # build/anf_tests, from tests/cpp
python scripts/build.py benchmarks   # one program in build/ for each file in benchmarks/cpp
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
EXTENSION = ROOT / "torch_anf" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
GOOGLETEST = "googletest/googletest"  # Below BUILD, where scripts/get_googletest.sh puts it.

# Each file in csrc/kernels/cpu/isa is built once for each of these.
INSTRUCTION_SETS = {"DEFAULT": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["AVX2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["AVX512"] = (
        "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c"
        " -Wno-uninitialized -Wno-maybe-uninitialized"  # GCC 12 warns about its own intrinsics.
    )


def torch_folder() -> Path:
    """Found without importing torch, which would add seconds to every rebuild."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("torch_anf builds against an installed torch: install torch first")
    return Path(spec.origin).parent


def escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def rules() -> str:
    torch = torch_folder()
    launcher = "ccache " if shutil.which("ccache") else ""
    system = [torch / "include", sysconfig.get_path("include"), f"{GOOGLETEST}/include"]
    includes = " ".join(f'-isystem "{folder}"' for folder in system)
    return f"""
cxx = {os.environ.get("CXX", "c++")}
common = -std=c++20 -fPIC -fvisibility=hidden -fopenmp -Wall -Wextra $
  -Wno-missing-field-initializers -I../csrc {includes} {os.environ.get("CXXFLAGS", "")}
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
rule link_program
  command = $cxx $in -o $out $libraries $rpath
  description = link $out
"""


def manifest() -> str:
    lines = [rules()]

    def compile_file(source: Path, flags: str, variant: str = "") -> str:
        relative = source.relative_to(ROOT)
        output = escape(Path("objects", f"{relative}{variant}.o"))
        lines.append(f"build {output}: compile ../{escape(relative)}\n  flags = {flags}")
        return output

    core, per_isa, bindings = [], [], []
    for source in sorted((ROOT / "csrc").rglob("*.cpp")):
        if source.parent.name == "isa":
            for name, flags in INSTRUCTION_SETS.items():
                isa = f"-DCPU_CAPABILITY={name} -DCPU_CAPABILITY_{name} {flags}"
                # No contraction: a recomputed value must have the bits that it had before.
                exact = "-O3 -fno-math-errno -ffp-contract=off"
                per_isa.append((name, compile_file(source, f"{exact} {isa}", f".{name}")))
        elif source.parent.name == "python":
            bindings.append(compile_file(source, "-O2"))
        else:
            core.append(compile_file(source, "-O1" if source.parent.name == "rules" else "-O2"))
    # The linker keeps the first copy of an inline function, which must run on every machine.
    core += [output for isa in INSTRUCTION_SETS for name, output in per_isa if name == isa]

    extension = f"../{escape(EXTENSION.relative_to(ROOT))}"
    lines.append(f"build {extension}: link_extension {' '.join(bindings + core)}")
    lines.append(f"build extension: phony {extension}")

    tests = [compile_file(path, "-O0") for path in sorted((ROOT / "tests/cpp").glob("*.cpp"))]
    for name in ("gtest-all.cc", "gtest_main.cc"):
        tests.append(compile_file(BUILD / GOOGLETEST / "src" / name, f"-O0 -I{GOOGLETEST}"))
    lines.append(f"build anf_tests: link_program {' '.join(tests + core)}")
    lines.append("build tests: phony anf_tests")

    programs = sorted((ROOT / "benchmarks/cpp").glob("*.cpp"))
    for path in programs:
        objects = [compile_file(path, "-O2"), *core]
        lines.append(f"build {path.stem}: link_program {' '.join(objects)}")
    lines.append(f"build benchmarks: phony {' '.join(path.stem for path in programs)}")
    return "\n".join(lines) + "\n"


def job_count() -> int:
    return int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)


def ninja_command(arguments: list[str]) -> list[str]:
    """To be run in BUILD, where this writes the manifest."""
    BUILD.mkdir(exist_ok=True)
    (BUILD / "build.ninja").write_text(manifest())
    return [str(Path(ninja.BIN_DIR, "ninja")), "-j", str(job_count()), *arguments]


def build(arguments: list[str]) -> None:
    if status := subprocess.run(ninja_command(arguments), cwd=BUILD, check=False).returncode:
        raise SystemExit(status)


if __name__ == "__main__":
    build(sys.argv[1:] or ["extension"])
