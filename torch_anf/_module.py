"""torch_anf.compile for modules."""

import contextlib
import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_anf import _torch
from torch_anf._compiler import Job, RecordingError, compile_program, logged
from torch_anf._fallback import Location, Reporter, Unsupported, caller_location
from torch_anf._interpreter import Runner
from torch_anf._module_state import describe_constant, describe_tensor, read_state, with_tensors

CACHE_SIZE = 64

# Takes the tensors of the arguments and then those of the module, and returns the module's result.
Compiled = Callable[[Sequence[Tensor]], Any]


class CompiledModule(nn.Module):
    """Has no state of its own: every attribute is read from and written to the user's module."""

    _module: nn.Module
    _reporter: Reporter
    _location: Location
    _cache: OrderedDict[Hashable, Compiled | Unsupported]

    def __init__(self, module: nn.Module, strict: bool) -> None:
        vars(self).update(
            _module=module,
            _reporter=Reporter(strict),
            _location=caller_location(),
            _cache=OrderedDict(),
        )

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

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            compiled, tensors = self._look_up(args, kwargs)
        except Unsupported as refusal:
            self._reporter.report(str(refusal), refusal.location or self._location)
        else:
            return compiled(tensors)
        return self._module.forward(*args, **kwargs)

    def _look_up(self, args: Any, kwargs: Any) -> tuple[Compiled, list[Tensor]]:
        module = self._module
        if not isinstance(module, fx.GraphModule):
            raise Unsupported(f"a {type(module).__name__}, which is no fx.GraphModule")
        leaves, layout = _torch.tree_flatten((args, kwargs))
        state, state_key = read_state(module)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)] + state
        described = [
            describe_tensor(leaf) if isinstance(leaf, Tensor) else describe_constant(leaf)
            for leaf in leaves
        ]
        key = layout, *described, state_key, _torch.ambient_modes()
        if (entry := self._cache.get(key)) is None:
            cause = "new types, attributes or modes" if self._cache else "first call"
            with logged(type(module).__name__, cause):
                call = _Call(module, leaves, layout)
                entry = self._cache[key] = call.compile(tensors, self._reporter, self._location)
            if len(self._cache) > CACHE_SIZE:
                self._cache.popitem(last=False)
        with contextlib.suppress(KeyError):  # Another thread may have dropped it.
            self._cache.move_to_end(key)
        if isinstance(entry, Unsupported):
            raise entry.with_traceback(None)
        return entry, tensors


def _is_computed(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | _torch.Symbolic)


def _identities(tree: Any) -> tuple[list[int], Any]:
    leaves, layout = _torch.tree_flatten(tree)
    return [id(leaf) for leaf in leaves], layout


class _Template:
    """A tree whose tensors and symbolic numbers can be replaced."""

    def __init__(self, leaves: Sequence[Any], layout: Any) -> None:
        self._layout = layout
        self._slots = [i for i, leaf in enumerate(leaves) if _is_computed(leaf)]
        self._leaves = [None if _is_computed(leaf) else leaf for leaf in leaves]
        describe_constant(self._leaves)  # Refuses an object that may hide tensors.

    def __len__(self) -> int:
        return len(self._slots)

    def fill(self, values: Sequence[Any]) -> Any:
        leaves = list(self._leaves)
        for slot, value in zip(self._slots, values, strict=True):
            leaves[slot] = value
        return _torch.tree_unflatten(leaves, self._layout)

    def take(self, tree: Any) -> list[Any]:
        leaves = _torch.tree_leaves(tree)
        return [leaves[slot] for slot in self._slots]


def _as_returned(tree: Any) -> Any:
    """FX holds immutable lists and dicts where the code that it generates builds plain ones."""
    if isinstance(tree, dict):
        return {key: _as_returned(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_as_returned(item) for item in tree]
    return tuple(map(_as_returned, tree)) if type(tree) is tuple else tree


class _Call:
    """A graph module and all of its arguments but the tensors, as a function of tensors."""

    def __init__(self, module: fx.GraphModule, leaves: Sequence[Any], layout: Any) -> None:
        self._module = module
        self._arguments = _Template(leaves, layout)
        self._results = _Template([], None)

    def compile(
        self, tensors: Sequence[Tensor], reporter: Reporter, location: Location
    ) -> Compiled | Unsupported:
        def program(runner: Runner) -> list[Any]:
            add_input = runner.recorder.add_input
            module, args, kwargs = self._bind([add_input("x", t, t) for t in tensors])
            before = _identities((args, kwargs))
            bound = inspect.signature(module.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            values = _torch.placeholder_values(module, list(bound.arguments.values()))
            result = module.graph.process_outputs(_as_returned(runner.run(module, *values)))
            if _identities((args, kwargs)) != before:
                raise Unsupported("a change to a list or dict that is an argument")
            self._results = _Template(*_torch.tree_flatten(result))
            return self._results.take(result)

        name = type(self._module).__name__
        job = Job(name, location, reporter, lambda *given: self._results.take(self._run(given)))
        try:
            function = compile_program(job, program, _torch.ShapeEnv(), trusts_functions=False)
        except Unsupported as refusal:
            failure = refusal
        else:
            results = self._results
            return lambda given: results.fill(function(*given))
        if isinstance(failure, RecordingError):
            self._raise_eager_error(tensors, failure.location or location)
        # The traceback would keep the example arguments alive in the cache.
        kept = Unsupported(*failure.args)
        kept.location = failure.location
        return kept

    def _bind(self, tensors: Sequence[Tensor]) -> tuple[fx.GraphModule, Any, Any]:
        count = len(self._arguments)
        args, kwargs = self._arguments.fill(tensors[:count])
        return with_tensors(self._module, iter(tensors[count:])), args, kwargs

    def _run(self, tensors: Sequence[Tensor]) -> Any:
        module, args, kwargs = self._bind(tensors)
        return module.forward(*args, **kwargs)

    def _raise_eager_error(self, tensors: Sequence[Tensor], location: Location) -> None:
        """Tells a mistake in the program from a limit of ours, by running it on copies."""

        def copied(tensor: Tensor) -> Tensor:
            twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            return twin if tensor.is_leaf else twin.clone()

        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        with torch.random.fork_rng(devices):
            try:
                self._run([copied(tensor) for tensor in tensors])
            except Exception as error:
                error.add_note(f"raised at {location.file}:{location.line}")
                raise
