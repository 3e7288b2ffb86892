"""What the values on several paths have in common, and the run-time values that tell them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.history import Joined
from torch_anf._capture.operators import is_inexact, type_of
from torch_anf._capture.trace import Value
from torch_anf._frontends.source import callees
from torch_anf._frontends.source.identity import Phi
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import (
    Site,
)


@dataclass
class Same:
    value: Any


@dataclass
class TensorLeaf:
    dtype: torch.dtype
    device: torch.device
    sizes: list[Any]  # None where they differ.
    requires_grad: bool


@dataclass
class NumberLeaf:
    kind: type
    may_be_int: bool = False  # Of a float. A second run-time value then says whether it is.
    numpy: bool | Site = False  # As a Number's.


@dataclass
class ListLeaf:
    item: TensorLeaf | NumberLeaf


@dataclass
class FunctionLeaf:
    codes: frozenset[callees.Code]


@dataclass
class TruthLeaf:
    name: str  # Of the variable.


@dataclass
class Optional:
    value: "Pattern"


@dataclass
class Tree:
    """A container or an instance. A key is ("item", key) or ("attribute", name)."""

    model: Any
    children: dict[tuple[str, Any], "Pattern"]


Pattern = Same | TensorLeaf | NumberLeaf | ListLeaf | FunctionLeaf | TruthLeaf | Optional | Tree
Changes = dict[int, tuple[Any, Any]]


@dataclass
class Leaves:
    """What one path hands over: an operand for each leaf, and the fakes for those with tensors."""

    operands: list[Any]
    tensors: list[Tensor | None]


def are_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, _compat.Symbolic):
        return bool(a.node.expr == b.node.expr)
    is_plain = isinstance(a, int | float | complex | str | bytes | range | frozenset | torch.device)
    return is_plain and repr(a) == repr(b)


def make_join(
    m: Machine,
    site: Site,
    leaves: list[TensorLeaf],
    paths: list[Sequence[Tensor | None]],
    also: Sequence[Tensor | None] = (),
) -> Phi:
    """New fakes, with a history that leads to every tensor that any of them may be, and `also`."""
    with m.recorder.paused(), torch.enable_grad():
        outputs = []
        for leaf in leaves:
            sizes = [_compat.unknown_int(m.shapes, True) if s is None else s for s in leaf.sizes]
            outputs.append(torch.empty(sizes, dtype=leaf.dtype, device=leaf.device))
        live = [i for i, leaf in enumerate(leaves) if leaf.requires_grad]
        sources = [x for path in (*paths, also) for x in path if x is not None and x.requires_grad]
        if live:
            sources = sources or [torch.empty((), requires_grad=True)]
            for i, output in zip(live, Joined.apply([outputs[i] for i in live], *sources)):
                outputs[i] = output
    join = Phi(site, outputs, [leaf.requires_grad for leaf in leaves], paths, also)
    m.recorder.add_join(join)
    return join


def bundle(m: Machine, site: Site, tensors: list[Tensor]) -> Tensor | None:
    """A fake that may be any of these, which have one shape."""
    if not tensors:
        return None
    first, requires_grad = tensors[0], any(x.requires_grad for x in tensors)
    first = next((x for x in tensors if x.requires_grad), first)
    leaf = TensorLeaf(first.dtype, first.device, list(first.shape), requires_grad)
    for tensor in tensors:
        m.recorder.use(tensor)
    return make_join(m, site, [leaf], [[tensor] for tensor in tensors]).outputs[0]


def bind_opaque(m: Machine, fake: Tensor, value: Value) -> Tensor:
    """The IR takes every result of a control call to depend on every argument, unless stopped."""
    if is_inexact(fake) and not fake.requires_grad:
        value = m.recorder.emit("stop", [value], type_of(fake))
    m.recorder.bind(fake, value)
    return fake
