"""Random operators as pure functions of a generator's state, which is a tensor of bytes.

A draw from the user's own torch.Generator becomes `result, state = draw(state, ...)`. It can then
be carried through a loop, computed again in backward or abandoned, like any other work.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import Operator, operator_named

_LIBRARY = torch.library.Library("torch_anf", "FRAGMENT")


def _define(name: str, signature: str, kernel: Any, fake_kernel: Any) -> Operator:
    torch.library.define(f"torch_anf::{name}", signature, lib=_LIBRARY)
    torch.library.impl(f"torch_anf::{name}", "CompositeExplicitAutograd", kernel, lib=_LIBRARY)
    torch.library.register_fake(f"torch_anf::{name}", fake_kernel, lib=_LIBRARY)
    return operator_named(f"torch_anf::{name}")


@functools.cache
def seeded_state() -> Operator:
    """The state of a generator that has just been given a seed. `old` is any state of its kind."""

    def kernel(old: Tensor, device: torch.device, seed: int) -> Tensor:
        return torch.Generator(device).manual_seed(seed).get_state()

    signature = "(Tensor old, Device home, SymInt seed) -> Tensor"
    return _define("seeded_state", signature, kernel, lambda old, *_: torch.empty_like(old))


@functools.cache
def pure_draw(op: Operator) -> Operator:
    """It takes the state, the generator's device, some strides, and the rest of `op`'s arguments.

    For an operator that fills a tensor, it fills a new one with those strides, since they decide
    which number goes where.
    """
    schema = _compat.schema(op.overload)
    if len(schema.returns) != 1 or op.written not in ([], [0]):
        raise Unsupported(f"{op.name} with a generator")
    listed = str(schema).partition("(")[2].rpartition(") ->")[0]
    listed = re.sub(r"\(a!\)|, Generator\? generator(=None)?", "", listed).removesuffix(", *")

    def draw(generator: torch.Generator | None, strides: Any, args: Any, kwargs: Any) -> Any:
        if op.written:
            args = args[0].new_empty_strided(args[0].shape, strides), *args[1:]
        return op.overload(*args, **kwargs, generator=generator)

    def kernel(state: Tensor, home: torch.device, strides: Any, *args: Any, **kwargs: Any) -> Any:
        generator = torch.Generator(home).set_state(state)
        return draw(generator, strides, args, kwargs), generator.get_state()

    def fake_kernel(state: Tensor, home: Any, strides: Any, *args: Any, **kwargs: Any) -> Any:
        return draw(None, strides, args, kwargs), torch.empty_like(state)

    signature = f"(Tensor state, Device home, SymInt[] strides, {listed}) -> (Tensor, Tensor)"
    return _define(f"draw_{op.name.replace('.', '_')}", signature, kernel, fake_kernel)
