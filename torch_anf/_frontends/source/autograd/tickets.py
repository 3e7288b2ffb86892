"""Passes a Python object through compiled code, as a numeric handle.

A compiled program takes only tensors and numbers, and an operator's arguments have lost their
histories. So the program is given a number, by which the object is found again.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._frontends.source.machine import Machine

_held: dict[int, Any] = {}
_keys = itertools.count()


def _new_ticket(thing: Any) -> Tensor:
    """It holds the object for as long as its own memory lives, which backward may have saved."""
    with _compat.without_modes():
        ticket = torch.tensor(key := next(_keys), device="cpu")
    _held[key] = thing
    weakref.finalize(ticket.untyped_storage(), _held.pop, key)
    return ticket


def ticket_for(m: Machine, thing: Any) -> Tensor:
    """An input that stands, on each call, for an outside object or for another input."""
    given = m.outside.input_for(thing)
    slot = given.slot if given else m.outside.slot_of(thing)
    ticket: Tensor = m.outside.result_of_slot(_new_ticket, slot)
    return ticket


def redeem(ticket: Tensor) -> Any:
    return _held[int(ticket)]
