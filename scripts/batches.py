"""Joins C++ files into batches, each of which is compiled as one translation unit.

Most of a file's time in a compiler goes to torch's headers, and a batch pays that once. Files share
a batch only if no name that is private to one is declared for another.
"""

import functools
import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_LINES = 3500  # Leaves enough batches to keep the cores busy.

# clang-format starts a line with a declaration only at namespace scope.
_DECLARED = re.compile(
    r"^(?:class|struct|enum class|enum) (\w+)"
    r"|^(?!namespace |using [\w: ]+;)\w[^=({;\n]*?\b(\w+)(?:[({;[]| =)",
    re.MULTILINE,
)
_PRIVATE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
_INCLUDED = re.compile(r'^#include "(.+)"', re.MULTILINE)


def declared_in(text: str) -> set[str]:
    return {kind or other for kind, other in _DECLARED.findall(text)}


@functools.cache
def private_names(path: Path) -> set[str]:
    return declared_in("".join(_PRIVATE.findall(path.read_text())))


@functools.cache
def visible_names(path: Path) -> set[str]:
    """What a file declares, and the project's headers that it includes."""
    text = path.read_text()
    folders = path.parent, ROOT / "csrc"
    headers = [folder / name for name in _INCLUDED.findall(text) for folder in folders]
    return declared_in(text).union(*map(visible_names, filter(Path.exists, headers)))


def clash(a: Path, b: Path) -> bool:
    return bool(private_names(a) & visible_names(b) or private_names(b) & visible_names(a))


@functools.cache
def line_count(path: Path) -> int:
    return path.read_text().count("\n")


@functools.cache
def must_be_last(path: Path) -> bool:
    """Whether it brings in names wholesale, which would reach every later file."""
    return bool(re.search(r"^using (namespace|enum) ", path.read_text(), re.MULTILINE))


def batches(sources: list[Path], max_lines: int) -> list[list[Path]]:
    found: list[list[Path]] = []
    for source in sorted(sources, key=must_be_last):
        for batch in found:
            has_room = sum(map(line_count, batch)) < max_lines or must_be_last(source)
            if has_room and not any(must_be_last(other) or clash(source, other) for other in batch):
                batch.append(source)
                break
        else:
            found.append([source])
    return found


def write_batches(sources: list[Path], stem: Path, max_lines: int = MAX_LINES) -> list[Path]:
    """A file for each batch. One that would not change is left alone, so as not to be rebuilt."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    files = []
    for number, batch in enumerate(batches(sources, max_lines)):
        files.append(file := stem.with_name(f"{stem.name}{number}.cpp"))
        names = [os.path.relpath(source, stem.parent) for source in batch]
        text = "".join(f'#include "{name}"  // NOLINT\n' for name in names)
        if not file.exists() or file.read_text() != text:
            file.write_text(text)
    return files
