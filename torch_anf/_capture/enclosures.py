"""The calls that one vmap or jvp encloses, and what they may not do."""

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.recorder import Recorder
from torch_anf._capture.trace import Value


class Enclosure:
    def __init__(self, recorder: Recorder, transform: str) -> None:
        self._recorder = recorder
        self._transform = transform
        self.trace = recorder.trace
        self._start = len(recorder.trace.calls)
        self._fixed: list[tuple[Tensor, int]] = []  # Each with the count of writes before it.
        recorder.open_transforms.append(transform)

    def calls(self) -> list[Value]:
        return self.trace.calls[self._start :]

    def require_own_trace(self) -> None:
        if self._recorder.trace is not self.trace:
            raise Unsupported(f"a branch or loop that holds only part of a {self._transform}")

    def forbid_writes(self, tensor: Tensor) -> None:
        """A mark in the IR stands for the tensor as it is now, and would not follow a write."""
        self._fixed.append((tensor, self._recorder.write_count))

    def close(self) -> None:
        recorder = self._recorder
        self.require_own_trace()
        if recorder.open_transforms.pop() != self._transform:
            raise Unsupported("transforms that end in another order than they began")
        if any(call.step for call in self.calls()):
            raise Unsupported(f"work that PyTorch's engine must see, under {self._transform}")
        for tensor, count in self._fixed:
            if _compat.storage_id(tensor) in recorder.written_since(count):
                raise Unsupported(f"a write to an argument of {self._transform}")
