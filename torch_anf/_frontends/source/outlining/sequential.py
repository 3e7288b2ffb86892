"""An nn.Sequential's loop written out, so that the layers on each side of a refused one form a run.

As a loop it would be split into single layers, most of which are too small to repay a call.
"""

import functools
import linecache
import os
import types
from typing import Any


@functools.lru_cache(maxsize=256)
def written_out(kinds: tuple[type, ...]) -> types.FunctionType:
    """`forward(layers, input)`. Each series of classes has its own code, and so its own outline."""
    lines = ["def forward(layers, /, input):\n"]
    lines += [f"    input = layers[{position}](input)\n" for position in range(len(kinds))]
    lines += ["    return input\n"]
    file = os.path.join(os.path.dirname(__file__), f"<Sequential of {len(kinds)} layers>")
    linecache.cache[file] = 0, None, lines, file
    names: dict[str, Any] = {"__name__": __name__}
    exec(compile("".join(lines), file, "exec"), names)
    forward: types.FunctionType = names["forward"]
    return forward
