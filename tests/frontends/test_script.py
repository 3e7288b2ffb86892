"""Where TorchScript's types and statements are not Python's."""

import enum
import gc
import io
import math
import weakref
from typing import Any, NamedTuple

import pytest
import torch
from support import assert_parity, data, fallbacks, leaf, source
from torch import Tensor, nn

import torch_anf

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def test_dtype_is_an_int():
    @torch.jit.script
    def f(x: Tensor, other: torch.dtype):
        scale = torch.tensor([2.0], dtype=x.dtype) if x.dtype == torch.float64 else x.to(other)
        return x * scale * (3 if x.dtype == other else 5)

    makers = [lambda d=d: (leaf(3, dtype=d), torch.float32) for d in (torch.float64, torch.float32)]
    assert_parity(f, *makers, build=source, tolerance=1e-5)


def test_int_becomes_a_float_where_one_is_declared():
    @torch.jit.script
    def f(index: Tensor, step: float, steps: list[float], last: float | None, level: int):
        assert last is not None
        return index * step, index * steps[0], index * last, index * 2**level

    assert_parity(f, lambda: (torch.arange(3), 1, [2], 3, 4), build=source)


def test_no_grad_and_dict_get():
    @torch.jit.script
    def f(batch: dict[str, Tensor]):
        x = batch["x"]
        with torch.no_grad():
            centre = x.mean()
        shift = batch.get("shift")
        return (x * centre if shift is None else x + shift) * min(x.shape)

    makers = [lambda: {"x": leaf(3, 2)}, lambda: {"x": leaf(3, 2), "shift": data(2)}]
    assert_parity(f, *makers, build=source)


def same(a, b):
    """Types count too, and NaN equals itself."""
    return repr(a) == repr(b)


def arithmetic(a: float, b: float, i: int, j: int):
    floats = [a / b, a // b, a % b, i / j, a**2, float(2**j), round(a), min(a, b), max(a, i)]
    floats += [math.sqrt(a), math.log(a), math.exp(a * 1000), math.fmod(a, b), a * i - j]
    ints = [i // 2, i % -3, -i, abs(j), int(b), math.floor(b), i << 1]
    for k in range(i, j, 2):
        ints[0] += k
    return floats, ints, [a < i, i == b, not (i > j), math.isnan(a)]


NUMBERS = [(1.0, 0.1, 3, 0), (-2.5, 0.0, -7, 2), (0.0, -3.0, 0, -1), (math.nan, 2.0, 3, 9)]


@pytest.mark.parametrize("when", ["constants", "arguments", "data"])
def test_arithmetic_is_torchscripts(when):
    scripted = torch.jit.script(arithmetic)

    def from_data(x, n):
        return scripted(x[0].item(), x[1].item(), n[0].item(), n[1].item())

    compiled = source(from_data if when == "data" else scripted)
    for given in NUMBERS:
        if when == "data":
            got = compiled(torch.tensor(given[:2], dtype=torch.float64), torch.tensor(given[2:]))
        else:
            got = (source(scripted) if when == "constants" else compiled)(*given)
        want = scripted(*given)
        assert got[0] == pytest.approx(want[0], nan_ok=True) and same(got[1], want[1])
        assert same(got[2], [*map(bool, want[2])])  # In some builds of torch, isnan gives an int.
        assert {type(x) for x in got[0]} == {float}


def test_containers_are_copied_on_the_way_in_and_out():
    @torch.jit.script
    def grow(items: list[Tensor], same_items: list[Tensor], table: dict[str, list[int]]):
        items.append(items[0] * 2)
        items += [items[1].sin()]
        table["a"].append(len(same_items))
        table["b"] = [3, 1]
        table["b"].sort()
        return items, items, table.popitem(), table

    def f(x):
        items, table = [x], {"a": [1]}
        first, second, popped, rest = grow(items, items, table)
        first.pop()
        return items, table, first, second, popped, rest

    x = torch.ones(2)
    assert same(source(f)(x), f(x))
    items = [x]
    source(grow)(items, items, {"a": []})
    assert len(items) == 1


class Phase(NamedTuple):
    q: Tensor
    p: Tensor
    dt: float = 0.5


def test_named_tuples_keep_their_fields():
    @torch.jit.script
    def drift(state: Phase) -> list[Phase | None]:
        return [Phase(state.q + state.dt * state.p, state.p), None]

    def f(q, p):
        moved = drift(Phase(q, p, 2))[0]
        return moved.q * moved.dt, moved

    assert_parity(f, lambda: (leaf(2), leaf(2)), build=source)
    assert source(f)(leaf(2), leaf(2))[1]._fields == ("q", "p", "dt")


def test_tolist_and_tensor():
    @torch.jit.script
    def f(x: Tensor, counts: Tensor):
        sizes: list[int] = counts.tolist()
        rows: list[list[float]] = x.view(1, -1).tolist()
        nothing: list[int] = []
        sums = torch.stack([part.sum() for part in x.split(sizes)])
        made = torch.tensor(sizes), torch.tensor(rows), torch.tensor(nothing), torch.tensor(0.1)
        return sums, made, torch.as_tensor(x, dtype=torch.float32), torch.as_tensor([0.1])

    makers = [lambda n=n: (leaf(5), torch.tensor([n, 5 - n])) for n in (2, 4)]
    assert_parity(f, *makers, build=source, tolerance=1e-6)
    with pytest.raises(RuntimeError, match="annotation"):
        torch_anf.compile(f)(leaf(5), torch.tensor([2.0, 3.0]))


def test_loops_that_leave_early_stay_staged():
    @torch.jit.script
    def f(x: Tensor, n: int):
        for i in range(n):
            if x.sum() > 30:
                return x * i
            if i % 3 == 1:
                continue
            x = x * 1.1 + 0.1
            if x.min() > 9:
                break
        return x

    makers = [lambda n=n, k=k: (leaf(k).abs(), n) for n, k in ((90, 2), (90, 9), (5, 2), (0, 2))]
    assert_parity(f, *makers, build=source)


class Counter(nn.Module):
    history: list[int]
    start: Phase

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.last = 0, [], torch.zeros(2)
        self.start = Phase(torch.ones(2), torch.ones(2))

    def forward(self, x: Tensor):
        self.calls += 1
        if x.sum() > 0:
            self.last = self.last + x.detach()
        return x * self.calls + self.last + self.start.q

    @torch.jit.export
    def note(self, x: Tensor):
        self.history.append(x.size(0))
        return x * len(self.history)


def test_a_module_writes_its_attributes():
    def twice(module, x):
        return module(x) * module.calls + module(-x)

    plain, scripted = (torch.jit.script(Counter()) for _ in range(2))
    compiled = source(twice)
    for _ in range(3):
        x = torch.randn(2)
        torch.testing.assert_close(compiled(scripted, x), twice(plain, x))
    assert scripted.calls == 6 and torch.equal(scripted.last, plain.last)


def test_a_change_to_a_modules_list_is_left_to_torchscript():
    scripted = torch.jit.script(Counter())
    note = torch_anf.compile(scripted.note)
    assert "scripted module holds" in fallbacks(lambda: note(torch.ones(2)))[0]
    assert note(torch.ones(1)) == 2 and scripted.history == [2, 1]


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


@torch.jit.ignore
def in_python(x: Tensor, scales: list[float]) -> Tensor:
    return x * scales.pop()


def test_classes_enums_unions_and_python_functions():
    @torch.jit.script
    class Total:
        def __init__(self, first: Tensor):
            self.value = first

        def add(self, x: Tensor):
            self.value = self.value + x

    @torch.jit.script
    def f(x: Tensor, mode: Mode, extra: int | list[Tensor], anything: Any):
        total, scales = Total(x), [2.0]
        if isinstance(extra, int):
            total.add(x * extra)
        else:
            total.add(extra[0])
        if isinstance(anything, Tensor):
            total.add(anything)
        y = in_python(total.value, scales) * len(scales) * mode.value
        return y.sum() if mode == Mode.SUM else y.mean()

    makers = lambda: (leaf(2), Mode.SUM, 3, None), lambda: (leaf(2), Mode.MEAN, [leaf(2)], leaf(2))
    assert_parity(f, *makers, build=source)


def test_text_is_written_as_torchscript_writes_it(capsys):
    @torch.jit.script
    def f(x: Tensor, name: str):
        print(name.upper(), 1.0, [name], x.sum(), x.sum().item())
        if x.sum() > 5:
            raise ValueError("too large: {} of {}".format(x.sum().item(), x.shape))  # noqa: UP032
        return x, name.split("-")[1] + str(0.5) + "%d" % 3  # noqa: UP031

    x, compiled = torch.ones(2), source(f)
    want, printed = f(x, "a-b"), capsys.readouterr().out
    assert same(compiled(x, "a-b"), want) and capsys.readouterr().out == printed
    with pytest.raises(torch.jit.Error, match=r"ValueError: too large: 6\. of \[2\]"):
        compiled(3 * x, "a-b")


def test_what_is_not_known_costs_nothing_on_a_path_that_is_not_taken():
    @torch.jit.script
    def f(x: Tensor, in_parallel: bool):
        return torch.jit.wait(torch.jit.fork(torch.sin, x)) if in_parallel else x.cos()

    assert_parity(f, lambda: (leaf(2), False), build=source)
    with pytest.raises(torch_anf.UnsupportedError, match=r"test_script.py:\d+.*prim::fork"):
        source(lambda x: f(x, True) * 2)(leaf(2))


def test_a_tensor_with_a_gradient_is_no_number():
    @torch.jit.script
    def f(x: Tensor, fill: Tensor):
        return x + torch.full([2], fill)

    assert_parity(f, lambda: (leaf(2), data()), build=source, tolerance=1e-6)
    with pytest.raises(RuntimeError, match="requires grad"):
        torch_anf.compile(f)(leaf(2), leaf())


@pytest.mark.parametrize("form", ["traced", "loaded", "frozen"])
def test_other_forms_follow_the_sizes(form):
    class Net(nn.Linear):
        def forward(self, x):
            y = super().forward(x).view(x.size(0) * 2, -1) * 2.5
            return nn.functional.interpolate(y[None], scale_factor=2.0) / x.size(0)

    module = torch.jit.trace(Net(3, 4).double().eval(), data(2, 3))
    if form == "loaded":
        torch.jit.save(module, file := io.BytesIO())
        module = torch.jit.load(io.BytesIO(file.getvalue()))
    module = torch.jit.freeze(module) if form == "frozen" else module
    assert_parity(module, *(lambda n=n: leaf(n, 3) for n in (2, 3, 5)), build=source)


def test_a_scripted_module_is_freed():
    module = torch.jit.script(nn.Linear(4, 4))
    source(module)(torch.ones(4))
    references = weakref.ref(module), weakref.ref(module.weight)
    del module
    gc.collect()
    assert [reference() for reference in references] == [None, None]
