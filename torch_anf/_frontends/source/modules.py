"""Calls of modules and of FX graphs, and the torch functions that are no mere operators."""

import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import lists, numbers, objects, operators, registry, tensors
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING, Number, has_run, with_items

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine

_TABLES = ("_parameters", "_buffers", "_modules")


# Once torch.compile has run anywhere, every new module reports to Dynamo.
intrinsic("torch._dynamo.mutation_guard.GenerationTracker.tag")(lambda m, *_: None)


@intrinsic(nn.Module.__getattr__)
def _member(m: "Machine", module: nn.Module, name: str) -> Any:
    fields = objects.fields(m, module)
    # A name is in at most one table, so the others need no guard.
    for table in sorted(_TABLES, key=lambda table: name not in vars(module).get(table, ())):
        members = objects.entry(m, fields, table)
        if members is not MISSING and (found := objects.entry(m, members, name)) is not MISSING:
            return found
    raise objects.no_attribute(m, module, name)


@intrinsic(nn.Module.__setattr__)
def _set_member(m: "Machine", module: nn.Module, name: str, value: Any) -> Any:
    """The common cases, with few guards. PyTorch's own source does the rest."""
    fields = objects.fields(m, module)
    tables = {table: objects.entry(m, fields, table) for table in _TABLES}
    is_member = issubclass(objects.class_of(m, value), nn.Module | nn.Parameter)
    if is_member or any(table is MISSING for table in tables.values()):
        return MISSING
    home = next((t for t, x in tables.items() if objects.entry(m, x, name) is not MISSING), None)
    if home == "_buffers" and isinstance(value, Tensor):
        return objects.set_entry(m, tables[home], name, value)
    if home or m.call(isinstance, value, nn.Buffer):
        return MISSING
    return objects.set_plain_attribute(m, module, name, value)


@intrinsic(nn.ModuleList.__getitem__, nn.Sequential.__getitem__, nn.ParameterList.__getitem__)
def _member_at(m: "Machine", container: Any, index: Any) -> Any:
    """PyTorch makes a string of the index, which an index that comes from data can't give."""
    index = numbers.item(m, index) if isinstance(index, Tensor) else index
    if not isinstance(index, Number) or index.hint is not None or index.loop:
        return MISSING
    return operators.item(m, tuple(m.iterate(container)), index)


@intrinsic(nn.Parameter)
def _parameter(m: "Machine", data: Any = None, requires_grad: Any = True) -> Any:
    data = m.run_torch(torch.empty, 0) if data is None else data
    made = m.run_torch(Tensor.requires_grad_, m.run_torch(Tensor.detach, data), requires_grad)
    return _compat.mark_as_parameter(made)


def call_module(m: "Machine", module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if own_call := registry.find(type(module).__call__):
        return own_call(m, module, *args, **kwargs)
    if _compat.checks_export_inputs(module):
        return m.run_torch(module.forward, *args)

    def is_hooked(owner: Any, tables: tuple[str, ...]) -> bool:
        return any([operators.truth(m, m.attribute(owner, table)) for table in tables])

    everywhere = m.outside.adopt(_compat.GLOBAL_HOOKS)
    if any([operators.truth(m, table) for table in everywhere]) or is_hooked(
        module, _compat.BACKWARD_HOOKS
    ):
        raise Unsupported("a module's backward hook, or a hook on every module")
    if not is_hooked(module, _compat.FORWARD_HOOKS):
        return m.call(m.attribute(module, "forward"), *args, **kwargs)
    return m.call(_compat.call_with_hooks, module, args, m.heap.born(kwargs))


# FX


def run_graph(m: "Machine", module: fx.GraphModule, args: Any, kwargs: dict[str, Any]) -> Any:
    if m.outside.owns(module):
        m.outside.pin(module)
        m.outside.pin(m.outside.inherited(type(module), "forward", vars(type(module))["forward"]))
    if _compat.is_lazy(module):
        values = args  # Dynamo's, whose `forward` has yet to be generated.
    else:
        bound = m.run_python(inspect.signature(module.forward).bind, *args, **kwargs)
        bound.apply_defaults()
        values = list(bound.arguments.values())
    if _compat.takes_trees(module):
        values = m.run_python(_compat.placeholder_values, module, m.convert(values, lambda x: x))
    known = dict(zip(module.graph.find_nodes(op="placeholder"), values))

    def fetch(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return known[item]
        if isinstance(item, dict):
            return m.heap.born({key: fetch(value) for key, value in item.items()})
        if isinstance(item, list):
            return m.heap.born([fetch(x) for x in item])
        if isinstance(item, slice):
            return slice(*fetch((item.start, item.stop, item.step)))
        return with_items(item, [fetch(x) for x in item]) if isinstance(item, tuple) else item

    for node in module.graph.nodes:
        if node.op == "output":
            return module.graph.process_outputs(fetch(node.args[0]))
        if node.op != "placeholder":
            m.runner.locate(node)
            known[node] = _run_node(m, module, node, fetch(node.args), fetch(node.kwargs))
    return None


def _run_node(m: "Machine", module: nn.Module, node: fx.Node, args: Any, kwargs: Any) -> Any:
    if marker := m.runner.marker(node):
        m.runner.follow_symbols()
        given = m.convert((args, kwargs), m.for_torch)
        return marker(*given[0], **given[1])
    if node.op == "call_function":
        return m.call(m.outside.adopt(node.target), *args, **kwargs)
    if node.op == "call_method":
        return m.call(m.attribute(args[0], str(node.target)), *args[1:], **kwargs)
    found = module
    for name in str(node.target).split("."):
        found = m.attribute(found, name)
    return m.call(found, *args, **kwargs) if node.op == "call_module" else found


# Control-flow operators, as the Python that they mean


def _cond(predicate: Any, then: Any, otherwise: Any, operands: Any = ()) -> Any:
    return then(*operands) if predicate else otherwise(*operands)


def _while_loop(test: Any, body: Any, carried: Any, extra: Any = ()) -> Any:
    carried = tuple(carried)
    while test(*carried, *extra):
        carried = tuple(body(*carried, *extra))
    return carried


def _scan(combine: Any, carried: Any, xs: Any, extra: Any) -> Any:
    # The first step shows how many results there are.
    count = len(carried)
    results = tuple(combine(*carried, *[x[0] for x in xs], *extra))
    carried, columns = results[:count], [[y] for y in results[count:]]
    for i in range(1, len(xs[0])):
        results = tuple(combine(*carried, *[x[i] for x in xs], *extra))
        carried = results[:count]
        for column, y in zip(columns, results[count:]):
            column.append(y)
    return *carried, *[torch.stack(column) for column in columns]


def _map(function: Any, xs: Any, extra: Any) -> Any:
    return _scan(function, (), xs, extra)


def _compiled_as(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, *args, **kwargs: m.call(function, *args, **kwargs)


intrinsic(*_compat.COND)(_compiled_as(_cond))
intrinsic(*_compat.WHILE_LOOP)(_compiled_as(_while_loop))
intrinsic(*_compat.SCAN)(_compiled_as(_scan))
intrinsic(*_compat.MAP)(_compiled_as(_map))

# Torch functions


@intrinsic(torch.tensor)
def _tensor(m: "Machine", data: Any, *args: Any, **options: Any) -> Any:
    if not m.arrays.is_from_outside(data):
        return tensors.from_data(m, torch.tensor, data, *args, **options)
    requires_grad = options.pop("requires_grad", False)
    made = m.run_torch(Tensor.clone, m.arrays.as_tensor(data, torch.tensor, *args, **options))
    return m.run_torch(Tensor.requires_grad_, made, requires_grad)


@intrinsic(torch.as_tensor)
def _as_tensor(m: "Machine", data: Any, *args: Any, **options: Any) -> Any:
    if m.arrays.is_array(data):
        return m.arrays.as_tensor(data, torch.as_tensor, *args, **options)
    return tensors.from_data(m, torch.as_tensor, data, *args, **options)


@intrinsic(torch.asarray)
def _asarray(m: "Machine", obj: Any, **options: Any) -> Any:
    if not isinstance(obj, Tensor | list | tuple) and not numbers.kind_of(obj):
        return MISSING
    return m.run_torch(torch.asarray, obj, **options)


intrinsic(torch.from_numpy)(lambda m, array: m.arrays.as_tensor(array, torch.from_numpy))
intrinsic(torch.is_tensor)(lambda m, obj: isinstance(obj, Tensor))
intrinsic(torch.Size)(lambda m, sizes=(): m.run_python(torch.Size, m.sizes(m.iterate(sizes))))
intrinsic(torch.sym_float)(_compiled_as(float))
intrinsic(torch.sym_int)(_compiled_as(int))
intrinsic(torch.sym_not)(_compiled_as(operator.not_))
intrinsic(torch.sym_min)(_compiled_as(min))
intrinsic(torch.sym_max)(_compiled_as(max))


@intrinsic(torch.select, Tensor.select, _compat.aten.select.int)
def _select(m: "Machine", *args: Any, **kwargs: Any) -> Any:
    if kwargs or not numbers.is_dynamic(args[2]):
        return MISSING
    dim = m.fixed(args[1]) % args[0].dim()
    return tensors.item(m, args[0], (*[slice(None)] * dim, args[2]))


@intrinsic(*_compat.CHECKS)
def _check(m: "Machine", condition: Any, message: Any = None) -> None:
    text = message if isinstance(message, str) else "a check has failed"
    m.require(operators.truth(m, condition), RuntimeError(text))


def _joining(join: Callable[..., Any]) -> Callable[..., Any]:
    def implementation(m: "Machine", tensors: Any, dim: Any = 0, **rest: Any) -> Any:
        items = m.outside.contents(tensors) if type(tensors) is list else None
        return join(m, items, m.fixed(dim)) if has_run(items) and not rest else MISSING

    return implementation


intrinsic(torch.stack, _compat.aten.stack.default)(_joining(lists.stack))
intrinsic(torch.cat, torch.concat, _compat.aten.cat.default)(_joining(lists.cat))
