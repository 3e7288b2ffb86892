"""State that lives in C and that only a call can read: torch's settings, and functools' caches.

The reader makes that call again before each run.
"""

from typing import TYPE_CHECKING, Any

import torch

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import is_own
from torch_anf._frontends.source import objects

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine


def _asking(m: "Machine", function: Any, args: Any, kwargs: Any) -> Any:
    """The call as a function of the reader's root. The same call gives the same function."""
    key = id(function), args, tuple(map(type, args)), tuple(kwargs.items())
    return m.questions.setdefault(key, lambda _: function(*args, **kwargs))


def read(m: "Machine", function: Any, args: Any, kwargs: Any) -> Any:
    """The program may have changed the setting since it began, and the guard is for the start."""
    args, kwargs = m.fixed(args), m.fixed(kwargs)
    if function is torch.is_inference_mode_enabled and m.inference_modes:
        return True
    if not _compat.is_checked_mode(function):
        m.outside.guards.settings[_asking(m, function, args, kwargs)] = None
    if function in m.hidden_settings:
        return m.hidden_settings[function]
    return m.run_python(function, *args, **kwargs)


def call_cached(m: "Machine", function: Any, args: Any, kwargs: Any) -> Any:
    """A function under functools.cache or lru_cache, which may be cleared between two calls."""
    name = objects.attribute(m, function, "__name__", "a function")
    given = m.key(tuple(args)), m.key(kwargs)
    for leaf in _compat.tree_leaves(given):
        if isinstance(leaf, torch.Tensor) or m.heap.birth(leaf):
            raise Unsupported(f"the cache of {name}, whose key is a tensor or a new object")
    m.outside.pin(function)
    ask = m.attempt(_asking, m, function, *given)
    with _compat.without_modes():
        before = torch.get_rng_state()
        slot = m.attempt(m.outside.slot_for_result, ask, 0)
        has_drawn = not torch.equal(before, torch.get_rng_state())
    calls = (call for trace in (m.recorder.root, m.recorder.trace) for call in trace.calls)
    if has_drawn and any(not is_own(x.op) and operator_named(x.op).is_random for x in calls):
        raise Unsupported(f"the first call of {name}, which draws and is cached, after other draws")
    return m.outside.read(slot)
