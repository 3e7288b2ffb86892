"""torch.func.vmap. Misuse raises a plain error here, so that PyTorch makes the call."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.heap import CONTAINERS
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import compiled_as, intrinsic
from torch_anf._frontends.source.values import Raised

MAX_CHUNKS = 64  # Each is recorded on its own.


def flatten(m: Machine, tree: Any) -> tuple[list[Any], Any]:
    """Any other class is a leaf, since its registered flattening would read it unguarded."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            m.outside.pin_sizes(item)
        return item

    def is_leaf(item: Any) -> bool:
        return not isinstance(item, tuple | list | dict | deque)

    return _compat.tree_flatten(m.convert(tree, leaf), is_leaf=is_leaf)


def unflatten(m: Machine, leaves: Sequence[Any], layout: Any) -> Any:
    def note(item: Any) -> bool:
        is_new = not any(item is leaf for leaf in leaves)
        if is_new and isinstance(item, CONTAINERS):
            m.heap.born(item)
        return not is_new

    tree = _compat.tree_unflatten(leaves, layout)
    _compat.tree_flatten(tree, is_leaf=note)
    return tree


def _dims_for(dims: Any, layout: Any) -> list[int | None]:
    found = _compat.broadcast_tree(dims, layout)
    if found is None or not all(dim is None or type(dim) is int for dim in found):
        raise ValueError("vmap's dimensions do not fit its values")
    return found


def map_samples(
    m: Machine,
    function: Callable[..., Any],
    args: Sequence[Any],
    *,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    chunk_size: int | None = None,
) -> Any:
    """vmap(function)(*args), for a function that Python itself can call."""
    if not isinstance(in_dims, int | tuple) or (chunk_size is not None and chunk_size <= 0):
        raise ValueError("vmap's in_dims or chunk_size is wrong")
    leaves, layout = flatten(m, tuple(args))
    dims = _dims_for(in_dims, layout)
    size = next(x.shape[dim] for x, dim in zip(leaves, dims) if dim is not None)
    record = functools.partial(m.record, kwargs={}, is_step=False)
    batches = m.runner.batches

    def run(leaves: list[Any], size: Any, randomness: str) -> tuple[list[Any], list[Any], Any]:
        batches.enter(size, randomness)
        try:
            pairs = zip(leaves, dims)
            samples = [x if dim is None else record(batches.sample, (x, dim)) for x, dim in pairs]
            results, shape = flatten(m, function(*unflatten(m, samples, layout)))
            is_listed = shape.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1
            places = _dims_for(out_dims[0] if is_listed else out_dims, shape)
            for i, (y, dim) in enumerate(zip(results, places)):
                if isinstance(y, Tensor) or dim is not None:
                    results[i] = record(batches.batch, (y, dim))
                elif not isinstance(m.fixed(y), int | float | str | None):
                    raise Unsupported("a result of vmap that is no tensor")
        except Raised as raised:
            raise RecordingError(f"code that raises {type(raised.error).__name__}") from None
        batches.exit()
        return results, places, shape

    if chunk_size is None:
        results, _, shape = run(leaves, size, randomness)
        return unflatten(m, results, shape)
    starts = range(0, size := m.static(size), chunk_size)
    if len(starts) > MAX_CHUNKS:
        raise Unsupported(f"vmap in more than {MAX_CHUNKS} chunks")
    if any(dim is not None and x.shape[dim] != size for x, dim in zip(leaves, dims)):
        raise ValueError("vmap was given batches of unequal sizes")
    chunks = []
    for start in starts:
        count = min(chunk_size, size - start)
        parts = [
            x if dim is None else m.run_torch(Tensor.narrow, x, dim, start, count)
            for x, dim in zip(leaves, dims)
        ]
        # Chunks that share their draws would need the generator to be set back.
        results, places, shape = run(parts, count, "error" if randomness == "same" else randomness)
        chunks.append(results)
    joined = [m.run_torch(torch.cat, parts, dim) for parts, dim in zip(zip(*chunks), places)]
    return unflatten(m, joined, shape)


def _mapped(func: Any, options: Any, args: Any, kwargs: Any) -> Any:
    in_dims, out_dims, randomness, chunk_size = options
    return torch.vmap(func, in_dims, out_dims, randomness, chunk_size=chunk_size)(*args, **kwargs)


@intrinsic(_mapped)
def _call_mapped(m: Machine, func: Any, options: Any, args: Any, kwargs: Any) -> Any:
    named = dict(zip(("in_dims", "out_dims", "randomness", "chunk_size"), m.fixed(options)))
    function = functools.partial(m.call, func, **m.outside.contents(kwargs))
    return map_samples(m, function, args, **named)


def _vmap(
    func: Any,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Any:
    options = in_dims, out_dims, randomness, chunk_size
    return lambda *args, **kwargs: _mapped(func, options, args, kwargs)


intrinsic(torch.vmap, _compat.LEGACY_VMAP)(compiled_as(_vmap))
intrinsic(_compat.VMAP_CALL)(
    lambda m, func, /, *args, **kwargs: _call_mapped(m, func, args[:4], args[4:], kwargs)
)
