"""Calls of a function that is chosen at run time, as the IR's `switch_layer`. See callees.py."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from torch_anf._capture.operators import type_of
from torch_anf._frontends.source import callees, numbers, staging
from torch_anf._frontends.source.callees import CapturedTensor, Code
from torch_anf._frontends.source.patterns import TensorLeaf, bind_opaque, make_join
from torch_anf._frontends.source.values import Conflict, Number, Site, StagedFunction


def choose(m: Any, site: Site, index: Number, items: list[Any]) -> Any:
    """The item at an index that is known to be in range."""
    if all(callees.is_function(m, x) and not isinstance(x, StagedFunction) for x in items):
        try:
            chosen = [callees.convert(m, item, next(m.heap.clock)) for item in items]
        except Conflict:
            raise m.hints.unstage(site) from None
        first = chosen[0].code.number
        if all(x.code.number == first + i and not x.captured for i, x in enumerate(chosen)):
            number = numbers.apply(m, operator.add, index, first) if first else index
            closure = m.recorder.emit("closure", [number.value])
            return StagedFunction(closure, frozenset(x.code for x in chosen), None, site, number)
    return staging.switch(
        m, site, index, [functools.partial(items.__getitem__, i) for i in range(len(items))]
    )


def apply(m: Any, function: StagedFunction, use: Callable[[Any], Any]) -> Any:
    """What `use` gives for the function that this one turns out to be."""
    codes = sorted(function.codes, key=lambda code: code.number)
    number = function.number or Number(m.recorder.emit("env_get", [function.value, 0], int), int)
    if codes[-1].number - codes[0].number == len(codes) - 1:
        index = (
            numbers.apply(m, operator.sub, number, codes[0].number) if codes[0].number else number
        )
    else:
        are_passed = [numbers.apply(m, operator.le, code.number, number) for code in codes[1:]]
        index = functools.reduce(functools.partial(numbers.apply, m, operator.add), are_passed, 0)

    def run(code: Code) -> Any:
        return use(code.rebuild(_captures(m, function, code)))

    return staging.switch(m, function.site, index, [functools.partial(run, x) for x in codes])


def call(m: Any, function: StagedFunction, args: Any, kwargs: dict[str, Any]) -> Any:
    def run(given: list[Any]) -> Any:
        return apply(m, given[0], lambda real: m.call(real, *given[1], **dict(given[2])))

    arguments = [function, tuple(args), tuple(kwargs.items())]
    if not any(code.captures_functions for code in function.codes):
        return run(arguments)
    # A closure may call one that it has captured, which may be of any of the same codes.
    open_calls = m.callees.open_calls
    for codes, recursion in open_calls:
        if codes == function.codes:
            return recursion.invoke(m, arguments)

    def run_recursively(recursion: staging.Recursion, given: list[Any]) -> Any:
        open_calls.append((function.codes, recursion))
        try:
            return run(given)
        finally:
            open_calls.pop()

    return staging.recursion(m, function.site, "call", arguments, run_recursively)


def _captures(m: Any, function: StagedFunction, code: Code) -> Iterator[Any]:
    """Reads them from the closure. Each tensor may be any that the closure holds."""
    leaves = [
        TensorLeaf(x.dtype, x.device, list(x.sizes), x.requires_grad)
        for x in code.captures
        if isinstance(x, CapturedTensor)
    ]
    fakes: Iterator[Tensor] = iter(())
    if leaves and function.sample is not None:
        m.recorder.use(function.sample)
        fakes = iter(make_join(m, function.site, leaves, [[function.sample] * len(leaves)]).outputs)
    for position, capture in enumerate(code.captures, 1):
        read = functools.partial(m.recorder.emit, "env_get", [function.value, position])
        if isinstance(capture, CapturedTensor):
            fake = next(fakes)
            yield bind_opaque(m, fake, read((*type_of(fake)[:3], None)))  # type: ignore[index]
        elif capture is StagedFunction:
            yield StagedFunction(read(list), function.codes, function.sample, function.site)
        else:
            yield Number(read(capture), capture)
