"""vmap while recording. The mapped function runs once, on fakes of one sample.

The IR's `sample_of` and `batch_of` mark where it begins and ends, and C++ batches the rest.
Misuse raises a plain error here, so that PyTorch makes the call and raises its own.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.enclosures import Enclosure
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import Operator, operator_named, tensors_in, type_of
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import CONTROL, Trace, Value, is_own, values_in

# The draws that take sizes, each with the one that takes a tensor of those sizes first.
_LIKE = {
    "rand": "rand_like",
    "randn": "randn_like",
    "randint": "randint_like",
    "randint.low": "randint_like.low_dtype",
}
# These read nothing of their first operand but its type.
_BLIND = {
    *_LIKE.values(),
    *("bernoulli.p", "bernoulli_.float", "cauchy_", "exponential_", "geometric_", "log_normal_"),
    *("normal_", "random_", "random_.from", "random_.to", "uniform_"),
}
_SWITCHES = ("dropout_p", "train", "training")  # Nothing is drawn if one of these is off.


@dataclass(eq=False)
class _Level:
    number: int
    size: Any
    randomness: str
    enclosure: Enclosure
    samples: list[Tensor] = field(default_factory=list)
    results: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each with its batch.
    # The storages whose contents may differ between samples, as far as the calls have been read.
    varying: set[int] = field(default_factory=set)
    varying_values: set[Value] = field(default_factory=set)
    calls_read: int = 0


class Batches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._levels: list[_Level] = []
        self._numbers = itertools.count()

    @property
    def is_open(self) -> bool:
        return bool(self._levels)

    def enter(self, size: Any, randomness: str) -> int:
        if randomness not in ("error", "different", "same"):
            raise ValueError("vmap has no such randomness")
        enclosure = Enclosure(self._recorder, "vmap")
        self._levels.append(_Level(next(self._numbers), size, randomness, enclosure))
        self._recorder.sample_draw = self._draw
        return len(self._levels)

    def exit(self) -> int:
        level = self._levels.pop()
        if not self._levels:
            self._recorder.sample_draw = None
        level.enclosure.close()
        return len(self._levels) + 1

    def hides_flag_of(self, tensor: Tensor) -> bool:
        """Whether eager's requires_grad may be false, as a batch's is, and the fake's true."""
        return tensor.requires_grad and any(
            level.enclosure.trace is not self._recorder.trace or self._varies(level, tensor)
            for level in self._levels
        )

    def _mark(self, op: str, level: _Level, tensor: Tensor, result: Tensor) -> Value:
        recorder = self._recorder
        operands = [recorder.operand(tensor), recorder.operand(level.size), level.number]
        return recorder.emit(op, operands, type_of(result))

    def sample(self, tensor: Tensor, dim: int, *_: Any) -> Tensor:
        """Stands for any one slice along `dim`."""
        recorder, level = self._recorder, self._levels[-1]
        if tensor.shape[dim] != level.size:
            raise ValueError("vmap was given batches of unequal sizes")
        with torch.enable_grad():
            batch = tensor.movedim(dim, 0) if dim % tensor.dim() else recorder.faked(tensor)
            with recorder.paused():
                sample = batch.select(0, 0)
        recorder.bind(sample, value := self._mark("sample_of", level, batch, sample))
        level.enclosure.forbid_writes(sample)
        level.samples.append(sample)
        level.varying_values.add(value)
        return sample

    def batch(self, tensor: Tensor, dim: int | None) -> Tensor:
        """Every sample's value of the tensor, stacked along `dim`."""
        recorder, level = self._recorder, self._levels[-1]
        varies = self._varies(level, tensor)
        if dim is None:
            if varies:
                raise ValueError("vmap's out_dims is None for a result that varies")
            return tensor
        batch = self._stacked(level, tensor) if varies else tensor.expand(level.size, *tensor.shape)
        return batch.movedim(0, dim) if dim else recorder.faked(batch)

    def _stacked(self, level: _Level, tensor: Tensor) -> Tensor:
        recorder = self._recorder
        if not torch.is_grad_enabled():
            tensor = recorder.without_history(tensor)
        with recorder.paused():
            batch = tensor.expand(level.size, *tensor.shape)
            batch = batch.clone(memory_format=torch.contiguous_format)
        recorder.bind(batch, self._mark("batch_of", level, tensor, batch))
        storage = _compat.storage_id(tensor)
        is_view = any(_compat.storage_id(x) == storage for x in level.samples)
        # In eager these share their memory, which the functionaliser cannot see through the marks.
        twins = [twin for result, twin in level.results if _compat.storage_id(result) == storage]
        for x in [batch, tensor, *twins] if is_view or twins else ():
            construct = "a write to a view that vmap has returned"
            recorder.freeze(recorder.operand(x), recorder.write_count, construct)
        level.results.append((tensor, batch))
        return batch

    def _varies(self, level: _Level, tensor: Tensor) -> bool:
        """Whether eager would hold it as a batch. After a branch or loop, whether it may be one."""
        calls = level.enclosure.calls()
        for call in calls[level.calls_read :]:
            self._follow(level, call)
        level.calls_read = len(calls)
        return self._may_vary(level, self._recorder.operand(self._recorder.faked(tensor)))

    def _may_vary(self, level: _Level, value: Value) -> bool:
        return value in level.varying_values or self._recorder.storage_of(value) in level.varying

    def _follow(self, level: _Level, call: Value) -> None:
        bodies = [x for x in call.args if isinstance(x, Trace)] if call.op in CONTROL else []
        read = [*values_in(call.args), *(x for body in bodies for x in body.free_values())]
        is_own_batch = call.op == "batch_of" and call.args[2] == level.number
        if is_own_batch or call.op == "size" or not any(self._may_vary(level, x) for x in read):
            return
        level.varying_values.add(call)
        inside = [x for body in bodies for trace in body.all_traces() for x in trace.calls]
        for writer in (x for x in [call, *inside] if not is_own(x.op)):
            written = [writer.args[i] for i in operator_named(writer.op).written]
            for target in values_in(written):
                if writer is call and not self._may_vary(level, target):
                    raise RuntimeError("vmap cannot write each sample's values to a shared tensor")
                if (storage := self._recorder.storage_of(target)) is not None:
                    level.varying.add(storage)

    # Draws

    def _draw(self, op: Operator, args: Sequence[Any]) -> Any:
        """Records a random operator, so that it draws once for all samples or once for each."""
        recorder = self._recorder
        named = {argument.name: argument.default_value for argument in op.arguments}
        named.update(zip(named, args))
        if any(named.get(name) in (0, False) for name in _SWITCHES):
            return recorder.call_plainly(op, args)
        if any(level.randomness == "error" for level in self._levels):
            raise RuntimeError("vmap was told that its function draws nothing")
        differing = [level for level in self._levels if level.randomness == "different"]
        if any(
            x not in differing and x.enclosure.trace is not recorder.trace for x in self._levels
        ):
            raise Unsupported("a draw that samples share, in a branch or loop")
        if op.name in _LIKE and differing:
            return self._draw(*self._like_a_blank(op, args))
        if not differing and not tensors_in(args):
            return recorder.call_plainly(op, args)
        if op.is_custom or not isinstance(args[0], Tensor) or op.written not in ([], [0]):
            raise Unsupported(f"the random operator {op.name} under vmap")
        source = target = args[0]
        known = (level for level in differing if level.enclosure.trace is recorder.trace)
        if op.written and not all(self._varies(level, target) for level in known):
            raise RuntimeError("vmap cannot draw each sample's values into a shared tensor")
        if len(differing) < len(self._levels):
            if op.name not in _BLIND:
                raise Unsupported(f"the random operator {op.name}, with draws that samples share")
            layout = [list(target.shape), list(target.stride()), target.dtype, None, target.device]
            source = recorder.call(operator_named("empty_strided"), layout)
        drawn = recorder.call_plainly(op, [self._apart(source, differing), *args[1:]])
        return recorder.call(operator_named("copy_"), [target, drawn]) if op.written else drawn

    def _like_a_blank(self, op: Operator, args: Sequence[Any]) -> tuple[Operator, list[Any]]:
        at = next(i for i, argument in enumerate(op.arguments) if argument.name == "size")
        with self._recorder.paused():
            result = op(*args)
        options = [result.dtype, None, result.device]
        blank = self._recorder.call(operator_named("empty.memory_format"), [args[at], *options])
        return operator_named(_LIKE[op.name]), [blank, *args[:at]]

    def _apart(self, tensor: Tensor, levels: list[_Level]) -> Tensor:
        """A copy of the tensor for each sample of these levels."""
        recorder = self._recorder
        value = recorder.operand(tensor)
        for level in levels:
            value = recorder.emit("after", [value, recorder.operand(level.samples[0])])
        with recorder.paused(), _compat.autograd_dispatch():
            copy = tensor.clone()
        recorder.bind(copy, recorder.emit("clone", [value], type_of(copy)))
        return copy
