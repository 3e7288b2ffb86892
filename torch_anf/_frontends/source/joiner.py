"""Joins the values that several paths leave, as after a staged branch.

What they share stays known, as a pattern. The numbers and tensors in which they differ are its
leaves, and become the results of the staged body.
"""

import ast
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.trace import ZERO, Value
from torch_anf._frontends.source import callees, numbers
from torch_anf._frontends.source.heap import Variables, refill, snapshot
from torch_anf._frontends.source.identity import Phi
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.patterns import (
    Changes,
    FunctionLeaf,
    Leaves,
    ListLeaf,
    NumberLeaf,
    Optional,
    Pattern,
    Same,
    TensorLeaf,
    Tree,
    TruthLeaf,
    are_same,
    bind_opaque,
    bundle,
    make_join,
)
from torch_anf._frontends.source.values import (
    MISSING,
    Condition,
    Conflict,
    Lost,
    Maybe,
    Number,
    Run,
    Site,
    StagedFunction,
    has_run,
    items_of,
    with_items,
)


def _are_equal_sizes(a: Any, b: Any) -> bool:
    """Two inputs' sizes that are equal in this call are taken to be equal, under a guard."""
    first, second = (x.node.expr if isinstance(x, torch.SymInt) else x for x in (a, b))
    is_known = all(isinstance(x, torch.SymInt) and x.node.has_hint() for x in (a, b))
    return bool(first == second or (is_known and a.node.hint == b.node.hint and a == b))


def _may_differ_in_length(tree: Tree, children: dict[Any, Any]) -> bool:
    """A run stands for any count of items, and only ever comes first."""
    old, new = getattr(tree.children.get(("item", 0)), "value", None), children.get(("item", 0))
    has_other_run = old is not new and (isinstance(old, Run) or isinstance(new, Run))
    return has_other_run or len(children) != len(tree.children)


def _differ(a: TensorLeaf | NumberLeaf, b: TensorLeaf | NumberLeaf) -> bool:
    if not isinstance(a, TensorLeaf) or not isinstance(b, TensorLeaf):
        return a != b
    forms = {(x.dtype, x.device, x.requires_grad, len(x.sizes)) for x in (a, b)}
    return len(forms) > 1 or not all(map(_are_equal_sizes, a.sizes, b.sizes))


def _is_truth(value: Any) -> bool:
    """Whether a value, or all that a pattern covers, is a bool in some form."""
    if isinstance(value, Tensor | TensorLeaf):
        rank = value.dim() if isinstance(value, Tensor) else len(value.sizes)
        return value.dtype == torch.bool and rank == 0
    kind = value.kind if isinstance(value, NumberLeaf) else numbers.kind_of(value)
    return kind is bool or isinstance(value, Condition | TruthLeaf)


def _form(truth: Any) -> Any:
    """Two truths of one form are joined as any other values are. A `Condition` has no form."""
    if isinstance(truth, Condition | TruthLeaf):
        return object()
    return Tensor if isinstance(truth, Tensor | TensorLeaf) else bool


class Joiner:
    """For one site. `changes` holds what the path in question left in older containers."""

    def __init__(self, m: Machine, site: Site) -> None:
        self._m = m
        self._site = site
        self._start = next(m.heap.clock)
        self._outer_symbols = _compat.count_unknowns(m.shapes)
        self.changes: Changes = {}
        self.first_changes: Changes = {}  # Of the path that the patterns began with.
        self.has_widened = False
        self._copied: dict[int, Any] = {}
        self._is_shared = False

    def _contents(self, container: Any) -> Any:
        container = self._m.outside.contents(container)
        changed = self.changes.get(id(container))
        return changed[1] if changed else snapshot(container)

    def _children(self, value: Any) -> dict[tuple[str, Any], Any]:
        if isinstance(value, tuple):
            if getattr(value, "__dict__", None):
                raise Conflict
            return {("item", i): item for i, item in enumerate(items_of(value))}
        children = {}
        if isinstance(value, list | dict):
            items = self._contents(value)
            pairs = items.items() if isinstance(items, dict) else enumerate(items)
            children = {("item", key): item for key, item in pairs}
        if type(value) not in (list, dict, OrderedDict, Variables):
            if not self._m.is_instance(value):
                raise Conflict
            children |= {("attribute", k): x for k, x in self._contents(vars(value)).items()}
        return children

    # Widening

    def widen(self, pattern: Pattern | None, value: Any) -> Pattern:
        """A pattern that also covers the value. None covers nothing yet."""
        wider = self._widen(pattern, value)
        self.has_widened |= wider is not pattern
        return wider

    def _widen(self, pattern: Pattern | None, value: Any) -> Pattern:
        if isinstance(pattern, Same):
            if are_same(pattern.value, value):
                return pattern
            pattern = self._open(pattern.value)
            return self._widen(pattern, value)
        if isinstance(pattern, Optional):
            if value is MISSING:
                return pattern
            inner = self._widen(pattern.value, value.value if isinstance(value, Maybe) else value)
            return pattern if inner is pattern.value else Optional(inner)
        if isinstance(value, Maybe):
            return Optional(self._widen(pattern, value.value))
        if pattern is None:
            return self._cover(value)
        if isinstance(pattern, Tree):
            return self._widen_tree(pattern, value)
        if isinstance(pattern, ListLeaf):
            return self._widen_list(pattern, value)
        if isinstance(pattern, FunctionLeaf):
            codes = self._codes(value)
            return pattern if codes <= pattern.codes else FunctionLeaf(pattern.codes | codes)
        assert not isinstance(pattern, TruthLeaf), "only a variable has one"
        return self._widen_leaf(pattern, value)

    def _open(self, value: Any) -> Pattern:
        """The narrowest pattern for an older value that is not `Same`."""
        if isinstance(value, Maybe):
            return Optional(Same(value.value))
        if isinstance(value, Tensor):
            self._admit(value)
            return TensorLeaf(value.dtype, value.device, list(value.shape), value.requires_grad)
        if numbers.kind_of(value):
            return self._leaf(value)
        if callees.is_function(self._m, value):
            return FunctionLeaf(self._codes(value))
        changes, self.changes = self.changes, self.first_changes
        try:
            children = self._children(value)
        finally:
            self.changes = changes
        return Tree(value, {key: Same(child) for key, child in children.items()})

    def _cover(self, value: Any) -> Pattern:
        """A pattern that refers to nothing made on the value's own path."""
        if isinstance(value, Run):
            return ListLeaf(self._leaf(value.sample))
        if isinstance(value, Tensor) or numbers.kind_of(value):
            return self._leaf(value)
        is_young = self._m.heap.birth(value) > self._start
        if callees.is_function(self._m, value) and (is_young or not self._m.outside.owns(value)):
            return FunctionLeaf(self._codes(value))
        if isinstance(value, tuple) or is_young:
            children = self._children(value)
            tree = Tree(value, {key: self._widen(None, x) for key, x in children.items()})
            return self._as_list(tree) if has_run(value) else tree
        if isinstance(value, types.MethodType | Lost) or self._m.is_stand_in(value):
            raise Conflict
        return Same(value)

    def _codes(self, function: Any) -> frozenset[callees.Code]:
        if not callees.is_function(self._m, function):
            raise Conflict
        if isinstance(function, StagedFunction):
            codes = function.codes
        else:
            codes = callees.convert(self._m, function, self._start).codes()
        if any(code.birth > self._start for code in codes):
            raise Conflict  # It holds an object that each trip or path makes anew.
        return codes

    def _leaf(self, value: Any) -> TensorLeaf | NumberLeaf:
        if not isinstance(value, Tensor):
            if numbers.is_too_large(value):
                raise Conflict
            return NumberLeaf(
                numbers.kind_of(value) or value,
                numbers.may_be_int(value),
                numbers.numpy_flag(value),
            )
        self._admit(value)
        # A size that the data gave on the value's own path has no meaning beyond the join.
        sizes = [n if _compat.is_older(n, self._outer_symbols) else None for n in value.shape]
        return TensorLeaf(value.dtype, value.device, sizes, value.requires_grad)

    def _admit(self, tensor: Tensor) -> None:
        if tensor.is_conj() or tensor.is_neg():
            raise Conflict  # Operators are recorded otherwise for these lazy views.
        self._m.outside.pin_sizes(tensor)

    def _widen_leaf(self, leaf: TensorLeaf | NumberLeaf, value: Any) -> TensorLeaf | NumberLeaf:
        if isinstance(leaf, NumberLeaf):
            kind = value if isinstance(value, type) and value in (bool, int, float) else None
            kinds = {leaf.kind, kind or numbers.kind_of(value)}
            if None in kinds or (bool in kinds and len(kinds) > 1) or numbers.is_too_large(value):
                raise Conflict
            is_mixed = leaf.may_be_int or len(kinds) > 1 or numbers.may_be_int(value)
            numpy = leaf.numpy if leaf.numpy == numbers.numpy_flag(value) else self._site
            wider = NumberLeaf(float if is_mixed else leaf.kind, is_mixed, numpy)
            return leaf if wider == leaf else wider
        if not isinstance(value, Tensor) or value.dim() != len(leaf.sizes):
            raise Conflict
        if (value.dtype, value.device) != (leaf.dtype, leaf.device):
            raise Conflict
        self._admit(value)
        sizes = [
            old if _are_equal_sizes(old, new) else None for old, new in zip(leaf.sizes, value.shape)
        ]
        requires_grad = leaf.requires_grad or value.requires_grad
        if requires_grad == leaf.requires_grad and all(map(are_same, sizes, leaf.sizes)):
            return leaf
        return TensorLeaf(leaf.dtype, leaf.device, sizes, requires_grad)

    def _widen_tree(self, tree: Tree, value: Any) -> Pattern:
        if type(value) is not type(tree.model):
            raise Conflict
        children = self._children(value)
        if isinstance(value, Variables):
            keys = [*tree.children, *(key for key in children if key not in tree.children)]
            wider = {
                key: self._widen_variable(
                    key[1], tree.children.get(key), children.get(key, MISSING)
                )
                for key in keys
            }
        elif type(value) is list and _may_differ_in_length(tree, children):
            return self._widen_list(self._as_list(tree, children), value)
        elif list(children) != list(tree.children):
            raise Conflict
        else:
            wider = {key: self._widen(tree.children[key], x) for key, x in children.items()}
        is_same = all(wider[key] is tree.children.get(key) for key in wider)
        return tree if is_same else Tree(tree.model, wider)

    def _widen_variable(self, name: str, pattern: Pattern | None, value: Any) -> Pattern:
        old = pattern.value if isinstance(pattern, Same) else pattern
        if old is value and isinstance(pattern, Same):
            return pattern
        if _is_truth(old) and _is_truth(value) and _form(old) is not _form(value):
            return pattern if isinstance(pattern, TruthLeaf) else TruthLeaf(name)
        if isinstance(pattern, Same) and type(old) is Lost:
            return pattern
        if type(value) is Lost:
            return Same(value)
        if isinstance(old, Condition | TruthLeaf) or isinstance(value, Condition):
            return Same(Lost(self._site, name, is_unbound=False))
        is_unbound = (pattern is None or value is MISSING) and not isinstance(pattern, Optional)
        is_kept = name == "$result" or (self._site, name) in self._m.hints.kept
        # Most functions that differ are helpers which nothing reads afterwards.
        differs = isinstance(pattern, Same) and callees.is_function(self._m, value)
        if (is_unbound or differs) and not is_kept:
            return Same(Lost(self._site, name, is_unbound=True))
        try:
            if isinstance(pattern, Same) and is_unbound:
                value, pattern = pattern.value, None  # It may have been made on its own path.
            if is_unbound:
                inner = pattern if value is MISSING else self._widen(pattern, value)
                return inner if isinstance(inner, Optional) else Optional(inner)  # type: ignore[arg-type]
            return self._widen(pattern, value)
        except Conflict:
            return Same(Lost(self._site, name, is_unbound=False))

    def _as_list(self, tree: Tree, others: dict[Any, Any] | None = None) -> ListLeaf:
        """A list whose length varies. Its items must be tensors of one shape, or numbers."""
        items = [
            child.value if isinstance(child, Same) else child for child in tree.children.values()
        ]
        items += (others or {}).values()
        first: Any = items[0]
        rest: list[Any] = items[1:]
        first = first.item if isinstance(first, ListLeaf) else getattr(first, "sample", first)
        if not isinstance(first, TensorLeaf | NumberLeaf):
            if not isinstance(first, Tensor | type) and not numbers.kind_of(first):
                raise Conflict
            first = self._leaf(first)
        if any(isinstance(item, TensorLeaf | NumberLeaf) and _differ(item, first) for item in rest):
            raise Conflict
        known = [item for item in rest if not isinstance(item, TensorLeaf | NumberLeaf)]
        return self._widen_list(ListLeaf(first), known)

    def _widen_list(self, pattern: ListLeaf, value: Any) -> ListLeaf:
        if type(value) is not list:
            raise Conflict
        leaf = pattern.item
        for item in self._contents(value):
            leaf = self._widen_leaf(leaf, item.sample if isinstance(item, Run) else item)
        if isinstance(leaf, TensorLeaf) and any(size is None for size in leaf.sizes):
            raise Conflict
        if isinstance(leaf, NumberLeaf) and (leaf.may_be_int or leaf.numpy):
            raise Conflict
        return pattern if leaf is pattern.item else ListLeaf(leaf)

    # Handing over

    def leaves(self, patterns: Sequence[Pattern], values: Sequence[Any]) -> Leaves:
        found = Leaves([], [])
        self._copied = {}
        for pattern, value in zip(patterns, values, strict=True):
            self._gather(pattern, value, found)
        return found

    def _gather(self, pattern: Pattern, value: Any, found: Leaves) -> None:
        m = self._m
        match pattern:
            case Optional():
                is_maybe = isinstance(value, Maybe)
                is_bound = value.is_bound if is_maybe else value is not MISSING
                found.operands.append(numbers.operand(m, is_bound))
                self._gather(pattern.value, value.value if is_maybe else value, found)
            case Tree():
                children = {} if value is MISSING else self._children(value)
                if not isinstance(value, tuple) and value is not MISSING:
                    self._note_copy(value)
                for key, child in pattern.children.items():
                    self._gather(child, children.get(key, MISSING), found)
            case NumberLeaf():
                number = pattern.kind() if value is MISSING else value
                found.operands.append(
                    numbers.operand(m, numbers.converted(m, number, pattern.kind))
                )
                if pattern.may_be_int:
                    found.operands.append(numbers.operand(m, numbers.int_flag(number)))
            case TruthLeaf():
                truth = numbers.item(m, value) if isinstance(value, Tensor) else value
                found.operands.append(numbers.operand(m, getattr(truth, "truth", truth)))
            case TensorLeaf():
                if value is not MISSING:
                    m.outside.pin_sizes(value)  # The pattern may be from an earlier pass.
                found.operands.append(ZERO if value is MISSING else m.recorder.operand(value))
                found.tensors.append(None if value is MISSING else value)
            case FunctionLeaf():
                held: list[Tensor] = []
                is_there = value is not MISSING
                if is_there and not self._codes(value) <= pattern.codes:
                    raise m.hints.unstage(self._site)
                found.operands.append(self._closure(value, held) if is_there else ZERO)
                found.tensors.append(bundle(m, self._site, held))
            case ListLeaf():
                self._gather_list(pattern, [] if value is MISSING else self._contents(value), found)
                if value is not MISSING:
                    self._note_copy(value)

    def _closure(self, function: Any, held: list[Tensor]) -> Any:
        """The IR's value for a function. The tensors that it may hold are added to `held`."""
        m = self._m
        if isinstance(function, StagedFunction):
            held += [] if function.sample is None else [function.sample]
            return function.value
        if not isinstance(function, callees.Conversion):
            function = callees.convert(m, function, self._start)
        operands = [function.code.number]
        for capture in function.captured:
            if isinstance(capture, Tensor):
                held.append(capture)
                operands.append(m.recorder.operand(capture))
            elif numbers.is_dynamic(capture):
                operands.append(numbers.operand(m, capture))
            else:
                operands.append(self._closure(capture, held))
        return m.recorder.emit("closure", operands)

    def _gather_list(self, pattern: ListLeaf, items: list[Any], found: Leaves) -> None:
        recorder, tail = self._m.recorder, Leaves([], [])
        run = items[0] if has_run(items) else None
        for item in items[1:] if run else items:
            self._gather(pattern.item, item, tail)
        value = run.value if run else ZERO
        if tail.operands:
            size = recorder.emit("list_size", [value], int)
            value = recorder.emit("list_add", [value, size, *tail.operands])
        found.operands.append(value)
        if isinstance(pattern.item, TensorLeaf):
            held = [x for x in (run and run.sample, *tail.tensors) if isinstance(x, Tensor)]
            found.tensors.append(sample := bundle(self._m, self._site, held))
            if sample is not None:
                memory = recorder.memory(sample)
                memory.added = [x for x in tail.tensors if x is not None]
                memory.trip_start = max(recorder.loop_starts, default=0)

    def as_run(self, items: list[Any]) -> Run:
        """A run that also holds the items after it."""
        found, sample = Leaves([], []), items[0].sample
        try:
            self._gather_list(self._widen_list(ListLeaf(self._leaf(sample)), items), items, found)
        except Conflict:
            raise self._m.hints.unstage(self._site) from None
        held = found.tensors[0] if found.tensors else None
        return Run(found.operands[0], sample if held is None else held, self._site)

    def _note_copy(self, container: Any) -> None:
        """The joined container is a copy, which matters if something else holds the original."""
        heap = self._m.heap
        is_old = 0 < heap.birth(container) < self._start or self._m.outside.owns(container)
        if is_old or id(container) in self._copied:
            self._is_shared = True
            for part in self._m.parts_of(container):
                heap.freeze(part, self._site)
        self._copied[id(container)] = container

    # Building

    def build(
        self,
        patterns: Sequence[Pattern],
        new_value: Callable[[], Value],
        paths: list[Leaves],
        also: Sequence[Tensor | None] = (),
    ) -> tuple[list[Any], Phi]:
        """Stand-ins for run-time values, which `new_value` gives in the order of the leaves."""
        leaves = [leaf for pattern in patterns for leaf in _tensor_leaves(pattern)]
        join = make_join(self._m, self._site, leaves, [path.tensors for path in paths], also)
        fakes = iter(join.outputs)
        return [self._build(pattern, new_value, fakes, True) for pattern in patterns], join

    def _build(
        self,
        pattern: Pattern,
        new_value: Callable[[], Value],
        fakes: Iterator[Tensor],
        is_top: bool = False,
    ) -> Any:
        m = self._m
        match pattern:
            case Same():
                return pattern.value
            case NumberLeaf():
                number = Number(new_value(), pattern.kind, numpy=pattern.numpy)
                if pattern.may_be_int:
                    loop = self._site if isinstance(self._site, ast.For | ast.While) else None
                    number.is_int = Number(new_value(), bool, loop=loop)
                return number
            case TruthLeaf():
                return Condition(self._site, pattern.name, False, Number(new_value(), bool))
            case Optional():
                return Maybe(
                    Number(new_value(), bool), self._build(pattern.value, new_value, fakes)
                )
            case TensorLeaf():
                return bind_opaque(m, next(fakes), new_value())
            case FunctionLeaf():
                return StagedFunction(new_value(), pattern.codes, next(fakes), self._site)
            case ListLeaf():
                item = pattern.item
                sample = item.kind if isinstance(item, NumberLeaf) else next(fakes)
                made: Any = m.heap.born([Run(new_value(), sample, self._site)])
            case Tree():
                parts = {k: self._build(x, new_value, fakes) for k, x in pattern.children.items()}
                items = {key: x for (sort, key), x in parts.items() if sort == "item"}
                if isinstance(pattern.model, tuple):
                    return with_items(pattern.model, list(items.values()))
                made = m.new_instance(type(pattern.model))
                if isinstance(made, list | dict):
                    refill(made, items if isinstance(made, dict) else items.values())
                for (sort, name), part in parts.items():
                    if sort == "attribute":
                        vars(made)[name] = part
        for part in m.parts_of(made) if self._is_shared else ():
            m.heap.freeze(part, self._site)
        return made


def _tensor_leaves(pattern: Pattern) -> Iterator[TensorLeaf]:
    match pattern:
        case TensorLeaf():
            yield pattern
        case FunctionLeaf(codes=codes):
            requires_grad = any(code.requires_grad for code in codes)
            yield TensorLeaf(torch.float32, torch.device("cpu"), [], requires_grad)
        case ListLeaf(item=inner) | Optional(value=inner):
            yield from _tensor_leaves(inner)
        case Tree():
            for child in pattern.children.values():
                yield from _tensor_leaves(child)
