"""Rewrites the lists in docs/operators.md, from the registry and the installed PyTorch.

python scripts/list_operators.py
"""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import torchgen

from torch_anf import _C, _compat
from torch_anf._capture.operators import operator_named
from torch_anf._capture.rewrites import rewrite_for

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
FORMULAS = Path(torchgen.__file__).parent / "packaged" / "autograd" / "derivatives.yaml"
START, END = "<!-- scripts/list_operators.py writes from here -->", "<!-- to here -->"

DECOMPOSED = "Compiled through their decomposition"
GENERAL = "Falling back"
# The first pattern that matches an operator's name gives its heading.
SPECIAL = {
    "Falling back: sparse, nested and oneDNN tensors": (
        "sparse|nested|padded_tensor|mkldnn|^_coalesce|^_to_dense|^values"
    ),
    "Falling back: accelerators": (
        "cudnn|miopen|mps|thnn|overrideable|depthwise|(flash|efficient)_attention|_grouped_mm"
        "|^(linear|max_pool2d)_backward"
    ),
    "Falling back: kernels that `convolution` chooses, if called directly": (
        "slow_conv|nnpack|^_convolution"
    ),
}


def differentiable_in_pytorch() -> list[str]:
    """The operators for which PyTorch gives some input a gradient formula."""
    names = []
    for entry in re.split(r"^- name: ", FORMULAS.read_text(), flags=re.MULTILINE)[1:]:
        name = entry.strip('" ').partition("(")[0]
        formulas = re.findall(r"^ +([\w, ]+): +(.+)", entry, flags=re.MULTILINE)
        if not name.startswith("_test") and any(
            not re.match("result|output_differentiability", inputs)
            and not re.search("non_differentiable|not_implemented", formula)
            for inputs, formula in formulas
        ):
            names.append(name)
    return names


def heading_of(name: str) -> str | None:
    op = operator_named(name)
    is_covered = _C.has_rule(name) or rewrite_for(op) or _compat.is_composite(op.overload)
    if is_covered:
        return None
    if op.overload in _compat.decomposition_table and not op.is_random:
        return DECOMPOSED
    return next((title for title, pattern in SPECIAL.items() if re.search(pattern, name)), GENERAL)


def lists() -> str:
    groups = defaultdict(set)
    for name in differentiable_in_pytorch():
        groups[heading_of(name)].add(name.partition(".")[0])
    parts = [f"{len(_C.operators_with_rules())} ATen overloads have rules. These have none."]
    for title in (DECOMPOSED, GENERAL, *SPECIAL):
        names = ", ".join(f"`{name}`" for name in sorted(groups[title], key=lambda n: n.strip("_")))
        parts += [f"### {title}", textwrap.fill(names, 100)]
    return "\n\n".join(parts)


def updated_page() -> str:
    before, _, rest = PAGE.read_text().partition(START)
    return f"{before}{START}\n\n{lists()}\n\n{END}{rest.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(updated_page())
