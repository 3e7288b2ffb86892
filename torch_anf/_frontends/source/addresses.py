"""Objects that a program tells apart by identity: through id(), or as the keys of a dict or set.

The recording relies on which of them are one object. Two paths that reach one object are always
checked to do so again. This adds the other half: two objects are checked to be two again.
"""

import enum
import types
from typing import Any

from torch import Tensor

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.guarded_inputs import GuardedInputs
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import Address

_LASTING = (type, enum.Enum, types.NoneType, types.ModuleType, types.FunctionType)


class Identities:
    def __init__(self, m: State, outside: GuardedInputs) -> None:
        self._m = m
        self._outside = outside
        self._noted: dict[int, Any] = {}
        self._joined: list[Tensor] = []

    def address(self, thing: Any) -> Address | int:
        """id(thing)."""
        outside = self._outside
        if outside.owns(thing) and not outside.is_argument(outside.slot_of(thing)):
            self.note(thing)
            outside.pin(thing)
            return id(thing)
        if outside.owns(thing) or outside.input_for(thing):
            self.note(thing)
            outside.addresses.append(Address(thing, id(outside.real_of(thing))))
            return outside.addresses[-1]
        if isinstance(thing, _LASTING):
            return id(thing)
        if not isinstance(thing, Tensor) and not self._m.heap.birth(thing):
            raise Unsupported("id() of a number, a string, a tuple or another plain value")
        self.note(thing)
        return Address(thing, id(thing))

    def fixed(self, address: Address) -> int:
        """The int itself, which only an object from outside can have again."""
        if not any(address is given for given in self._outside.addresses):
            raise Unsupported("the value of id() for an object that the program makes")
        self._outside.pin(address.thing)
        return address.value

    def note(self, thing: Any) -> None:
        """From now on, the program may depend on this being none of the others."""
        outside = self._outside
        if id(thing) in self._noted:
            return
        if isinstance(thing, Tensor):
            self._refuse_joins(thing)
        self._noted[id(thing)] = thing
        if given := outside.input_for(thing):
            outside.guards.distinct.add(given.slot)
        elif outside.owns(thing):
            outside.guards.distinct.add(outside.slot_of(thing))

    def _refuse_joins(self, tensor: Tensor) -> None:
        """After a staged branch, only a run knows which of the older tensors this is."""
        recorder = self._m.recorder
        is_joined = recorder.memory(tensor).join is not None
        for other in self._noted.values() if is_joined else self._joined:
            if isinstance(other, Tensor) and (site := recorder.join_between(tensor, other)):
                raise self._m.hints.unstage(site)
        if is_joined:
            self._joined.append(tensor)
