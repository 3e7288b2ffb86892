"""Calls of modules and of FX graphs."""

import inspect
from typing import Any

from torch import fx, nn

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import operators, registry
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import with_items


def call_module(m: Machine, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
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


def run_graph(m: Machine, module: fx.GraphModule, args: Any, kwargs: dict[str, Any]) -> Any:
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


def _run_node(m: Machine, module: nn.Module, node: fx.Node, args: Any, kwargs: Any) -> Any:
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
