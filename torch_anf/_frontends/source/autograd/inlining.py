"""Records a backward or a hook as a rule in the IR, or has it deferred if no rule is exact."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.autograd import late_reads
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.autograd.rule_book import Inlined, RuleSite
from torch_anf._frontends.source.identity import Phi
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import Raised


@contextlib.contextmanager
def inlining(m: Machine, site: RuleSite, held: Sequence[Any]) -> Iterator[Inlined]:
    """Surrounds the making of a rule. Whatever the IR cannot hold has the site deferred."""
    rule = Inlined(site, m.recorder.location, late_reads.Reads(), [])
    try:
        yield rule
        rule.reads.note_reachable(m, held)
    except (Unsupported, Raised):
        raise m.hints.unstage(site) from None
    Engine.of(m).rules.add_inlined(rule)


def call_in_rule(m: Machine, rule: Inlined, function: Any, *args: Any) -> Any:
    """It is recorded now but runs later, or never, so it may change nothing."""
    effects, recorder = len(m.effects), m.recorder
    # Whether a dout requires a gradient is not known yet, as if a branch had chosen it.
    douts = [x for x in args if isinstance(x, Tensor) and x.grad_fn]
    unknown = {x.grad_fn for x in douts if recorder.is_bound(id(x))}.difference(recorder.joins)
    with recorder.paused():
        constant = torch.empty(())
    recorder.joins.update(dict.fromkeys(unknown, Phi(rule.site, [], [True], [[constant]])))
    outer, recorder.rule = recorder.rule, (rule.site, _compat.autograd_time())
    m.regions.append(rule.site)
    m.heap.begin()
    try:
        with late_reads.listening(m, rule.reads):
            result = m.call(function, *args)
            result = m.convert(result, lambda x: x)
    except Unsupported:  # An inner gradient also runs it, on fakes alone, and after `inlining`.
        raise m.hints.unstage(rule.site) from None
    finally:
        changes = m.heap.undo()
        m.regions.remove(rule.site)
        recorder.rule = outer
        for node in unknown:
            del recorder.joins[node]
    if changes or len(m.effects) > effects:
        raise m.hints.unstage(rule.site)
    return result


@intrinsic(torch.is_grad_enabled)
def _is_grad_enabled(m: Machine) -> bool:
    """A rule serves with and without create_graph, so only `no_grad` and its like may ask."""
    sites = [site for site in m.regions if isinstance(site, RuleSite)]
    if sites and torch.is_grad_enabled():
        asker = getattr(m.activations[-1].function, "__module__", None) if m.activations else None
        if asker != torch.no_grad.__module__:
            raise m.hints.unstage(sites[-1])
    return torch.is_grad_enabled()
