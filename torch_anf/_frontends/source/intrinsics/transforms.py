"""Gradients and other transforms inside a program."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import objects
from torch_anf._frontends.source.autograd import eager
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import Intrinsic


def _tree(m: Machine, value: Any) -> Any:
    def leaf(item: Any) -> Any:
        if isinstance(item, Tensor):
            m.outside.pin_sizes(item)
        return item

    return m.convert(value, leaf)


def _on_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _compat.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


@intrinsic(torch.autograd.grad)
def _autograd_grad(m: Machine, *args: Any, **kwargs: Any) -> Any:
    def listed(value: Any) -> Any:
        return list(m.iterate(value)) if m.is_stand_in(value) else value

    given = m.convert(
        ([*map(listed, args)], {k: listed(x) for k, x in kwargs.items()}), m.for_torch
    )
    Engine.of(m)
    try:
        return m.record(m.runner.gradients.grad, given[0], given[1], is_step=False)
    except Unsupported:
        m.check_joins()  # One of them may have hidden the path that this gradient takes.
        raise


@intrinsic(eager.pull_back)
def _pull_back(m: Machine, function: Any, primals: Any, has_aux: Any, weights: Any = ()) -> Any:
    gradients = m.runner.gradients
    Engine.of(m)
    level = gradients.enter_transform()
    flat, layout = _compat.tree_flatten(_tree(m, primals))
    eager.check_primals(flat)
    with torch.enable_grad():
        watched = [
            m.record(gradients.watch, [gradients.wrap(x, level)], {}, is_step=False) for x in flat
        ]
        result = _tree(m, m.call(function, *_compat.tree_unflatten(watched, layout)))
    ys = _compat.tree_leaves(result[0] if m.fixed(has_aux) else result)
    results = _on_tensors(lambda y: gradients.unwrap(y, level, any(y is x for x in ys)), result)
    gradients.exit_transform()
    weights = _tree(m, list(m.iterate(weights)))

    def pullback(dout: Any) -> Any:
        douts = _compat.tree_leaves(_tree(m, dout))
        given = ys, [*watched, *weights], douts, True, torch.is_grad_enabled()
        found = m.record(gradients.transform_grad, given, {}, is_step=False)
        return _compat.tree_unflatten(found[: len(flat)], layout), tuple(found[len(flat) :])

    return results, Intrinsic(pullback)


intrinsic(eager.map_tensors)(lambda m, f, tree: _on_tensors(m.callable(f), _tree(m, tree)))


@intrinsic(eager.recomputed, checkpoint)
def _recomputed(m: Machine, function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("use_reentrant", False) or "context_fn" in kwargs:
        raise Unsupported("a reentrant or selective checkpoint")
    for option in ("preserve_rng_state", "determinism_check", "debug", "early_stop"):
        kwargs.pop(option, None)
    m.recorder.recompute += 1
    try:
        return m.call(function, *args, **kwargs)
    finally:
        m.recorder.recompute -= 1


@intrinsic(torch.func.functional_call)
def _functional_call(
    m: Machine, module: Any, given: Any, args: Any = (), kwargs: Any = None, **options: Any
) -> Any:
    tables = given if isinstance(given, tuple | list) else [given]
    replaced = dict(pair for table in m.iterate(tables) for pair in objects.pairs(m, table))
    members = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    if options.get("strict") or not replaced.keys() <= dict(members).keys():
        raise Unsupported("functional_call with `strict`, or with a name that the module lacks")
    tied = {
        id(x): replaced[name]
        for name, x in members
        if name in replaced and options.get("tie_weights", True)
    }
    places, swapped, kept = {}, [], []
    for name, member in members:
        *path, last = name.split(".")
        fields = objects.fields(m, functools.reduce(m.attribute, path, module))
        table = objects.entry(
            m, fields, "_parameters" if isinstance(member, torch.nn.Parameter) else "_buffers"
        )
        if name in replaced or id(member) in tied:
            places[id(table), last] = table, last, replaced.get(name, tied.get(id(member)))
            swapped.append((table, last, member.shape))
        else:
            kept.append((table, last, member.shape))
    for a, b in itertools.product(swapped, kept):
        if a[2] == b[2]:  # They may be tied later.
            m.outside.keep_apart(objects.entry(m, *a[:2]), objects.entry(m, *b[:2]))
    with m.outside.overlaid(list(places.values())):
        given_args = args if isinstance(args, tuple) else (args,)
        return m.call(module, *given_args, **dict(objects.pairs(m, kwargs or {})))
