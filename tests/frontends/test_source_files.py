"""Source is found wherever Python keeps it, and however its file is laid out."""

import __future__

import ast
import importlib
import linecache
import sys
import zipfile

import pytest
import torch
from support import fallbacks, leaf, source
from torch.testing import assert_close

import torch_anf

TEXT = """\
import time
def whole(größe):
    '''Ein Text
    über zwei Zeilen'''
    if größe.sum() > 100:
        return größe
    return (lambda é: 2 * é)(größe)

def split(x):
    naïve = x.sin() * 2 + 1
    time.time()
    return naïve.cos() * 2 + 1
"""

FILES = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace("    ", "\t").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "latin_1": ("# coding: latin-1\n" + TEXT).encode("latin-1"),
    "form_feed": TEXT.replace("\n\n", "\n\f\n").replace("Ein", "\u2028").rstrip().encode(),
}


def check(whole, split):
    x = leaf(3)
    assert_close(source(whole)(x), 2 * x)
    results = []
    assert len(fallbacks(lambda: results.append(torch_anf.compile(split)(x)))) == 1
    assert_close(results[0], split(x))
    assert "Anf" in results[0].grad_fn.name()


# Python itself shows no warning or traceback from a zip file that is not in UTF-8.
@pytest.mark.parametrize(
    "name, is_zipped", [(x, z) for x in FILES for z in (False, True) if (x, z) != ("latin_1", True)]
)
def test_files(name, is_zipped, tmp_path, monkeypatch):
    if is_zipped:
        with zipfile.ZipFile(tmp_path := tmp_path / "models.zip", "w") as archive:
            archive.writestr("laid_out.py", FILES[name])
    else:
        (tmp_path / "laid_out.py").write_bytes(FILES[name])
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("laid_out")
    del sys.modules["laid_out"]
    check(module.whole, module.split)


@pytest.mark.parametrize(
    "flags", [0, __future__.annotations.compiler_flag], ids=["plain", "future"]
)
def test_a_notebook_cell(flags, monkeypatch):
    """As IPython runs one: each statement alone, with the futures of earlier cells."""
    name, text = f"/tmp/ipykernel_1/{flags}.py", TEXT + "await something()\n"
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    names = {"__name__": "__main__", "torch": torch}
    for statement in ast.parse(text).body[:-1]:
        exec(compile(ast.Module([statement], []), name, "exec", flags), names)
    check(names["whole"], names["split"])
