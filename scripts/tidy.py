"""Runs clang-tidy on the given C++ files, or on all, with the flags that the build uses."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build import BUILD, ROOT, job_count, ninja_command


def write_database() -> list[Path]:
    listing = subprocess.check_output(ninja_command(["-t", "compdb", "compile"]), cwd=BUILD)
    entries = {}
    for entry in json.loads(listing):
        path = (BUILD / entry["file"]).resolve()
        # One instruction set is enough, and clang has no omp.h of its own here.
        if BUILD not in path.parents and not entry["output"].endswith((".DEFAULT.o", ".AVX512.o")):
            command = entry["command"].removeprefix("ccache ").replace(" -fopenmp", "")
            entries[path] = entry | {"command": command}
    (BUILD / "compile_commands.json").write_text(json.dumps(list(entries.values())))
    return list(entries)


def is_clean(path: Path) -> bool:
    command = [str(Path(sys.executable).with_name("clang-tidy")), "--quiet", f"-p={BUILD}", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    every_file = write_database()
    with ThreadPoolExecutor(job_count()) as pool:
        results = list(pool.map(is_clean, [Path(name) for name in sys.argv[1:]] or every_file))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
