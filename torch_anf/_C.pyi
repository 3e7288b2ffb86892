from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import torch

# Sizes (-1 where unknown) and strides (None if unknown).
TensorType: TypeAlias = tuple[torch.dtype, torch.device, tuple[int, ...], tuple[int, ...] | None]
TypeSpec: TypeAlias = list[TypeSpec] | TensorType | type[complex] | None
Operand: TypeAlias = (
    Node
    | Graph
    | complex
    | str
    | torch.dtype
    | torch.device
    | torch.layout
    | torch.memory_format
    | Sequence[Operand]
    | None
)

class Node: ...

class Graph:
    recompute: bool
    def parameter(self, name: str) -> Node: ...
    def locate(self, file: str, line: int) -> None: ...
    def call(self, op: str, args: Sequence[Operand], type: TypeSpec = None) -> Node: ...
    def finish(self, results: Sequence[Operand]) -> None: ...

class Program:
    def __init__(self) -> None: ...
    def graph(self, name: str) -> Graph: ...

class _Cut(Protocol):
    def __call__(self, *args: Any) -> Any: ...
    def vjp(self, needs: list[bool]) -> _Cut: ...

class _Host(Protocol):
    def infer(self, op: str, args: list[Any]) -> TypeSpec: ...
    def native(self, op: str, file: str, line: int) -> _Cut: ...
    def fall_back(
        self, reason: str, file: str, line: int, args: tuple[Any, ...]
    ) -> tuple[Any, ...]: ...

class Function:
    def __init__(
        self,
        graph: Graph,
        *,
        host: _Host,
        constants: Sequence[torch.Tensor] = (),
        fixed: Sequence[int] = (),
        requires_grad: Sequence[bool | None] = (),
    ) -> None: ...
    def __call__(self, *args: Any) -> tuple[Any, ...]: ...
    def stages(self, *args: Any) -> dict[str, str]: ...

def has_rule(op: str) -> bool: ...
