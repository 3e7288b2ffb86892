"""Calls a callable that cannot be compiled whole, and chooses which of its callees get drivers."""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from torch_anf import _compat
from torch_anf._capture.fallback import Location, Reporter, Unsupported
from torch_anf._frontends.source import blame, registry, syntax
from torch_anf._frontends.source.autograd.deferred import Compiler
from torch_anf._frontends.source.outlining import sequential
from torch_anf._frontends.source.outlining.driver import driver_for
from torch_anf._frontends.source.outlining.runs import Outline

_MODULE_CALL = nn.Module.__call__
_SEQUENTIAL_FORWARD = nn.Sequential.forward


def forward_of(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What a compiled module compiles. It reads `forward` afresh, which may be replaced."""
    return module.forward(*args, **kwargs)


class _Doubts(threading.local):
    """What to do if Python gets through statements that raised when they were compiled."""

    def __init__(self) -> None:
        self.actions: dict[object, Callable[[], None]] = {}


class Outliner:
    """Holds the outlines of all the functions that one compiled callable runs."""

    def __init__(self, reporter: Reporter, compiler: Compiler) -> None:
        self.reporter = reporter
        self.compiler = compiler
        self.restless: set[Location] = set()
        # By the id of a function's code, which is held too, so that no other can take its id.
        self._outlines: dict[int, tuple[types.CodeType, Outline | None]] = {}
        self._doubts = _Doubts()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        actions = self._doubts.actions
        try:
            with self.reporter.enclosing():
                result = self.enter(function)(*args, **kwargs)
        except BaseException:
            actions.clear()  # The program was at fault.
            raise
        while actions:
            actions.pop(next(iter(actions)))()
        return result

    def once_passed(self, key: object, action: Callable[[], None]) -> None:
        """Puts an action off until the call has ended without an error, or `key` comes again."""
        self._doubts.actions[key] = action

    def has_passed(self, key: object) -> bool:
        """Carries out the action that was put off under this key, if there is one."""
        if action := self._doubts.actions.pop(key, None):
            action()
        return action is not None

    def enter(self, function: Any) -> Any:
        """What to call in a callable's place, so that as much of it is compiled as can be."""
        kind = type(function)
        if kind is types.BuiltinFunctionType:
            return function
        if kind is types.FunctionType:
            if _compat.is_lbfgs_step(function):
                return lambda *args, **kwargs: self._search(function, args, kwargs)
            outline = (self._outlines.get(id(function.__code__)) or self._add(function))[1]
            return outline.stand_in(function) if outline else function
        if kind is types.MethodType:
            if function.__func__ is _SEQUENTIAL_FORWARD:
                layers = tuple(function.__self__)
                forward = sequential.written_out(tuple(map(type, layers)))
                return kind(self.enter(forward), layers)
            entered = self.enter(own := function.__func__)
            return function if entered is own else kind(entered, function.__self__)
        if issubclass(kind, nn.Module) and _has_usual_call(kind):
            entered = self.enter(own := function.forward)
            return function if entered is own else _compat.call_with_forward(function, entered)
        if kind is functools.partial:
            if function.func is forward_of:
                return self.enter(function.args[0].forward)
            return kind(self.enter(function.func), *function.args, **function.keywords)
        method = next((vars(c)["__call__"] for c in kind.__mro__ if "__call__" in vars(c)), None)
        is_python = type(method) is types.FunctionType
        return types.MethodType(self.enter(method), function) if is_python else function

    def _search(self, step: Any, args: Any, kwargs: Any) -> Any:
        """Python runs a step of L-BFGS, and so would never offer us the closure, which is last."""
        if "closure" in kwargs:
            return step(*args, **kwargs | {"closure": self.enter(kwargs["closure"])})
        return step(*args[:-1], *map(self.enter, args[-1:]), **kwargs)

    def _add(self, function: types.FunctionType) -> tuple[types.CodeType, Outline | None]:
        code, outline = function.__code__, None
        is_tensor_code = blame.is_tensor_code(function)
        if (is_tensor_code or blame.leads_to_tensor_code(function)) and not registry.find(function):
            try:
                source = syntax.source_of(code, function.__globals__)
            except Unsupported:
                source = None
            if source and (driver := driver_for(source, code, code.co_filename)):
                outline = Outline(driver, self, is_quiet=not is_tensor_code)
        return self._outlines.setdefault(id(code), (code, outline))


def _has_usual_call(kind: type[nn.Module]) -> bool:
    """Each graph module has a `__call__` of its own, but only to explain errors."""
    return kind.__call__ is _MODULE_CALL or issubclass(kind, fx.GraphModule)
