"""Everything that a program reads from outside itself, and the guards that keep that fresh.

An object from outside stays itself, with the slot of the `Reader` that will fetch it on a later
call. The program never changes one while it is recorded: writes go to cells and mirrors, and are
carried out after each run.
"""

import contextlib
import itertools
import operator
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.trace import Value
from torch_anf._frontends.source.guards import Guards, Input
from torch_anf._frontends.source.heap import refill, snapshot
from torch_anf._frontends.source.lasting import BY_IDENTITY, BY_VALUE, is_library_function
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import (
    MISSING,
    Address,
    Fetched,
    Number,
    Run,
    is_mutable_class,
    items_of,
    with_items,
)

MAX_ITEMS = 100_000  # Of a container that is read whole.

_LOWEST_ADDRESS = 2**22  # No object lies below this.


class GuardedInputs:
    def __init__(self, m: State, root: tuple[Any, ...], history: dict[Hashable, Any]) -> None:
        self._m = m
        self.guards = Guards(m, self, history)
        self.paths: list[Hashable] = [()]
        self.reals: list[Any] = [root]
        self.inputs: list[Input] = []
        self.pins: set[Any] = set()  # Inputs, and (input, dimension) pairs.
        # Those whose requires_grad is cleared after the run, each with its count of writes so far.
        self.losing_grad: dict[Input, int] = {}
        self.new_data: dict[Input, Tensor] = {}  # What their `.data` is set to after the run.
        self.addresses: list[Address] = []  # What id() has given for objects from outside.
        self._fetched: dict[tuple[str, int, Any], int] = {}
        self._cell_names: dict[Hashable, str] = {}  # By each cell's path.
        self._checked: set[Hashable] = set()
        self._read: dict[int, Any] = {}
        self._slots: dict[int, int] = {}  # By the id of an object that stays itself.
        self._tensors: dict[int, Input] = {}  # By the id of the real tensor, and of its fake.
        self._mirrors: dict[int, tuple[Any, Any]] = {}
        self._cells: dict[tuple[int, Any], tuple[Any, str, list[Any]]] = {}
        self._lists: dict[int, Run] = {}
        self._appended: set[int] = set()
        self._has_read_address = False

    # Steps

    def _fetch(self, action: str, slot: int, key: Any, real: Any) -> int:
        name = action, slot, id(key) if action in ("object", "call") else key
        if name not in self._fetched:
            self._fetched[name] = len(self.reals)
            self.guards.add(action, slot, key)
            self.paths.append((self.paths[slot], name[2]))
            self.reals.append(real)
        return self._fetched[name]

    def _check(self, action: str, slot: int, key: Any = None) -> None:
        if (action, slot) not in self._checked:
            self._checked.add((action, slot))
            self.guards.add(action, slot, key)

    def name_of(self, slot: int) -> str:
        """The last name on the way to a slot, if there is one."""
        path: Any = self.paths[slot]
        while path and not (isinstance(path[1], str) and path[1].isidentifier()):
            path = path[0]
        return str(self._cell_names.get(path[0], path[1])) if path else ""

    def is_argument(self, slot: int) -> bool:
        """Whether it is reached through the call's arguments, and not through the function."""
        path: Any = self.paths[slot]
        while path[0]:
            path = path[0]
        return path[1] in (1, 2)

    def name_arguments(self, arguments: dict[str, Any]) -> None:
        """So that the IR shows the user's names."""
        names = {id(value): name for name, value in arguments.items()}
        for given in self.inputs:
            given.value.op = names.get(id(given.stand_in), given.value.op)

    def owns(self, thing: Any) -> bool:
        return id(thing) in self._slots

    def slot_of(self, thing: Any) -> int:
        """Anything that has not been fetched, such as a class, is known by its identity."""
        return self._slots.get(id(thing)) or self._fetch("object", 0, thing, thing)

    def adopt(self, thing: Any) -> Any:
        """Reads an object that is the same on every call."""
        if isinstance(thing, (*BY_IDENTITY, *BY_VALUE, int, float)) or is_library_function(thing):
            return thing
        return self.read(self._fetch("object", 0, thing, thing))

    def pin(self, thing: Any) -> None:
        """The program depends on which object this is."""
        if self.owns(thing):
            self._check("is", self._slots[id(thing)], thing)
        elif given := self.input_for(thing):
            self._check("is", given.slot, given.real)

    def real_of(self, thing: Any) -> Any:
        return given.real if (given := self.input_for(thing)) else thing

    def keep_apart(self, a: Any, b: Any) -> None:
        """The program depends on these being two objects."""
        slots = [
            given.slot if (given := self.input_for(x)) else self._slots.get(id(x)) for x in (a, b)
        ]
        if slots[0] and slots[1] and frozenset(slots) not in self._checked:
            self._checked.add(frozenset(slots))
            self.guards.add("other", slots[0], slots[1])

    def root(self) -> Any:
        return [self.read(self._fetch("item", 0, i, x)) for i, x in enumerate(self.reals[0])]

    def result_of(self, function: Any, thing: Any) -> Any:
        """Reads function(thing), which is called again on every call."""
        return self.result_of_slot(function, self.slot_of(thing))

    def result_of_slot(self, function: Any, slot: int) -> Any:
        return self.read(self.slot_for_result(function, slot))

    def slot_for_result(self, function: Any, slot: int) -> int:
        if ("call", slot, id(function)) in self._fetched:
            return self._fetched["call", slot, id(function)]
        return self._fetch("call", slot, function, function(self.reals[slot]))

    def pin_result(self, function: Any, thing: Any = MISSING) -> None:
        """The program depends on what this function gives: for `thing`, or else for the root."""
        slot = 0 if thing is MISSING else self.slot_of(thing)
        self._check("equals", self._fetch("call", slot, function, None), function(self.reals[slot]))

    def pin_attribute(self, thing: Any, name: str) -> None:
        """The program depends on which object this attribute is."""
        real = getattr(thing, name)
        self._check("is", self._fetch("attribute", self.slot_of(thing), name, real), real)

    def pin_absence(self, owner: type, name: str) -> None:
        """The program has gone on without an attribute, which this class may gain."""
        if is_mutable_class(owner) and not any(name in vars(base) for base in owner.__mro__):
            self.read(self._fetch("inherited", self.slot_of(owner), name, MISSING))

    def library_global(self, names: dict[str, Any], name: str) -> Any:
        """A library's numbers are constants, where the user's may become run-time values."""
        value = names.get(name, MISSING)
        if str(names.get("__name__")).startswith("torch_anf."):
            return self.adopt(value)
        return self._constant(self._fetch("item", self.slot_of(names), name, value))

    def _constant(self, slot: int) -> Any:
        if type(real := self.reals[slot]) not in (int, float):
            return self.read(slot)
        self._check("equals", slot, real)
        return real

    def library_member(self, owner: type, name: str, real: Any) -> Any:
        """Were a missing one checked too, each attribute of an instance would cost a step more."""
        is_ours = owner.__module__.startswith("torch_anf.")
        if real is MISSING or is_ours or not is_mutable_class(owner):
            return self.adopt(real)
        return self._constant(self._fetch("inherited", self.slot_of(owner), name, real))

    def inherited(self, owner: type, name: str, real: Any) -> Any:
        return self.read(self._fetch("inherited", self.slot_of(owner), name, real))

    def attribute(self, thing: Any, name: str) -> Any:
        """One that is stored in the object itself, and not in its dict."""
        if (id(thing), name) in self._cells:
            return self._cells[id(thing), name][2][0]
        try:
            real = object.__getattribute__(thing, name)
        except (AttributeError, ValueError):  # The second is from an empty closure cell.
            real = MISSING
        return self.read(self._fetch("attribute", self.slot_of(thing), name, real))

    def grad_of(self, given: Input) -> Any:
        """The `.grad` that an input has when the call begins."""
        return self.read(self._fetch("attribute", given.slot, "grad", given.real.grad))

    def variable(self, cell: types.CellType, name: str) -> Any:
        """What a closure's cell holds, or MISSING."""
        self._cell_names[self.paths[self.slot_of(cell)]] = name
        return self.attribute(cell, "cell_contents")

    def entry(self, table: dict[Any, Any], key: Any) -> Any:
        """A dict's entry, or MISSING."""
        if id(table) in self._mirrors:
            return dict.get(self._mirrors[id(table)][1], key, MISSING)
        if (id(table), key) in self._cells:
            return self._cells[id(table), key][2][0]
        if type(key) is not str and (parts := _identities_in(key)):
            # The reader cannot look for such a key. No dict holds one that this call has made.
            is_new = not all(self.owns(x) or self.input_for(x) for x in parts)
            return MISSING if is_new else dict.get(self.contents(table), key, MISSING)
        real = dict.get(table, key, MISSING)
        found = self.read(self._fetch("item", self.slot_of(table), key, real))
        if type(real) is float and key == "lr" and dict.__contains__(table, "params"):
            for given in found.sources:
                given.is_rate = True
        return found

    def state(self, generator: torch.Generator, key: None = None) -> Any:
        """The tensor that a torch.Generator's next draw starts from. MISSING for a default one."""
        if (id(generator), key) in self._cells:
            return self._cells[id(generator), key][2][0]
        with _compat.without_modes():
            slot = self._fetch("call", self.slot_of(generator), _state_of, _state_of(generator))
        return self.read(slot)

    # Values

    def read(self, slot: int) -> Any:
        if slot not in self._read:
            self._read[slot] = self._stand_in(slot, self.reals[slot])
        return self._read[slot]

    def _stand_in(self, slot: int, real: Any) -> Any:
        kind = type(real)
        if kind is int or kind is frozenset:
            self._has_read_address |= _may_hold_address(real)
        if issubclass(kind, Tensor):
            return self._tensor(slot, real)
        if kind is float or (kind is int and abs(real) < 2**63):
            self._check("type", slot, kind)
            return self._number(slot, real)
        if issubclass(kind, BY_IDENTITY) or is_library_function(real):
            self._check("is", slot, real)
            return real
        numpy = sys.modules.get("numpy")
        # A record of NumPy's is a view of its array.
        is_scalar = numpy and issubclass(kind, numpy.generic) and not issubclass(kind, numpy.void)
        if issubclass(kind, (*BY_VALUE, int, float)) or is_scalar:
            self._check("is" if getattr(real, "__dict__", None) else "equals", slot, real)
            return real
        self._check("type", slot, kind)
        if issubclass(kind, tuple):
            return self._tuple(slot, real)
        if self._slots.setdefault(id(real), slot) != slot:
            self._check("same", slot, self._slots[id(real)])
        if kind is types.MethodType:
            return kind(self.attribute(real, "__func__"), self.attribute(real, "__self__"))
        if kind is slice:
            return slice(*(self.attribute(real, name) for name in ("start", "stop", "step")))
        if kind is types.BuiltinMethodType:
            self._check("equals", slot, real)
            return self._m.attribute(self.attribute(real, "__self__"), real.__name__)
        return real

    def _tuple(self, slot: int, real: tuple[Any, ...]) -> tuple[Any, ...]:
        if type(real).__dictoffset__ != 0:  # The copy's attributes are read from the real dict.
            self.read(self._fetch("attribute", slot, "__dict__", vars(real)))
        return with_items(real, self._items(slot, real))

    def _items(self, slot: int, real: Any) -> list[Any]:
        base: Any = tuple if isinstance(real, tuple) else list
        if (length := base.__len__(real)) > MAX_ITEMS:
            raise Unsupported(f"a {type(real).__name__} of more than {MAX_ITEMS} items")
        if type(real).__len__ is base.__len__:
            self._check("length", slot, length)
        else:
            self._check("equals", self._fetch("call", slot, base.__len__, length), length)
        return [
            self.read(self._fetch("item", slot, i, item))
            for i, item in enumerate(base.__iter__(real))
        ]

    def _add_input(self, slot: int, real: Any, value: Value, stand_in: Any) -> Input:
        self.inputs.append(Input(slot, real, value, stand_in, len(self.guards.steps)))
        self.guards.add("", slot, None)
        return self.inputs[-1]

    def _number(self, slot: int, real: float) -> Number:
        number = Number(Value(self.name_of(slot) or "number"), type(real), real)
        number.sources = frozenset([self._add_input(slot, real, number.value, number)])
        return number

    def _tensor(self, slot: int, real: Tensor) -> Tensor:
        if id(real) in self._tensors:
            given = self._tensors[id(real)]
            self._check("same", slot, given.slot)
        else:
            given = self._add_input(slot, real, Value(self.name_of(slot) or "x"), None)
            self._m.recorder.check_input(real)
            given.stand_in = self.guards.fake_for(given)
            self._tensors[id(real)] = self._tensors[id(given.stand_in)] = given
        fake: Tensor = given.stand_in
        return fake

    def input_for(self, tensor: Any) -> Input | None:
        return self._tensors.get(id(tensor))

    def keep_grad(self, given: Input) -> None:
        """The fake of an input in `losing_grad` is the input itself again."""
        if self.losing_grad.pop(given) != self._m.recorder.writes_to(given.value):
            raise Unsupported("a write to an input whose requires_grad has been cleared")
        with self._m.recorder.paused():
            given.stand_in.requires_grad_()
        self._m.recorder.bind(given.stand_in, given.value)

    def pin_sizes(self, tensor: Tensor) -> None:
        if given := self.input_for(tensor):
            self.pins.add(given)

    # Containers

    def contents(self, container: Any) -> Any:
        """The container to read or change in this one's place."""
        if not self.owns(container):
            return container
        if id(container) not in self._mirrors:
            mirror = self._m.heap.born(self._mirror(container), is_old=True)
            self._mirrors[id(container)] = container, mirror
        return self._mirrors[id(container)][1]

    def _mirror(self, real: Any) -> Any:
        slot = self.slot_of(real)
        if id(real) in self._appended:
            raise self._m.hints.learn(self._m.hints.read, self.paths[slot], None)
        if isinstance(real, list):
            return self._items(slot, real)
        if isinstance(real, set | deque):
            items = self.result_of(tuple, real)
            return set(self._m.key(items)) if isinstance(real, set) else deque(items, real.maxlen)
        keys = list(snapshot(real))
        self._has_read_address |= _may_hold_address(tuple(keys))
        if _identities_in(tuple(keys)):
            both = self.result_of(_keys_then_values, real)
            pairs = [*zip(map(self._m.key, both[: len(keys)]), both[len(keys) :])]
        else:
            self._check(*(("keys", slot, tuple(keys)) if keys else ("length", slot, 0)))
            pairs = [
                (self.adopt(key) if _is_by_identity(key) else key, self.entry(real, key))
                for key in keys
            ]
        written = [key for owner, key in self._cells if owner == id(real)]
        if written and self._m.regions:
            raise Unsupported("a dict from outside that is both written and read whole")
        mirror: Any = OrderedDict() if isinstance(real, OrderedDict) else {}
        if isinstance(real, defaultdict):
            mirror = defaultdict(self._m.callable(self.attribute(real, "default_factory")))
        mirror.update(pairs)
        for key in written:
            self._m.heap.touch(mirror)[key] = self._cells.pop((id(real), key))[2][0]
        return mirror

    def has_writes(self) -> bool:
        """Whether the program has changed an outside object so far."""
        mirrors = (mirror for _, mirror in self._mirrors.values())
        return bool(self._cells or self._appended) or any(map(self._m.heap.has_changed, mirrors))

    def is_unread(self, container: Any) -> bool:
        return self.owns(container) and id(container) not in self._mirrors

    def is_unchanged(self, items: list[Any], changed: list[Any]) -> bool:
        """Whether a list is none of those that the heap has seen change, and has not grown."""
        if self.is_unread(items):
            return id(items) not in self._appended
        return not any(x is self.contents(items) for x in changed)

    def is_untouched(self, items: Any) -> bool:
        """Whether it is a list of ints from outside that is still as it came."""
        if type(items) is not list or not self.owns(items) or id(items) in self._appended:
            return False
        is_changed = not self.is_unread(items) and self._m.heap.has_changed(self.contents(items))
        return not is_changed and {*map(type, items)} == {int}

    def as_data(self, items: Any) -> Run | None:
        """A list of ints as one run-time value, so that neither they nor its length are guarded."""
        if not self.is_untouched(items):
            return None
        if id(items) not in self._lists:
            self._check("integers", slot := self.slot_of(items))
            self._lists[id(items)] = Run(
                self._add_input(slot, items, Value("items"), None).value, int, None
            )
        return self._lists[id(items)]

    def write(self, action: str, owner: Any, key: Any, value: Any) -> None:
        """Sets a dict's "item", an object's "attribute" or a generator's "state"."""
        if _identities_in(key):
            self.contents(owner)
        if id(owner) in self._mirrors:
            self._m.heap.touch(self._mirrors[id(owner)][1])[key] = value
            return
        if (id(owner), key) not in self._cells:
            # Only a path that doesn't write needs what was there.
            read = {"item": self.entry, "attribute": self.attribute, "state": self.state}[action]
            old = self._m.regions and read(owner, key)
            self._cells[id(owner), key] = owner, action, self._m.heap.born([old], is_old=True)
        self._m.heap.touch(self._cells[id(owner), key][2])[0] = value

    @contextlib.contextmanager
    def overlaid(self, places: list[tuple[Any, Any, Any]]) -> Iterator[None]:
        """Each (dict, key, value) is read for a while, and never written."""
        before = []
        for table, key, value in places:
            if key not in (mirror := self.contents(table)):
                raise Unsupported("functional_call on a module whose members have changed")
            before.append(mirror[key])
            mirror[key] = value
        try:
            yield
        finally:
            is_intact = all(self.contents(table).get(key) is x for table, key, x in places)
            for (table, key, _), old in zip(places, before):
                self.contents(table)[key] = old
        if not is_intact:
            raise Unsupported("functional_call on a module that replaces its own members")

    def append(self, items: list[Any], item: Any) -> None:
        """A list that is only appended to, such as a log, is not read, and so may keep growing."""
        if self._m.regions or self.paths[self.slot_of(items)] in self._m.hints.read:
            self._m.heap.touch(self.contents(items)).append(item)
        else:
            self._m.effects.append((type(items).append, items, item))
            self._appended.add(id(items))

    def writes(self) -> list[tuple[Any, ...]]:
        """Each as a function and its arguments."""
        m = self._m
        for address in self.addresses if self._has_read_address else ():
            m.fixed(address)  # It may have been compared with an id() from an earlier call.

        def lasting(key: Any) -> Any:
            return m.convert(key, lambda x: m.fixed(x) if isinstance(x, Address) else x)

        self._keep_written_apart()
        found: list[tuple[Any, ...]] = []
        for given in list(self.losing_grad):
            self.keep_grad(given)
            found.append((Tensor.requires_grad_, given.stand_in, False))
        found += [(setattr, Fetched(x.slot), "data", data) for x, data in self.new_data.items()]
        if self.new_data:  # Any other input would see the change, were it the same tensor.
            self.guards.distinct.update(x.slot for x in self._tensors.values())
        for (_, key), (owner, action, cell) in self._cells.items():
            found.append((_SETTERS[action], owner, key, cell[0]))
        for real, mirror in list(self._mirrors.values()):
            if m.heap.has_changed(mirror):
                contents = snapshot(mirror)
                if isinstance(mirror, dict):
                    contents = {lasting(key): x for key, x in contents.items()}
                elif isinstance(mirror, set):
                    contents = [*map(lasting, contents)]
                found.append((refill, real, contents))
        return found

    def _keep_written_apart(self) -> None:
        """A write would show through any other object that is the same one in a later call."""
        whole = [real for real, _ in self._mirrors.values()]
        whole += [self.reals[self._slots[key]] for key in (*self._appended, *self._lists)]
        changed = [
            real for real, mirror in self._mirrors.values() if self._m.heap.has_changed(mirror)
        ]
        changed += [self.reals[self._slots[key]] for key in self._appended]
        cells = [(owner, key) for (_, key), (owner, _, _) in self._cells.items()]
        if not changed and not cells:
            return
        parts = defaultdict(list)  # By key, the objects in which it is read or written.
        for action, slot, key in self._fetched:
            if action in ("item", "attribute") and self.owns(self.reals[slot]):
                parts[key].append(self.reals[slot])
        for owner, key in cells:
            parts[key].append(owner)
        keys = parts.keys() if changed else {key for _, key in cells}
        kinds = {type(x) for x in (*changed, *(owner for owner, _ in cells))}
        for thing in itertools.chain(whole, *(parts[key] for key in keys)):
            if type(thing) in kinds and self.owns(thing):
                self.guards.distinct.add(self._slots[id(thing)])


def _set_state(generator: torch.Generator, _: None, state: Tensor) -> None:
    generator.set_state(state)


_SETTERS = {"item": operator.setitem, "attribute": object.__setattr__, "state": _set_state}


def _state_of(generator: torch.Generator) -> Any:
    defaults = torch.default_generator, *torch.cuda.default_generators
    return MISSING if generator in defaults else generator.get_state()


def _identities_in(key: Any) -> list[Any]:
    """The objects that a key holds by identity, and that may be others on the next call."""
    if isinstance(key, tuple):
        return [thing for part in items_of(key) for thing in _identities_in(part)]
    return [key.thing] if isinstance(key, Address) else [key] if isinstance(key, Tensor) else []


def _may_hold_address(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return any(map(_may_hold_address, value))
    return type(value) is int and value >= _LOWEST_ADDRESS


def _keys_then_values(table: dict[Any, Any]) -> tuple[Any, ...]:
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    return *base.keys(table), *base.values(table)


def _is_by_identity(key: Any) -> bool:
    compare: Any = type(key).__eq__
    return compare is object.__eq__
