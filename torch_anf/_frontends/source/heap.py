"""Undoes what a branch or a loop's body did to variables, lists, dicts and sets."""

import contextlib
import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch_anf._frontends.source.values import Site, StagingHints

CONTAINERS = (list, dict, set, deque)


class Variables(dict[str, Any]):
    """Of one call. Unlike a dict's entries, a variable may be bound on only some paths."""


def snapshot(container: Any) -> Any:
    """A plain copy, made without any method that a subclass overrides."""
    if isinstance(container, dict):
        base = OrderedDict if isinstance(container, OrderedDict) else dict
        copy = Variables if isinstance(container, Variables) else dict
        return copy((key, dict.__getitem__(container, key)) for key in base.keys(container))
    return frozenset(container) if isinstance(container, set) else list(container)


def refill(container: Any, contents: Any) -> None:
    base: Any = next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(container, kind))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


@dataclass
class Journal:
    """The older containers that a region changed, each with its contents from before."""

    start: int
    before: dict[int, tuple[Any, Any]] = field(default_factory=dict)


class Heap:
    def __init__(self, hints: StagingHints) -> None:
        self.clock = itertools.count(1)
        self._hints = hints
        self._journals: list[Journal] = []
        # These hold the object too, so that no other can take its id.
        self._births: dict[int, tuple[Any, int]] = {}
        self._frozen: dict[int, tuple[Any, Site]] = {}
        self._changed: dict[int, Any] = {}
        self._watchers: list[list[Any]] = []

    def born(self, made: Any, is_old: bool = False) -> Any:
        self._births.setdefault(id(made), (made, 0 if is_old else next(self.clock)))
        return made

    def birth(self, thing: Any) -> int:
        return self._births.get(id(thing), (None, 0))[1]

    def is_from_outer_region(self, thing: Any) -> bool:
        return bool(self._journals) and self.birth(thing) < self._journals[-1].start

    def has_changed(self, container: Any) -> bool:
        return id(container) in self._changed

    def touch(self, container: Any) -> Any:
        """Comes before every change to a container."""
        if id(container) in self._frozen:
            raise self._hints.unstage(self._frozen[id(container)][1])
        self._changed[id(container)] = container
        for changed in self._watchers:
            changed.append(container)
        if self.is_from_outer_region(container):
            before = self._journals[-1].before
            if id(container) not in before:
                before[id(container)] = container, snapshot(container)
        return container

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[Any]]:
        """Collects the containers that change meanwhile."""
        self._watchers.append([])
        try:
            yield self._watchers[-1]
        finally:
            self._watchers.pop()

    def copied_at(self, container: Any) -> Site | None:
        """The site of the join that has made two of it, if one has."""
        return self._frozen.get(id(container), (None, None))[1]

    def freeze(self, container: Any, site: Site) -> None:
        """A join has copied it, so a change would reach only one of two that are really one."""
        self._frozen[id(container)] = container, site

    def begin(self) -> int:
        self._journals.append(Journal(next(self.clock)))
        return self._journals[-1].start

    def undo(self) -> dict[int, tuple[Any, Any]]:
        """Ends a region. Gives each older container that it changed, with the contents it left."""
        after = {}
        for key, (container, before) in self._journals.pop().before.items():
            after[key] = container, snapshot(container)
            refill(container, before)
        return after
