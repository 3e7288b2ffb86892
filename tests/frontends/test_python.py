"""The rest of Python in the source front end: objects, effects, and what falls back."""

import contextlib
import dataclasses
import functools
import itertools
import random

import pytest
import torch
from support import assert_parity, data, fallbacks, leaf, source
from torch import Tensor, nn
from torch.testing import assert_close

import torch_anf


@dataclasses.dataclass(frozen=True)
class Dual:
    value: Tensor
    scale: float = 2.0

    def __add__(self, other):
        return dataclasses.replace(self, value=self.value + other.value)

    @property
    def scaled(self):
        return self.value * self.scale


class Base:
    def __init__(self, x):
        self.x = x

    def get(self):
        return self.x.sin()

    @classmethod
    def of(cls, x):
        return cls(x * 2)


class Derived(Base):
    def get(self):
        return super().get() * self.x


def windows(x):
    for i in range(len(x) - 1):
        yield x[i] * x[i + 1]


@contextlib.contextmanager
def frozen():
    with torch.no_grad():
        yield 3


def objects(x):
    return (Dual(x) + Dual(x.cos(), 1.0)).scaled + Derived.of(x).get()


def generators(x):
    with frozen() as k:
        norm = x.norm()
    return functools.reduce(torch.add, itertools.chain(windows(x), map(torch.exp, x))) * k / norm


def handlers(x):
    table = {"a": x}
    try:
        y = table["b"]
    except KeyError:
        y = table.setdefault("b", x * x)
    finally:
        x = x + 1
    return x * y * table["b"]


def builtins(x):
    parts = sorted({"b": x.sin(), "a": x}.items(), key=lambda pair: pair[0])
    largest = max(x[0], x[1], x[2])
    return parts[0][1] * largest * any(v > 0 for v in x) + divmod(7, len(parts))[1]


def functional(x):
    weights = {"weight": torch.outer(x, x)}
    return torch.func.functional_call(LAYER, weights, (x,)) + LAYER(x)


LAYER = nn.Linear(3, 3).double()


@pytest.mark.parametrize("fn", [objects, generators, handlers, builtins, functional])
def test_program(fn):
    assert_parity(fn, lambda: leaf(3), lambda: -leaf(3).abs(), lambda: leaf(3), build=source)


def test_attributes_lists_and_cells_outside_are_written_on_every_call():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.log = 0, []

        def forward(self, x):
            nonlocal last
            while x.sum() > 1:
                x, self.calls = x / 2, self.calls + 1
            self.log.append(last := x.sum().item())
            return x

    net, last = Counter(), None
    compiled = source(net)
    for scale in (8.0, 0.5, 3.0):
        compiled(torch.tensor([scale]))
    assert (net.calls, net.log, last) == (5, [1.0, 0.5, 0.75], 0.75)


def test_print_shows_the_values_of_its_moment(capsys):
    @source
    def f(x):
        y = x + 1
        print(f"sum {y.sum():.0f}", y.tolist())
        return y.mul_(2)

    f(torch.ones(2)), f(torch.zeros(2))
    assert capsys.readouterr().out == "sum 4 [2.0, 2.0]\nsum 2 [1.0, 1.0]\n"


def test_operator_that_raises_inside_try_reaches_the_handler():
    def f(a):
        try:
            return torch.linalg.cholesky(a)
        except RuntimeError:
            return -a

    compiled, good = torch_anf.compile(f), torch.eye(2)
    assert_close(compiled(good), good)
    (message,) = fallbacks(lambda: assert_close(compiled(-good), good))
    assert "try" in message


def test_pythons_own_randomness_is_never_frozen():
    def f(x):
        return x * random.random()

    compiled, x, seen = torch_anf.compile(f), torch.ones(()), []
    (message,) = fallbacks(lambda: seen.extend(compiled(x).item() for _ in range(2)))
    assert "random" in message and seen[0] != seen[1]


def test_whether_two_arguments_are_one_is_guarded():
    compiled, x = source(lambda a, b: a * 2 if a is b else a - b), data(3)
    assert_close([compiled(x, x + 1), compiled(x, x), compiled(x, x * 0)], [x * 0 - 1, x * 2, x])


def test_mistake_raises_eagers_error_with_the_line():
    with pytest.raises(RuntimeError, match="size") as error:
        source(lambda x: x + torch.ones(4))(data(3))
    assert __file__ in error.value.__notes__[0]


def test_code_that_keeps_recompiling_falls_back():
    compiled, x = torch_anf.compile(lambda x, name: x * len(name)), data(2)
    (message,) = fallbacks(lambda: [assert_close(compiled(x, "a" * n), x * n) for n in range(70)])
    assert "64 times" in message


def scripted_features(xs: list[Tensor], w: Tensor, limit: float = 5.0) -> tuple[Tensor, Tensor]:
    kept: list[Tensor] = []
    for i, x in enumerate(xs):
        if float(x.sum()) > limit:
            break
        kept.append(x * w[i])
    if len(kept) == 0:
        return w, w * 2
    return torch.stack(kept).sum(0), w.cos()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_torchscript_lists_defaults_and_early_exits():
    makers = [lambda k=k: ([leaf(3) + k, leaf(3), leaf(3) + 9], leaf(3)) for k in (-3, 9)]
    assert_parity(scripted_features, *makers, build=lambda f: source(torch.jit.script(f)))


def test_explain_escapes_names_and_changes_nothing():
    def f(x, counter):
        counter.add_(1)
        return x.sin() if x.sum() > 0 else x * counter

    f.__name__ = 'a"b'
    report = torch_anf.explain(f, leaf(3), counter := torch.zeros(()))
    assert counter == 0 and 'label="a\\"b"' in report.to_dot("imported")
    assert "style=dashed" in report.to_dot("imported") and "1 node," in str(report)


def test_a_module_can_be_made_inside_once_dynamo_has_run():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert_parity(lambda x: torch.nn.Softplus()(x), lambda: leaf(3), build=source)


def test_the_ir_shows_the_users_names():
    layer = torch.nn.Linear(2, 2)

    def scaled(points, größe, mul):
        return layer(points) * größe * mul

    report = torch_anf.explain(scaled, torch.ones(2), torch.ones(2), torch.ones(2))
    for name in ("points", "weight", "bias"):
        assert name in report.stages["imported"].partition("\n")[0]
    assert "größe" in report.to_dot("imported")
