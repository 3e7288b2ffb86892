"""Raising and handling the program's exceptions.

One that is raised as the program is recorded reaches its handler then. One that is raised only at
run time cannot, so the `try` is noted in `Machine.handlers`, and that call is made again by Python.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.trace import CONTROL, Trace, Value, is_ordered, values_in
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING, Raised, builtin_base

_TAKE_INDICES = ("index", "gather", "scatter", "embedding", "take", "nll_loss")
_NEED_ELEMENTS = ("max", "min", "amax", "amin", "argmax", "argmin", "view", "topk")


def _instance(m: Machine, given: Any) -> BaseException:
    is_class = isinstance(given, type) and issubclass(given, BaseException)
    if not isinstance(error := m.call(given) if is_class else given, BaseException):
        raise Raised(TypeError("exceptions must derive from BaseException"))
    return error


def _set_context(m: Machine, error: BaseException, context: BaseException) -> None:
    if error is not context and error is not context.__context__ and not m.outside.owns(error):
        error.__context__ = context


def raised(m: Machine, given: Any, cause: Any = MISSING) -> Raised:
    """`raise given from cause`."""
    error = _instance(m, given)
    if cause is not MISSING:
        if m.outside.owns(error):
            raise Unsupported("giving a cause to an exception from outside")
        error.__cause__ = None if cause is None else _instance(m, cause)
    if m.handling:
        _set_context(m, error, m.handling[-1])
    return Raised(error)


def again(m: Machine) -> Exception:
    """A bare `raise`."""
    if not m.handling:
        return Unsupported("a bare `raise` of an exception that the caller is handling")
    return Raised(m.handling[-1])


def matches(error: BaseException, classes: Any) -> bool:
    """Unlike isinstance, `except` takes only a flat tuple, and asks no metaclass."""
    listed = classes if isinstance(classes, tuple) else (classes,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in listed):
        raise Raised(TypeError("only classes that derive from BaseException can be caught"))
    return any(kind in type(error).__mro__ for kind in listed)


def may_swallow(manager: Any) -> bool:
    """Torch's context managers only put a setting back."""
    return type(manager).__module__.partition(".")[0] != "torch"


@contextlib.contextmanager
def trying(m: Machine, can_catch: bool = True) -> Iterator[None]:
    """Surrounds code whose exceptions the program may catch."""
    location, trace = m.recorder.location, m.recorder.trace
    before = len(trace.calls)
    m.open_handlers += can_catch
    try:
        yield
    finally:
        m.open_handlers -= can_catch
        if can_catch and len(trace.calls) > before:
            m.handlers.append(location)
            bodies = Trace("", calls=trace.calls[before:]).all_traces()
            m.tried += [call for body in bodies for call in body.calls]


def _may_raise(call: Value) -> bool:
    """On some data and not on others: it takes an index, or a size that may be 0."""
    if call.op == "select.int":
        return isinstance(call.args[2], Value)
    if call.op.partition(".")[0] in _NEED_ELEMENTS:
        return any(isinstance(x.type, tuple) and -1 in x.type[2] for x in values_in(call.args))
    return call.op.startswith(_TAKE_INDICES)


def check_unread_results(m: Machine, results: Sequence[Any]) -> None:
    """A run leaves out what nothing reads, so a handler would never see its error."""
    risky = [call for call in m.tried if _may_raise(call)]
    if not risky:
        return
    traces = m.recorder.root.all_traces()
    kept = [
        call
        for trace in traces
        for call in trace.calls
        if call.op in CONTROL or is_ordered(call.op)
    ]
    read = set(todo := [*kept, *values_in([results, *(trace.results for trace in traces)])])
    for value in todo:
        todo += (new := set(values_in(value.args)) - read)
        read |= new
    recorded = {call for trace in traces for call in trace.calls}
    for call in risky:
        if call in recorded and call not in read:
            refusal = Unsupported("an operation inside `try` whose result is never read")
            refusal.location = call.location
            raise refusal


@contextlib.contextmanager
def handling(m: Machine, error: BaseException | None) -> Iterator[None]:
    """Surrounds the code that runs while an exception is being handled."""
    if error is None:
        yield
        return
    m.handling.append(error)
    try:
        yield
    except Raised as later:
        if later.error.__context__ is None:
            _set_context(m, later.error, error)
        raise
    finally:
        m.handling.remove(error)


@contextlib.contextmanager
def writing_message(m: Machine) -> Iterator[None]:
    """An object's text is then made only if the exception leaves the program."""
    before, m.is_raising = m.is_raising, True
    try:
        yield
    finally:
        m.is_raising = before


def rebuilt(kind: Any, *args: Any) -> BaseException:
    """An exception with these `args`, made without any __init__ of the user's."""
    base = builtin_base(kind)
    made: BaseException = base.__new__(kind, *args)
    base.__init__(made, *args)
    return made
