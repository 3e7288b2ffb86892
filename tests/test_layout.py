"""A folder uses only those above it in the table of docs/architecture.md, and no import loops."""

import ast
import graphlib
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
    shared = "ops/steps.h", "ir/size.h"  # Arithmetic and sizes, which include nothing of ours.
    own = [(file, header[1:]) for file, header in includes(folder) if header.startswith('"')]
    own = [(file, header) for file, header in own if header not in shared or folder != "kernels"]
    assert own
    assert [(file, header) for file, header in own if header.split("/")[0] not in allowed] == []


def test_only_the_bindings_include_python():
    pattern = re.compile(r"<(pybind11/|Python\.h|torch/.*(pybind|python))")
    users = {folder for folder in FOLDERS if any(pattern.match(h) for _, h in includes(folder))}
    assert users == {"python"}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(x): ast.parse(x.read_bytes()) for x in (ROOT / "torch_anf").rglob("*.py")}
LAYERS = [x.replace("/", ".") for x in re.findall(r"^\| `(torch_anf[\w/]*)` \|", TABLE, re.M)]
SOURCE = "torch_anf._frontends.source"


def imported_names(tree):
    """All of them: those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(tree):
    names = set(imported_names(tree)) - {"torch_anf._C"}
    modules = {name if name in TREES else name.rpartition(".")[0] for name in names}
    return modules & TREES.keys()


IMPORTS = {module: imported_modules(tree) for module, tree in TREES.items()}


def layer_of(module):
    return next(i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


def test_table_lists_every_package():
    packages = [module_name(path) for path in (ROOT / "torch_anf").glob("*/__init__.py")]
    assert sorted(LAYERS) == sorted([*packages, "torch_anf"])


def test_package_imports_only_those_above_it():
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    assert len(pairs) > len(IMPORTS)
    assert [(module, other) for module, other in pairs if layer_of(other) > layer_of(module)] == []


def test_no_python_file_imports_itself_through_others():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # Its error lists the files of a cycle.


def test_the_interpreter_imports_no_intrinsic():
    reached = [f"{SOURCE}.interpreter"]
    for module in reached:
        reached += IMPORTS[module].difference(reached)
    registering = {x for x in TREES if f"{SOURCE}.registry.intrinsic" in imported_names(TREES[x])}
    assert f"{SOURCE}.statements" in reached and registering
    assert registering.isdisjoint(reached)
    # Those of the front end are all registered by importing one package.
    assert {x for x in registering if x.startswith(SOURCE)} == IMPORTS[f"{SOURCE}.intrinsics"]
