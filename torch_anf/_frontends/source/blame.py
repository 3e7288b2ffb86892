"""Says what a recording could not compile in the user's words, and where that is.

A recording often fails deep inside a library: `logging.info` ends in a lock, and `vmap` in a
private function of torch. Such a failure is put down to the call that entered the library.
"""

import ast
import contextlib
import functools
import itertools
import re
import sys
import types
from typing import Any, NamedTuple

import torch

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import SPLIT, Location, Refusal, Split, Unsupported, is_installed

_PRIVATE_NAME = re.compile(r"\b_(?!_)\w")
_LONGEST_QUOTE = 60


class _Step(NamedTuple):
    """A statement or a call that an error has left, on its way out of the interpreter."""

    function: Any
    node: ast.stmt | ast.Call

    @property
    def location(self) -> Location:
        return Location(self.function.__code__.co_filename, self.node.lineno)


def note(error: Exception, function: types.FunctionType, node: ast.stmt | ast.Call) -> None:
    vars(error).setdefault("trail", []).append(_Step(function, node))


def forget(error: Exception) -> None:
    """It is then put down to the call that it leaves next, in its own words."""
    vars(error).pop("trail", None)


def is_tensor_code(function: types.FunctionType) -> bool:
    """Whether it is the user's own, or comes from a package that is built on torch."""
    if not is_installed(function.__code__.co_filename):
        return True
    return _is_built_on_torch(str(function.__globals__.get("__name__")).partition(".")[0])


def leads_to_tensor_code(function: types.FunctionType) -> bool:
    """Of a library's function: it is a layer's method, or the wrapper that a decorator made."""
    home = str(function.__globals__.get("__name__"))
    if home.startswith("torch_anf"):
        return home.endswith(".outlining.sequential")
    is_wrapper = bool(function.__closure__) and "__wrapped__" in vars(function)
    is_method = home.startswith("torch.nn.modules.") and home != torch.nn.Module.__module__
    is_method |= function.__name__ == "forward" or _compat.calls_replica(function)
    return (is_wrapper or is_method) and not _compat.is_recordable(function)


@functools.cache
def _is_built_on_torch(package: str) -> bool:
    modules = [x for name, x in list(sys.modules.items()) if name.partition(".")[0] == package]
    return package not in ("torch", "torch_anf") and any(
        x and (vars(x).get("torch") is torch or vars(x).get("nn") is torch.nn) for x in modules
    )


def refusal_for(failure: Unsupported, place: Location) -> Refusal:
    """`place` is the last line outside torch and the standard library that the recording ran."""
    source = failure if "trail" in vars(failure) else failure.__cause__
    trail: list[_Step] = getattr(source, "trail", [])  # The innermost comes first.
    caller = next((x.location for x in trail if not is_installed(x.location.file)), None)
    if isinstance(failure, Split) and all(map(_can_split, trail)):
        return Refusal(SPLIT, place, caller)
    inside = list(itertools.takewhile(lambda step: not is_tensor_code(step.function), trail))
    if len(inside) == len(trail):
        return Refusal(_plain(failure) or "this code", failure.location or place, caller)
    entry = trail[len(inside)]
    place = entry.location if inside else failure.location or place
    return Refusal(_construct(failure, entry.node, inside), place, caller)


def _can_split(step: _Step) -> bool:
    """Whether the code round it can be outlined. Otherwise Python runs more than one statement."""
    function = step.function
    is_on_the_way = leads_to_tensor_code(function) or function is _compat.call_with_hooks
    is_on_the_way |= function.__globals__ is vars(contextlib)  # As to DDP's `no_sync`.
    return (is_on_the_way or is_tensor_code(function)) and not isinstance(step.node, ast.Try)


def _plain(failure: Unsupported) -> str | None:
    """The interpreter's own words, if they have no private name."""
    return None if _PRIVATE_NAME.search(str(failure)) else str(failure)


def _construct(failure: Unsupported, node: ast.stmt | ast.Call, inside: list[_Step]) -> str:
    """`node` is the last of the user's own code, and `inside` what it led to in a library."""
    words = _plain(failure)
    name = inside[-1].function.__code__.co_qualname.partition(".")[0] if inside else ""
    if not isinstance(node, ast.Call):  # An operator, say, or a `with` statement.
        if name[:1].isalpha():
            return f"this use of {name}"
        return words if words and not inside else f"`{_quoted(node)}`"
    text = _quoted(node.func)
    name = name.lstrip("_")  # Ours stand in for torch's.
    if name in _compat.TRANSFORMS and name not in text and not isinstance(node.func, ast.Call):
        return f"a call of {text} ({name})"  # As after `f = vmap(g)`.
    if not words or isinstance(failure, RecordingError):
        return f"a call of {text}"
    if inside:
        is_from_layer = all(step.function.__name__ == "forward" for step in inside)
        return f"a call of {text}" + f", because of {words}" * is_from_layer
    # `os.getpid` says more than `posix.getpid`, but a variable's name may say less.
    is_renamed = isinstance(node.func, ast.Attribute) and re.fullmatch(r"a call of \S+", words)
    return f"a call of {text}" if is_renamed else words


def _quoted(node: ast.AST) -> str:
    text, half = ast.unparse(node).partition("\n")[0].removesuffix(":"), _LONGEST_QUOTE // 2
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}...{text[-half:]}"
