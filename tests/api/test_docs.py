"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from support import fallbacks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page, folder):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    (folder / "example.py").write_text("\n".join(blocks))
    return runpy.run_path(str(folder / "example.py"))


def test_readme_example_has_eagers_gradients(tmp_path):
    names = run_examples(PAGES[0], tmp_path)
    compiled, weight = names["burgers"], names["net"][0].weight
    points = torch.rand(1024, 2, requires_grad=True)
    assert "Anf" in (loss := compiled(points)).grad_fn.name()
    wanted = torch.autograd.grad(compiled.__wrapped__(points), weight)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), wanted, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("name", ["api.md", "guide.md", "python.md", "tape.md", "transforms.md"])
def test_examples_run_as_files(name, tmp_path):
    page = ROOT / "docs" / name
    warned = fallbacks(lambda: run_examples(page, tmp_path))
    assert len(warned) == len(re.findall("  # .*with a warning", page.read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_is_listed_and_names_only_files_that_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\w]\(([^#:)]+)[#)]", text)]
    paths = re.findall(r"`((?:benchmarks|csrc|examples|scripts|tests)/[\w./]+)`", text)
    assert [path for path in links + [ROOT / p for p in paths] if not path.exists()] == []
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
