"""Runs clang-tidy on the given C++ files, or on all, with the flags that the build uses."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batches import ROOT, write_batches
from build import BUILD, INSTRUCTION_SETS, KERNELS, common_flags, job_count, kernel_flags, sources


def is_clean(batch: Path, flags: list[str]) -> bool:
    tidy = Path(sys.executable).with_name("clang-tidy")
    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    command = [str(tidy), *options, str(batch), "--", *common_flags(), *flags]
    done = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    every_file = [path for folder in ("csrc", "tests", "benchmarks") for path in sources(folder)]
    files = [Path(name).resolve() for name in sys.argv[1:]] or every_file
    kernels = [path for path in files if path in KERNELS]
    others = [path for path in files if path not in KERNELS]
    # One instruction set is enough.
    vectors = kernel_flags("AVX2" if "AVX2" in INSTRUCTION_SETS else "DEFAULT").split()
    jobs = [(batch, []) for batch in write_batches(others, BUILD / "tidy" / "batch", 6000)]
    jobs += [(batch, vectors) for batch in write_batches(kernels, BUILD / "tidy" / "kernels")]
    with ThreadPoolExecutor(job_count()) as pool:
        results = list(pool.map(lambda job: is_clean(*job), jobs))
    print(f"clang-tidy: {sum(results)} of {len(results)} batches are clean ({len(files)} files)")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
