"""State that lives in C and that only a call can read: torch's settings, and functools' caches.

The reader makes that call again before each run.
"""

import dis
import inspect
import re
import types
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import is_own
from torch_anf._frontends.source import objects, purity, syntax
from torch_anf._frontends.source.machine import Machine

_EFFECTS = re.compile("^(print|open|warn|logging)$|rand|normal|uniform|bernoulli|multinomial|seed")
_STORES = ("STORE_GLOBAL", "STORE_ATTR")


def _asking(m: Machine, function: Any, args: Any, kwargs: Any) -> Any:
    """The call as a function of the reader's root. The same call gives the same function."""
    return m.questions.setdefault(_key(function, args, kwargs), lambda _: function(*args, **kwargs))


def _key(function: Any, args: Any, kwargs: Any) -> Any:
    return id(function), args, tuple(map(type, args)), tuple(kwargs.items())


def read(m: Machine, function: Any, args: Any, kwargs: Any) -> Any:
    """The program may have changed the setting since it began, and the guard is for the start."""
    args, kwargs = m.fixed(args), m.fixed(kwargs)
    if function is torch.is_inference_mode_enabled and m.inference_modes:
        return True
    if not _compat.is_checked_mode(function):
        m.outside.guards.settings[_asking(m, function, args, kwargs)] = None
    if function in m.hidden_settings:
        return m.hidden_settings[function]
    return m.run_python(function, *args, **kwargs)


def call_cached(m: Machine, function: Any, args: Any, kwargs: Any) -> Any:
    """A function under functools.cache or lru_cache, which may be cleared between two calls."""
    name = objects.attribute(m, function, "__name__", "a function")
    given = m.key(tuple(args)), m.key(kwargs)
    for leaf in _compat.tree_leaves(given):
        if isinstance(leaf, torch.Tensor) or m.heap.birth(leaf):
            raise Unsupported(f"the cache of {name}, whose key is a tensor or a new object")
    m.outside.pin(function)
    is_new = not m.attempt(m.questions.__contains__, _key(function, *given))
    if m.regions and is_new and _may_have_effects(function, given):
        # The reader calls it whatever the path, so the program must be sure to call it too.
        raise m.hints.peel_first(m.regions[-1])
    # Python runs it now if the cache lacks this key, and it sees nothing of the program so far.
    is_blind = m.outside.has_writes() and _may_read_objects(function, given)
    if is_blind and not function.cache_info().currsize:
        m.outside.pin_result(_is_filled, function)
        raise Unsupported(f"the first call of {name}, which is cached, after a write to an object")
    misses = function.cache_info().misses
    ask = m.attempt(_asking, m, function, *given)
    with _compat.without_modes():
        before = torch.get_rng_state()
        slot = m.attempt(m.outside.slot_for_result, ask, 0)
        has_drawn = not torch.equal(before, torch.get_rng_state())
    calls = (call for trace in (m.recorder.root, m.recorder.trace) for call in trace.calls)
    if has_drawn and any(not is_own(x.op) and operator_named(x.op).is_random for x in calls):
        raise Unsupported(f"the first call of {name}, which draws and is cached, after other draws")
    if is_blind and function.cache_info().misses > misses:
        raise Unsupported(f"a new key for {name}, which is cached, after a write to an object")
    return m.outside.read(slot)


def _is_filled(function: Any) -> bool:
    return bool(function.cache_info().currsize)


def _may_have_effects(function: Any, arguments: Any) -> bool:
    """Through an object or a global, or by printing or drawing, itself or in what it calls."""
    todo = [inspect.unwrap(function)]
    for inner in todo:
        if _may_read_objects(inner, arguments):
            return True
        for code in syntax.codes_in(inner.__code__):
            if any(_EFFECTS.search(name) for name in code.co_names):
                return True
            if any(x.opname in _STORES for x in dis.get_instructions(code)):
                return True
            named = [
                inspect.unwrap(x) for x in map(inner.__globals__.get, code.co_names) if callable(x)
            ]
            todo += [
                x for x in named if inspect.isfunction(x) and purity.is_users(x) and x not in todo
            ]
    return False


def _may_read_objects(function: Any, arguments: Any) -> bool:
    """Going by its arguments, its closure and the globals that it names."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, types.FunctionType) or inner.__closure__:
        return True
    named = [inner.__globals__.get(name) for name in inner.__code__.co_names]
    return not all(purity.is_plain(x, True) for x in _compat.tree_leaves(arguments) + named)
