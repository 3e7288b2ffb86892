"""State that changes between calls, or that a call changes: NumPy's, caches' and torch's own."""

import array
import collections
import functools
import sys
from inspect import signature

import numpy as np
import pytest
import torch
from support import fallbacks, source
from twins import assert_same, lenient

import torch_anf

X = torch.tensor([1.0, 2.0])


def test_numpy_reads_and_writes_files_on_every_call(tmp_path):
    path = str(tmp_path / "scale.npy")

    def f(x):
        scale = np.load(path)
        (scale + 1).tofile(path + ".raw")
        return x * float(scale)

    def scenario(build):
        g = build(f)
        for scale in (2.0, 3.0, 2.0):
            np.save(path, scale)
            yield g(X)
            yield np.fromfile(path + ".raw")[0]

    assert_same(scenario, lenient)


def out_by_keyword(total, x):
    np.add(total, 1, out=total)


def out_by_position(total, x):
    np.cumsum(np.ones(2), 0, None, total)


def adding_at(total, x):
    np.add.at(total, [0, 0], 1)


def caught_write(total, x):
    try:
        total[0] += 1
    except ValueError:
        return x


def tensor_of_a_slice(total, x):
    torch.from_numpy(total[1:]).add_(1)


def tensor_then_array(total, x):
    own = np.zeros(2)
    torch.as_tensor(own).add_(x)
    return x * own.sum()


def array_then_tensor(total, x):
    shared = torch.from_numpy(own := np.zeros(2))
    own += 1
    return x * shared


def out_on_one_path(total, x):
    own = np.ones(2)
    if x[0] > 1:
        np.multiply(own, 3, own)
    return x * own[0]


@pytest.mark.parametrize(
    "f",
    [
        *(out_by_keyword, out_by_position, adding_at, caught_write, tensor_of_a_slice),
        *(tensor_then_array, array_then_tensor, out_on_one_path),
    ],
)
def test_writes_to_arrays(f):
    def scenario(build):
        g, total = build(f), np.zeros(2)
        for x in (X, 2 * X, X):
            yield g(total, x)
            yield torch.tensor(total)

    assert_same(scenario, lenient)


def test_a_returned_view_of_an_array_is_a_view():
    total = np.zeros(2)
    assert np.shares_memory(lenient(lambda: total[1:])(), total)


def test_numpy_on_constants_compiles():
    def f(x):
        nodes, weights = np.polynomial.legendre.leggauss(2)
        weights *= np.linalg.norm(np.ones(4))
        return torch.from_numpy(nodes).mul_(x) @ torch.tensor(weights) * np.pi

    assert_same(lambda build: [build(f)(X)])


class Scale:
    value = 1.0

    def __float__(self):
        return self.value


@pytest.mark.parametrize(
    "make, change, read",
    [
        (lambda: bytearray(1), lambda b: b.append(3), lambda b: len(b) + b[-1]),
        (lambda: array.array("d", [1.0]), lambda a: a.insert(0, 3.0), lambda a: a[0]),
        (lambda: collections.deque([1.0]), lambda d: d.append(3.0), lambda d: float(np.mean(d))),
        (Scale, lambda s: setattr(s, "value", 3.0), lambda s: float(np.float64(s))),
        (Scale, lambda s: setattr(s, "value", 3.25), lambda s: len("{0.value}".format(s))),  # noqa: UP030, UP032
    ],
)
def test_objects_that_c_code_reads(make, change, read):
    def scenario(build):
        held = make()
        g = build(lambda x: x * read(held))
        yield g(X)
        change(held)
        yield g(X)

    assert_same(scenario, lenient)


def test_a_cache_may_be_cleared():
    def scenario(build):
        base = [1.0]
        table = functools.cache(lambda n: torch.full((n,), base[0]))
        g = build(lambda x: x * table(2))
        yield g(X)
        base[0] = 3.0
        yield g(X)
        table.cache_clear()
        yield g(X)

    assert_same(scenario)


def test_a_cache_keyed_by_a_tensor_keeps_its_old_result():
    def scenario(build):
        norm, x = functools.cache(lambda x: x.norm()), X.clone()
        g = build(lambda x: x / norm(x))
        yield g(x)
        yield g(x.mul_(2))

    assert_same(scenario, lenient)


@pytest.mark.parametrize(
    "owner, name", [(torch.backends.mkldnn, "enabled"), (torch.backends.cudnn, "benchmark")]
)
def test_a_setting_that_is_an_attribute(owner, name):
    def scenario(build):
        g = build(lambda x: x * getattr(owner, name))
        for value in (False, True):
            # Once torch's own test utilities are imported, a plain assignment is refused.
            with owner.flags(**{name: value}):
                yield g(X)

    assert_same(scenario)


def test_a_switch_of_a_library(monkeypatch):
    def scenario(build):
        g = build(lambda x: x * sys.dont_write_bytecode)
        for value in (False, True):
            monkeypatch.setattr(sys, "dont_write_bytecode", value)
            yield g(X)

    assert_same(scenario)


class Gain(torch.nn.Module):
    def forward(self, x):
        return x


def scaled(x, gain=1.0):
    return x * gain


GAIN, TANH = Gain(), torch.nn.Tanh()


@pytest.mark.parametrize(
    "f, owner, name, patch",
    [
        (lambda x: torch.relu(x), torch, "relu", torch.neg),
        (lambda x: TANH(x), torch.nn.Tanh, "forward", lambda self, x: 3 * x),
        (lambda x: GAIN(x), Gain, "__call__", lambda self, x: 3 * x),
        (lambda x: x if GAIN else -x, Gain, "__bool__", lambda self: False),
        (lambda x: x * signature(scaled).parameters["gain"].default, scaled, "__defaults__", (3,)),
    ],
)
def test_a_patch_between_two_calls_is_seen(f, owner, name, patch, monkeypatch):
    compiled = source(f)
    before = compiled(X)
    monkeypatch.setattr(owner, name, patch, raising=False)
    assert compiled(X).equal(f(X)) and not f(X).equal(before)


def test_a_cached_function_sees_earlier_writes():
    def scenario(build):
        options = {"gain": 1.0}
        gain = functools.cache(lambda: options["gain"])

        def f(x):
            options["gain"] = 5.0
            return x * gain()

        g = build(f)
        return [g(X), g(X)]

    assert_same(scenario, lenient)


def test_functional_call_follows_weights_that_are_tied_later():
    def scenario(build):
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        g = build(lambda x: torch.func.functional_call(net, {"0.weight": torch.eye(2)}, x))
        yield g(X)
        net[1].weight = net[0].weight
        yield g(X)

    assert_same(scenario)


def test_a_users_module_may_have_a_standard_name():
    wave = type(sys)("wave")
    wave.__file__, wave.speed = __file__, 1.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wave", wave)
        compiled = source(lambda x: x * wave.speed)
        compiled(X)
        wave.speed = 2.0
        assert compiled(X).equal(2 * X)


def test_inference_mode_inside_a_call():
    @torch.inference_mode()
    def decorated(x):
        return x * torch.is_inference_mode_enabled()

    def f(x):
        manager = torch.inference_mode()
        before = x * 2
        with manager:
            inside = x * torch.is_inference_mode_enabled()
        return before.requires_grad, inside, decorated(x), torch.is_inference_mode_enabled()

    assert_same(lambda build: build(f)(X.clone().requires_grad_()))


def test_enable_grad_makes_no_graph_in_inference_mode():
    def f(x):
        with torch.enable_grad():
            return (x * 2).requires_grad

    x = X.clone().requires_grad_()
    with torch.inference_mode():
        assert_same(lambda build: [build(f)(x)], lenient)


def test_two_arguments_may_become_one_object():
    def f(x, first, second, settings, others):
        first.append(1)
        settings["scale"] = 3.0
        return x * len(second) * others["scale"]

    def scenario(build):
        g, items, table = build(f), [], {"scale": 1.0}
        yield g(X, [], [], {"scale": 1.0}, {"scale": 1.0})
        yield g(X, items, items, {"scale": 1.0}, {"scale": 1.0})
        yield g(X, [], [0], {"scale": 1.0}, {"scale": 1.0})
        yield g(X, [], [0], table, table)

    assert_same(scenario)


def test_print_shows_an_object_as_it_was(capsys):
    class Steps:
        count = 0

        def __str__(self):
            return f"{self.count} steps"

    @source
    def f(x, steps):
        print(steps, x)
        steps.count += 1
        print(steps)

    f(torch.ones(1, requires_grad=True), Steps())
    assert capsys.readouterr().out == "0 steps tensor([1.], requires_grad=True)\n1 steps\n"


def test_an_int_that_outgrows_a_word_warns():
    def f(x, n):
        total = 1
        for i in range(1, n):
            total *= i
        return x * float(total)

    compiled = torch_anf.compile(f)
    assert fallbacks(lambda: compiled(X, 12)) == []
    (message,) = fallbacks(lambda: torch.testing.assert_close(compiled(X, 25), f(X, 25)))
    assert "64 bits" in message
