"""The state of one recording, and the operations that any part of the interpreter may ask for.

Any of Python's constructs may lead to another: an attribute to a call, and a call to an attribute.
So parts reach each other through the abstract methods here, and import only what lies below them.
machine.py adds the parts that have state of their own, and interpreter.py supplies the methods.
"""

import ast
import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._capture.interpreter import Runner
from torch_anf._capture.trace import Value
from torch_anf._frontends.source.heap import Heap
from torch_anf._frontends.source.identity import JoiningRecorder
from torch_anf._frontends.source.layouts import Layouts
from torch_anf._frontends.source.values import (
    Diverges,
    Intrinsic,
    Number,
    Raised,
    Restart,
    Site,
    StagingHints,
)

# Takes the run's results and the objects that the reader fetched.
Maker = Callable[[Sequence[Any], Sequence[Any]], Any]

_BITS = 62  # That a run-time int can hold.
_OURS = (Raised, Restart, Diverges, Unsupported, RecursionError)


@dataclass
class Exit:
    """A way out of a run: the user's exception or, without one, a wrong assumption."""

    location: Location
    error: Maker | None = None
    construct: str = ""  # If another recording would assume the same: what Python must run.


@dataclass
class Activation:
    """A call of a Python function that is under way."""

    function: Any
    arguments: list[Any]
    regions: int
    recursion: Any = None  # A staging.Recursion, if the call is staged.


@dataclass
class CodeTable:
    """The codes of one recording. Equal functions share one. See callees.py."""

    codes: dict[Hashable, Any] = field(default_factory=dict)
    # The calls that are being recorded as recursions, innermost last, by the codes that they take.
    open_calls: list[tuple[frozenset[Any], Any]] = field(default_factory=list)


class State(ABC):
    def __init__(self, name: str, location: Location, hints: StagingHints) -> None:
        self.hints = hints
        self.heap = Heap(hints)
        self.shapes = _compat.OwnShapes()
        self.recorder = JoiningRecorder(name, location, self.heap.clock)
        self.layouts = Layouts(self.recorder, hints, self.static)
        self.runner = Runner(self.recorder, trusts_functions=False)
        self.runner.gradients.decide = self._decide_together
        self.hidden_settings = _compat.hidden_settings()
        self.data_reads: dict[int, Location] = {}  # By storage: where `.data` was last taken.
        # The storages with a view at a run-time index, whose fake has the offset of index 0.
        self.indexed_storages: set[int] = set()
        self.questions: dict[Hashable, Callable[[Any], Any]] = {}  # See settings.py.
        self.inference_modes: list[bool] = []  # The grad mode from before each that is open.
        self.regions: list[Site] = []
        self.activations: list[Activation] = []
        self.exits: list[Exit] = []
        self.wanted_slots: list[int] = []
        # For each result that may be an input, the places of those inputs among the wanted.
        self.candidates: list[range] = []
        self.effects: list[tuple[Any, ...]] = self.heap.born([])  # Carried out after a run.
        self.has_effects = False  # Those or writes to outside objects. Known at the end.
        self.context: dict[Any, Any] = self.heap.born({})  # What context variables were set to.
        self.handling: list[BaseException] = []
        self.handlers: list[Location] = []  # The `try` statements that operators ran inside.
        self.open_handlers = 0
        self.tried: list[Value] = []  # The calls that a handler surrounds.
        self.has_numpy_floats = False  # Among run-time numbers. They give inf where Python raises.
        self.is_raising = False  # While a `raise` statement is being evaluated.
        self.shown: list[tuple[Tensor, int]] = []  # In a text, with the count of writes by then.
        self.generators: dict[int, torch.Generator] = {}  # Those that torch has been given.
        self.folded: list[Value] = []  # Tensors whose values the recording relies on.
        self.decisions = 0
        self.torch_calls = 0
        # Whether to go on after an error in a function's statement. Only `explain` does.
        self.passes_over: Callable[[Exception, Any, ast.stmt], bool] = lambda *_: False
        self.callees = CodeTable()

    def callable(self, function: Any) -> Any:
        """A form that Python's own functions can call back."""
        return None if function is None else Intrinsic(functools.partial(self.call, function))

    def _decide_together(self, flags: list[Value]) -> list[bool]:
        """As the bits of one int, since each decision runs the program so far."""
        answers = []
        for start in range(0, len(flags), _BITS):
            word: Any = 0
            for flag in reversed(part := flags[start : start + _BITS]):
                doubled = self.recorder.emit("num.mul", [word, 2], int)
                word = self.recorder.emit("num.add", [doubled, flag], int)
            bits = self.static(Number(word, int))
            answers += [bool(bits >> i & 1) for i in range(len(part))]
        return answers

    def is_outer_size(self, size: Any) -> bool:
        return not isinstance(size, torch.SymInt) or bool(size.node.has_hint())

    def check_repeatable(self) -> None:
        """To learn a value, or after assuming a wrong one, the program so far is run again."""
        if op := self.recorder.effect:
            raise Unsupported(
                f"code whose form depends on a run-time value, after the effect of {op}"
            )

    def attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls it on the arguments as they are. Its errors are the program's own."""
        try:
            return function(*args, **kwargs)
        except _OURS:
            raise
        except Exception as error:
            if _compat.is_undecidable(error):
                raise Unsupported(
                    "a choice that depends on a size known only at run time"
                ) from None
            error.__context__ = None
            raise Raised(error) from None

    def record(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any, is_step: bool = True
    ) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        required_grad = first is not None and first.requires_grad
        self.runner.follow_symbols()
        try:
            with self.recorder.step() if is_step else contextlib.nullcontext():
                result = self.layouts.call(function, args, kwargs, self.open_handlers > 0)
        except _OURS:
            raise
        except Exception as error:
            raise RecordingError.of(error) from error
        if first is not None and first.requires_grad != required_grad:
            self.recorder.follow_requires_grad(first)
        return self.heap.born(result) if type(result) is list else result

    @abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls any callable of the program's."""

    @abstractmethod
    def attribute(self, thing: Any, name: str, *default: Any) -> Any:
        """`getattr`."""

    @abstractmethod
    def iterate(self, thing: Any) -> Iterator[Any]:
        """`iter`."""

    @abstractmethod
    def is_stand_in(self, value: Any) -> bool:
        """Whether it is one of our objects, in the place of one of Python's."""

    @abstractmethod
    def static(self, number: Any, lightly: bool = False) -> Any:
        """A number's value. `lightly` assumes this value alone, and not what it is made from."""

    @abstractmethod
    def exit_unless(self, condition: Any, error: BaseException | None = None) -> None:
        """Emits a check. Without an error, a run that fails it has assumed wrongly."""

    @abstractmethod
    def require(self, condition: Any, error: BaseException) -> None:
        """Raises the error unless the condition holds: now if that is known, or else in a run."""

    @abstractmethod
    def check_joins(self, results: Sequence[Tensor] = ()) -> None:
        """Restarts if the program could tell that a join has made a new tensor."""

    @abstractmethod
    def convert(self, value: Any, leaf: Callable[[Any], Any], keeps_text: bool = False) -> Any:
        """The value with its containers read, and `leaf` applied to everything inside."""

    @abstractmethod
    def fixed(self, value: Any, is_compared: bool = False) -> Any:
        """The value as plain Python, which it is then assumed to be on every call.

        Python's own code could read anything from an object, unguarded. So it is given only the
        kinds that hold nothing that changes, unless all that it will do is compare or hash them.
        """

    @abstractmethod
    def sizes(self, items: Any) -> tuple[Any, ...]:
        """The items of a torch.Size, which holds symbols as well as ints."""

    @abstractmethod
    def key(self, value: Any) -> Any:
        """As `fixed`, for a dict or a set, where a tensor counts by its identity."""

    @abstractmethod
    def for_torch(self, item: Any) -> Any:
        """What a torch function takes in the place of one of our values."""

    @abstractmethod
    def run_torch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records the operators that a torch function calls."""

    @abstractmethod
    def run_python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `attempt`, for what may make a container or an iterator."""
