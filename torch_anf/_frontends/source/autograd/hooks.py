"""Tensor hooks, and their handles."""

import functools
import operator
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torch_anf import _compat
from torch_anf._capture import history, rules
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.autograd import deferred
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.autograd.inlining import call_in_rule, inlining
from torch_anf._frontends.source.autograd.rule_book import RuleSite
from torch_anf._frontends.source.autograd.tickets import redeem, ticket_for
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.results import MadeByCall
from torch_anf._frontends.source.values import MISSING, Raised


class HookHandle(MadeByCall):
    """What `register_hook` returns. Its methods are compiled like the user's."""

    is_removed = False
    _recipe: Any

    def remove(self) -> None:
        self.is_removed = True

    def __enter__(self) -> "HookHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def recipe(self) -> tuple[Any, ...]:
        return *self._recipe(), self.is_removed


def _nothing(*_: Any) -> None:
    """An effect that only has its arguments made."""


@intrinsic(Tensor.register_hook)
def _register_hook(m: Machine, tensor: Tensor, hook: Any) -> HookHandle:
    if m.regions:
        raise m.hints.unstage(m.regions[-1])
    if not tensor.requires_grad:
        raise Raised(RuntimeError("a hook needs a tensor that requires a gradient"))
    book, site = Engine.of(m).rules, RuleSite(m.recorder.location)
    earlier = book.handles.get(id(tensor))
    handle: HookHandle = m.new_instance(HookHandle)
    book.handles[id(tensor)] = handle
    m.outside.pin_sizes(tensor)
    if book.must_defer(site):
        if _compat.has_hooks(tensor):  # An inlined hook would run after this one.
            book.defer_hooks_on([tensor])
        recipe = deferred.registrar(book.later, site), earlier, tensor, hook
        handle._recipe = lambda: recipe
        book.hooks.append((site, tensor, history.edge_of(tensor)))
        m.effects.append((_nothing, handle))
        return handle

    def escapes() -> None:
        raise m.hints.unstage(site)

    handle._recipe = escapes
    with inlining(m, site, [hook, handle]) as rule:
        if earlier:
            raise Unsupported("a second hook on one tensor")
        run = functools.partial(call_in_rule, m, rule, hook)
        rules.register_hook(m.recorder, operator.call, tensor, run)
        rule.edges, rule.hooked = history.edges_of([tensor]), tensor
    return handle


@intrinsic(RemovableHandle.remove)
def _remove_hook(m: Machine, handle: Any) -> Any:
    """It cannot wait for the call to end, since the engine may come to that hook before then.

    Removing twice does no harm, so neither does a call that is given up and made again.
    """
    if not m.outside.owns(handle) or m.regions or not m.outside.result_of(deferred.is_ours, handle):
        return MISSING
    step = m.recorder.emit("step", [[], m.recorder.operand(ticket_for(m, handle))])
    step.step = _remove
    return None


def _remove(_: Any, ticket: Tensor) -> tuple[()]:
    redeem(ticket).remove()
    return ()
