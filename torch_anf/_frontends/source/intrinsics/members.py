"""The parameters, buffers and children of modules."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_anf import _compat
from torch_anf._frontends.source import numbers, objects, operators
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING, Number

_TABLES = ("_parameters", "_buffers", "_modules")


# Once torch.compile has run anywhere, every new module reports to Dynamo.
intrinsic("torch._dynamo.mutation_guard.GenerationTracker.tag")(lambda m, *_: None)


@intrinsic(nn.Module.__getattr__)
def _member(m: Machine, module: nn.Module, name: str) -> Any:
    fields = objects.fields(m, module)
    # A name is in at most one table, so the others need no guard.
    for table in sorted(_TABLES, key=lambda table: name not in vars(module).get(table, ())):
        members = objects.entry(m, fields, table)
        if members is not MISSING and (found := objects.entry(m, members, name)) is not MISSING:
            return found
    raise objects.no_attribute(m, module, name)


@intrinsic(nn.Module.__setattr__)
def _set_member(m: Machine, module: nn.Module, name: str, value: Any) -> Any:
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
def _member_at(m: Machine, container: Any, index: Any) -> Any:
    """PyTorch makes a string of the index, which an index that comes from data can't give."""
    index = numbers.item(m, index) if isinstance(index, Tensor) else index
    if not isinstance(index, Number) or index.hint is not None or index.loop:
        return MISSING
    return operators.item(m, tuple(m.iterate(container)), index)


@intrinsic(nn.Parameter)
def _parameter(m: Machine, data: Any = None, requires_grad: Any = True) -> Any:
    data = m.run_torch(torch.empty, 0) if data is None else data
    made = m.run_torch(Tensor.requires_grad_, m.run_torch(Tensor.detach, data), requires_grad)
    return _compat.mark_as_parameter(made)
