"""torch_anf.compile for modules."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from torch_anf._capture.fallback import Reporter, describe
from torch_anf._frontends.source.function import Variants, make_wrapper
from torch_anf._frontends.source.outlining.outliner import forward_of


class CompiledModule(nn.Module):
    """Has no state of its own: every attribute is read from and written to the user's module."""

    _module: nn.Module
    _reporter: Reporter
    _function: Callable[..., Any]

    def __init__(self, module: nn.Module, strict: bool) -> None:
        variants = Variants(*describe(module), reporter := Reporter(strict))
        function = make_wrapper(functools.partial(forward_of, module), variants)
        vars(self).update(_module=module, _reporter=reporter, _function=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # As fully_shard does, to add its methods to this wrapper.
            object.__setattr__(self, name, value)
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._module, self._reporter.strict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        return CompiledModule(copy.deepcopy(self._module, memo), self._reporter.strict)

    def train(self, mode: bool = True) -> "CompiledModule":
        self._module.train(mode)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)
