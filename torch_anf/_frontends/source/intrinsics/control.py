"""The control-flow operators, as the Python that they mean."""

from typing import Any

import torch

from torch_anf import _compat
from torch_anf._frontends.source.registry import compiled_as, intrinsic


def _cond(predicate: Any, then: Any, otherwise: Any, operands: Any = ()) -> Any:
    return then(*operands) if predicate else otherwise(*operands)


def _while_loop(test: Any, body: Any, carried: Any, extra: Any = ()) -> Any:
    carried = tuple(carried)
    while test(*carried, *extra):
        carried = tuple(body(*carried, *extra))
    return carried


def _scan(combine: Any, carried: Any, xs: Any, extra: Any) -> Any:
    # The first step shows how many results there are.
    count = len(carried)
    results = tuple(combine(*carried, *[x[0] for x in xs], *extra))
    carried, columns = results[:count], [[y] for y in results[count:]]
    for i in range(1, len(xs[0])):
        results = tuple(combine(*carried, *[x[i] for x in xs], *extra))
        carried = results[:count]
        for column, y in zip(columns, results[count:]):
            column.append(y)
    return *carried, *[torch.stack(column) for column in columns]


def _map(function: Any, xs: Any, extra: Any) -> Any:
    return _scan(function, (), xs, extra)


intrinsic(*_compat.COND)(compiled_as(_cond))
intrinsic(*_compat.WHILE_LOOP)(compiled_as(_while_loop))
intrinsic(*_compat.SCAN)(compiled_as(_scan))
intrinsic(*_compat.MAP)(compiled_as(_map))
