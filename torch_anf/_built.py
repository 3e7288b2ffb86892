"""Refuses any torch but the one that the extension was built against.

PyTorch's C++ interface changes with each release, so another would be missing symbols, or crash.
"""

from pathlib import Path

import torch

_NOTE = Path(__file__).with_name("built_against.txt")

if not _NOTE.exists():
    raise ImportError(f"torch_anf has not been built: run `make build` in {_NOTE.parent.parent}")

_built, _found = _NOTE.read_text().strip(), torch.__version__.partition("+")[0]
if _built != _found:
    raise ImportError(
        f"torch_anf was built against torch {_built}, but this is torch {_found}: install it again"
        " from its source, with `pip install --no-cache-dir`"
    )
