"""Each folder of csrc uses only those above it in the table of docs/architecture.md."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CSRC = ROOT / "csrc"
TABLE = (ROOT / "docs" / "architecture.md").read_text()
FOLDERS = re.findall(r"^\| `csrc/(\w+)` \|", TABLE, re.MULTILINE)


def includes(folder):
    """Each file of the folder, with each header that it names."""
    files = [path for path in (CSRC / folder).rglob("*") if path.is_file()]
    return [
        (str(path.relative_to(CSRC)), header)
        for path in files
        for header in re.findall(r'^\s*#\s*include\s*(["<].*?)[">]', path.read_text(), re.MULTILINE)
    ]


def test_table_lists_every_folder():
    assert sorted(FOLDERS) == sorted(path.name for path in CSRC.iterdir())


@pytest.mark.parametrize("folder", FOLDERS)
def test_folder_includes_only_those_above_it(folder):
    # Kernels work on raw memory, and know nothing of the IR or of gradients.
    allowed = [folder] if folder == "kernels" else FOLDERS[: FOLDERS.index(folder) + 1]
    shared = "ops/steps.h"  # The names of arithmetic, which includes nothing of ours.
    own = [(file, header[1:]) for file, header in includes(folder) if header.startswith('"')]
    own = [(file, header) for file, header in own if header != shared or folder != "kernels"]
    assert own
    assert [(file, header) for file, header in own if header.split("/")[0] not in allowed] == []


def test_only_the_bindings_include_python():
    pattern = re.compile(r"<(pybind11/|Python\.h|torch/.*(pybind|python))")
    users = {folder for folder in FOLDERS if any(pattern.match(h) for _, h in includes(folder))}
    assert users == {"python"}
