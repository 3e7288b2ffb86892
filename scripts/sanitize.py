"""Builds the C++ with sanitizers, and runs what they can check. It needs Linux.

python scripts/sanitize.py address    # the C++ tests, under ASan and UBSan
python scripts/sanitize.py thread     # the Python tests of threads, under TSan; it needs GCC
CXX=clang++ python scripts/sanitize.py fuzz --seconds 600    # the IR parser, under libFuzzer
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from build import BUILD, ROOT, build

# Their time goes to other compilers.
SLOW_TESTS = "CudaKernels.*Regions*:CudaKernels.ALongSum*:RealNvrtc.*"


def run(folder: Path, *command: object, **settings: str) -> None:
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"} | settings
    sys.exit(subprocess.run(list(map(str, command)), cwd=folder, env=environment).returncode)


def address() -> None:
    build("anf_tests_address")
    options = "--gtest_brief=1", f"--gtest_filter=-{SLOW_TESTS}"
    run(ROOT, BUILD / "anf_tests_address", *options, UBSAN_OPTIONS="print_stacktrace=1")


def thread() -> None:
    folder = BUILD / "thread"
    without_extension = shutil.ignore_patterns("*.so")
    shutil.copytree(
        ROOT / "torch_anf", folder / "torch_anf", ignore=without_extension, dirs_exist_ok=True
    )
    build("thread_extension")
    ask = [os.environ.get("CXX", "c++"), "-print-file-name=libtsan.so"]
    # In this inline function of PyTorch's, every thread that uses a leaf sets one flag to true.
    (known := folder / "known_races").write_text("race:Node::topological_nr\n")
    run(
        folder,  # Python looks here first, and so finds the sanitized package.
        *(sys.executable, "-m", "pytest", "-q", "-s", "-k", "threads", ROOT / "tests"),
        LD_PRELOAD=subprocess.check_output(ask, text=True).strip(),
        # TSan can't see how Python, PyTorch and OpenMP order their own accesses.
        TSAN_OPTIONS=f"ignore_noninstrumented_modules=1 suppressions='{known}'",
        OMP_NUM_THREADS="1",
    )


def fuzz(seconds: int) -> None:
    folder = BUILD / "fuzz"  # Of its own, since its compiler may be another.
    build("fuzz_parser", folder=folder)
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    tests = "".join(path.read_text() for path in (ROOT / "tests" / "cpp").rglob("*.cpp"))
    for number, program in enumerate(re.findall(r'R"\((\s*fn .*?)\)"', tests, re.DOTALL)):
        (corpus / f"test{number}").write_text(program)
    run(folder, "./fuzz_parser", f"-max_total_time={seconds}", "-timeout=10", corpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = parser.add_subparsers(required=True)
    for check in (address, thread, fuzz):
        checks.add_parser(check.__name__).set_defaults(check=check)
    checks.choices["fuzz"].add_argument("--seconds", type=int, default=600)
    options = vars(parser.parse_args())
    options.pop("check")(**options)


if __name__ == "__main__":
    main()
