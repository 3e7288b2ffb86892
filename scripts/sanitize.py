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

import build
from batches import write_batches
from build import BUILD, ROOT

# The checks of pointers, which ASan largely repeats, would double the time of the build.
POINTERS = "vptr,null,alignment,pointer-overflow,object-size,nonnull-attribute"
ADDRESS = f"-fsanitize=address,undefined -fno-sanitize={POINTERS} -fno-sanitize-recover=all"
CHECKS_AS_CALLS = "--param=asan-instrumentation-with-call-threshold=0"
# Their time goes to other compilers.
SLOW_TESTS = "CudaKernels.*Regions*:CudaKernels.ALongSum*:RealNvrtc.*"


class Sanitized:
    """Steps for ninja, which compile files in batches with some flags, and link them."""

    def __init__(self, name: str, flags: str) -> None:
        self.folder = BUILD / name
        self.flags = flags
        self.steps: list[str] = []
        self.objects: list[str] = []

    def add(self, stem: str, sources: list[Path], flags: str) -> None:
        for batch in write_batches(sources, self.folder / stem, 5000):
            self.steps.append(build.compile_step(batch, f"{self.flags} {flags}"))
            self.objects.append(build.object_of(batch))

    def add_kernels(self) -> None:
        """Only the baseline is sanitized, and `run` chooses it. The others just have to link."""
        baseline, *others = build.INSTRUCTION_SETS
        self.add("kernels", build.KERNELS, f"-O1 {build.kernel_flags(baseline)}")
        self.objects += [build.object_of(x) for isa in others for x in build.kernel_batches(isa)]

    def link(self, rule: str, output: Path) -> None:
        target = output.relative_to(BUILD)
        step = f"build {build.escape(target)}: {rule} {' '.join(self.objects)}"
        steps = [*self.steps, step, f"  libraries = $libraries {self.flags}", ""]
        build.build([str(target)], "\n".join(steps))


def run(folder: Path, *command: object, **settings: str) -> None:
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"} | settings
    sys.exit(subprocess.run(list(map(str, command)), cwd=folder, env=environment).returncode)


def address() -> None:
    made, program = (
        Sanitized("address", f"{ADDRESS} {CHECKS_AS_CALLS}"),
        BUILD / "anf_tests_address",
    )
    made.add("batch", build.CORE, "-O0")
    made.add_kernels()
    made.objects += map(
        build.object_of, build.folder_batches("tests/cpp") + build.GOOGLETEST_SOURCES
    )
    made.link("link_program", program)
    options = "--gtest_brief=1", f"--gtest_filter=-{SLOW_TESTS}"
    run(ROOT, program, *options, UBSAN_OPTIONS="print_stacktrace=1")


def thread() -> None:
    build.build(["extension"])
    made = Sanitized("thread", "-fsanitize=thread")
    package = made.folder / "torch_anf"
    without_extension = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "torch_anf", package, ignore=without_extension, dirs_exist_ok=True)
    made.add("batch", build.CORE + build.BINDINGS, "-O0")
    made.add_kernels()
    made.link("link_extension", package / build.EXTENSION.name)
    ask = [os.environ.get("CXX", "c++"), "-print-file-name=libtsan.so"]
    # In this inline function of PyTorch's, every thread that uses a leaf sets one flag to true.
    (known := made.folder / "known_races").write_text("race:Node::topological_nr\n")
    run(
        made.folder,  # Python looks here first, and so finds the sanitized package.
        *(sys.executable, "-m", "pytest", "-q", "-s", "-k", "threads", ROOT / "tests"),
        LD_PRELOAD=subprocess.check_output(ask, text=True).strip(),
        # TSan can't see how Python, PyTorch and OpenMP order their own accesses.
        TSAN_OPTIONS=f"ignore_noninstrumented_modules=1 suppressions='{known}'",
        OMP_NUM_THREADS="1",
    )


def fuzz(seconds: int) -> None:
    made = Sanitized("fuzz", f"{ADDRESS} -fsanitize=fuzzer -fno-openmp")
    sources = [
        x for folder in ("csrc/ir", "csrc/ops", "tests/libfuzzer") for x in build.sources(folder)
    ]
    made.add("batch", sources, "-O1")
    made.link("link_program", made.folder / "parser")
    (corpus := made.folder / "corpus").mkdir(exist_ok=True)
    tests = "".join(path.read_text() for path in build.sources("tests/cpp"))
    for number, program in enumerate(re.findall(r'R"\((\s*fn .*?)\)"', tests, re.DOTALL)):
        (corpus / f"test{number}").write_text(program)
    run(made.folder, "./parser", f"-max_total_time={seconds}", "-timeout=10", corpus)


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
