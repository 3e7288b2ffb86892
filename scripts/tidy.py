"""Runs clang-tidy on the unity batches in build/compile_commands.json, or on those of some targets.

make configure && python scripts/tidy.py core_opt test_objects
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build import BUILD, ROOT, job_count, tool

# The other targets compile the same files with other options, or are not ours.
TARGETS = r"core_(?!AVX512|DEFAULT)\w+|bindings|test_objects|benchmark_objects"
# The commands are written for GCC.
FOR_CLANG = "--extra-arg=-Wno-unknown-warning-option", "--removed-arg=-fopenmp"


def is_clean(file: str) -> bool:
    options = "--quiet", f"--config-file={ROOT / '.clang-tidy'}", *FOR_CLANG
    command = [tool("clang-tidy"), "-p", str(BUILD / "tidy"), *options, file]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    wanted = re.compile(rf"CMakeFiles/({'|'.join(sys.argv[1:]) or TARGETS})\.dir/")
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    commands = [command for command in commands if wanted.search(command["output"])]
    for command in commands:  # Clang can't read GCC's precompiled headers.
        command["command"] = re.sub(r'-include ("[^"]*"|\S+)', "", command["command"])
    (BUILD / "tidy").mkdir(exist_ok=True)
    Path(BUILD, "tidy", "compile_commands.json").write_text(json.dumps(commands))
    with ThreadPoolExecutor(job_count()) as pool:
        results = list(pool.map(is_clean, [command["file"] for command in commands]))
    print(f"clang-tidy: {sum(results)} of {len(results)} batches are clean")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
