"""Says what a recording could not compile in the user's words, and where that is.

A recording often fails deep inside a library: `logging.info` ends in a lock, and `vmap` in a
private function of torch. Such a failure is put down to the call that entered the library.
"""

import ast
import functools
import itertools
import re
import sys
import types
from typing import Any, NamedTuple

import torch

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Location, Refusal, Unsupported, is_installed

_PRIVATE_NAME = re.compile(r"\b_(?!_)\w")
_LONGEST_QUOTE = 60


class _Call(NamedTuple):
    caller: Any  # A function.
    node: ast.Call

    @property
    def location(self) -> Location:
        return Location(self.caller.__code__.co_filename, self.node.lineno)


def note_call(error: Exception, caller: types.FunctionType, node: ast.Call) -> None:
    """An error is leaving this call."""
    vars(error).setdefault("calls_left", []).append(_Call(caller, node))


def is_tensor_code(function: types.FunctionType) -> bool:
    """Whether it is the user's own, or comes from a package that is built on torch."""
    if not is_installed(function.__code__.co_filename):
        return True
    return _is_built_on_torch(str(function.__globals__.get("__name__")).partition(".")[0])


@functools.cache
def _is_built_on_torch(package: str) -> bool:
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == package]
    return package not in ("torch", "torch_anf") and any(
        x and (vars(x).get("torch") is torch or vars(x).get("nn") is torch.nn) for x in modules
    )


def refusal_for(failure: Unsupported, place: Location) -> Refusal:
    """`place` is the last line outside torch and the standard library that the recording ran."""
    source = failure if "calls_left" in vars(failure) else failure.__cause__
    calls: list[_Call] = getattr(source, "calls_left", [])  # The innermost comes first.
    caller = next((x.location for x in calls if not is_installed(x.location.file)), None)
    construct, place = str(failure), failure.location or place
    inside = list(itertools.takewhile(lambda call: not is_tensor_code(call.caller), calls))
    entry = calls[len(inside)] if len(inside) < len(calls) else None
    is_clear = not isinstance(failure, RecordingError) and not _PRIVATE_NAME.search(construct)
    is_in_library = place.file in {x.location.file for x in inside}
    if entry is None or not (is_in_library or place == entry.location):
        # No call of the user's led here, but an operator, say, or a `with` statement.
        if inside and not is_clear:
            name = _outermost_name(inside)
            construct = f"this use of {name}" if name[0].isalpha() else "this statement"
        return Refusal(construct, place, caller)
    is_dotted = isinstance(entry.node.func, ast.Attribute)
    if is_clear and not inside and not (is_dotted and re.fullmatch(r"a call of \S+", construct)):
        return Refusal(construct, place, caller)
    called = f"a call of {_callee(entry, inside)}"
    if is_clear and inside and all(x.caller.__name__ == "forward" for x in inside):
        called += f", because of {construct}"  # Such as from a layer of a Sequential.
    return Refusal(called, entry.location, caller)


def _outermost_name(inside: list[_Call]) -> str:
    return str(inside[-1].caller.__code__.co_qualname.partition(".")[0])


def _callee(entry: _Call, inside: list[_Call]) -> str:
    """As it is written. After `f = vmap(g)`, a call of `f` also names `vmap`."""
    text = ast.unparse(entry.node.func)
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[: _LONGEST_QUOTE // 2]}...{text[-_LONGEST_QUOTE // 2 :]}"
    maker = _outermost_name(inside) if inside and not isinstance(entry.node.func, ast.Call) else ""
    return f"{text} ({maker})" if maker in _compat.TRANSFORMS and maker not in text else text
