"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
from support import fallbacks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_readme_example_differentiates_compiled_code_twice():
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    exec(code, names := {})
    assert "Anf" in names["slope"].grad_fn.name()
    assert names["critic"].get_parameter("0.weight").grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["api.md", "guide.md", "python.md"])
def test_examples_run_as_files(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join(blocks))
    warned = fallbacks(lambda: runpy.run_path(str(tmp_path / "example.py")))
    assert len(warned) == "".join(blocks).count("with a warning")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_is_listed_and_names_only_files_that_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\w]\(([^#:)]+)[#)]", text)]
    paths = re.findall(r"`((?:benchmarks|csrc|examples|scripts|tests)/[\w./]+)`", text)
    assert [path for path in links + [ROOT / p for p in paths] if not path.exists()] == []
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
