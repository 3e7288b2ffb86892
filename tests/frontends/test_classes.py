"""Subclasses of tuple and partial, cached properties, and modules that a call builds or copies."""

import copy
import functools
from collections import OrderedDict, namedtuple

import pytest
import torch
from support import assert_parity, leaf, source
from torch import nn
from torch.func import functional_call
from twins import assert_same, lenient, recordings

import torch_anf


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()


class Degree(tuple):
    def __new__(cls, order, parity=1):
        return super().__new__(cls, (order, parity))

    @property
    def width(self):
        return 2 * self[0] + 1

    def __len__(self):
        raise NotImplementedError

    def __mul__(self, other):
        return Degree(self[0] + other[0], self[1] * other[1])


class Backwards(tuple):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Tagged(tuple):
    pass


def test_tuple_subclass_keeps_its_methods():
    held, order = Degree(1, -1), Backwards((2.0, 3.0))

    def f(x):
        both = held * Degree(2)
        first, second = order
        return x * both.width * both[1] + first - second * (both == (3, -1)) + len(Tagged([x, x]))

    assert_parity(f, lambda: leaf(3), build=source)


def test_tuple_subclass_from_outside_is_read_afresh():
    def scenario(build):
        box = [Tagged((1, 2))]
        box[0].scale = 2.0

        @build
        def f(x):
            box[0].calls = getattr(box[0], "calls", 0) + 1
            return x * box[0].scale + sum(box[0])

        yield f(torch.ones(2))
        box[0].scale = 5.0
        yield from (f(torch.ones(2)), box[0].calls)
        box[0] = Tagged((1, 2, 3))
        box[0].scale = 5.0
        yield from (f(torch.ones(2)), box[0].calls)

    assert_same(scenario)


def test_tuple_subclass_as_a_result_keeps_its_items_and_attributes():
    def scenario(build):
        def f(x):
            tagged = Tagged([x + 1])
            tagged.extra = x * 3
            return tagged, Backwards([x, x * 2]), Degree(2)

        compiled = build(f)
        results = [compiled(torch.full((2,), value)) for value in (1.0, 2.0)]
        for tagged, backwards, degree in results:
            yield from (type(tagged) is Tagged, tagged[0], tagged.extra, *backwards, degree.width)

    assert_same(scenario, lenient)


def test_named_tuple_subclass_runs_its_init():
    class Span(namedtuple("Span", "low high")):
        def __init__(self, low, high):
            self.width = high - low

    assert_parity(lambda x: Span(x, x * x).width, lambda: leaf(3), build=source)


class Doubled(functools.partial):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


class Named(functools.partial):
    name = "plain"


def affine(x, scale, shift=0.0):
    return x * scale + shift


def test_partial_subclass_made_inside():
    def f(x):
        inner = Named(lambda a, b: a * b.sin(), x)
        outer = Doubled(affine, scale=inner(x))
        outer.keywords["shift"] = 3.0
        return outer(x) + inner.func(x, x) + len(inner.args)

    assert_parity(f, lambda: leaf(3), build=source)


def test_partial_from_outside_is_read_afresh():
    def scenario(build):
        held = Doubled(affine, scale=2.0)
        plain = functools.partial(affine, scale=2.0)
        f = build(lambda x: held(x) + functools.partial(plain, shift=1.0)(x))
        for scale in (2.0, 3.0, 4.0):
            held.keywords["scale"], plain.keywords["scale"] = scale, -scale / 2
            yield f(torch.ones(2))

    assert_same(scenario)


class Grid:
    def __init__(self, points):
        self.points, self.builds = points, 0

    @functools.cached_property
    def weights(self):
        self.builds += 1
        return self.points.cos()


def test_cached_property_is_computed_once_and_stored():
    def scenario(build):
        grid = Grid(torch.arange(3.0))
        f = build(lambda x: x * grid.weights + grid.weights * Grid(x).weights)
        yield from (f(torch.ones(3)), grid.builds, grid.weights)
        grid.points = grid.points + 1
        yield from (f(torch.ones(3)), grid.builds)
        del grid.weights
        yield from (f(torch.ones(3)), grid.builds)

    assert_same(scenario)


class Reversed(nn.Module):
    def __init__(self, inner, sign):
        super().__init__()
        self.inner, self.sign = inner, sign
        self.register_buffer("offset", torch.ones(3, dtype=torch.float64))

    def forward(self, x):
        return self.sign * self.inner(x) + self.offset


def test_module_built_around_another():
    net = network()

    def f(x, _):
        wrapped = nn.Sequential(Reversed(net, -1.0), nn.Softplus())
        return wrapped(x) * len(list(wrapped.parameters()))

    assert_parity(f, lambda: (leaf(3), list(net.parameters())), build=source)


def test_layers_built_inside_draw_eagers_weights_on_every_call():
    def scenario(build):
        f = build(lambda x: nn.LayerNorm(4).to(x)(nn.Linear(3, 4).double()(x)))
        for _ in range(2):
            yield (y := f(x := leaf(2, 3)))
            yield from torch.autograd.grad(y.sin().sum(), x)

    assert_same(scenario)


def test_replacing_and_deleting_a_submodule_happens_once():
    def scenario(build):
        net = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Sigmoid(), "spare": nn.ReLU()})

        @build
        def f(x):
            net.a, net.b = net.b, net.a
            if hasattr(net, "spare"):
                del net.spare
            return net.a(x)

        for _ in range(3):
            yield from (f(torch.ones(2)), isinstance(net.a, nn.Tanh), len(net))

    assert_same(scenario)


def test_deep_copy_of_a_module_is_independent_and_up_to_date():
    def scenario(build):
        net = network()
        net.append(net[0])  # One layer twice, which the copy must have too.

        @build
        def f(x):
            twin = copy.deepcopy(net)
            with torch.no_grad():
                twin[0].weight.mul_(2)
            (slope,) = torch.autograd.grad(twin(x).sum(), twin[3].weight)
            return twin(x) + net(x) + slope.sum()

        for _ in range(2):
            yield (y := f(leaf(3)))
            yield from torch.autograd.grad(y.sum(), list(net.parameters()))
            with torch.no_grad():
                net[0].weight.add_(1)

    assert_same(scenario)


class Shared:
    def __deepcopy__(self, memo):
        return self


class Recipe:
    def __init__(self, x):
        self.parts = OrderedDict(rows=[x], flags={"a"}, shared=Shared(), pair=Tagged([[1]]))
        self.itself, self.scratch = self, 1.0

    def __getstate__(self):
        return {**vars(self), "scratch": 0.0}


def test_copies_follow_the_protocol():
    def f(x):
        old = Recipe(x.detach())
        new, shallow = copy.deepcopy(old), copy.copy(old)
        new.parts["rows"][0].add_(1)
        new.parts["pair"][0].append(2)
        facts = [
            new.itself is new,
            new.parts["shared"] is old.parts["shared"],
            shallow.parts is old.parts,
            "a" in new.parts["flags"],
            len(old.parts["pair"][0]) == 1,
            new.scratch == 0,
        ]
        return x * new.parts["rows"][0] * old.parts["rows"][0] * all(facts)

    assert_parity(f, lambda: leaf(3), build=source)


def test_deep_copy_of_new_arguments_is_recorded_once(caplog):
    compiled = source(lambda batch: copy.deepcopy(batch)["x"].add_(1) * batch["x"])

    def run():
        for value in (1.0, 2.0, 3.0):
            assert compiled({"x": torch.tensor(value)}) == value * (value + 1)

    assert recordings(caplog, run) == 1


def test_deep_copy_of_a_tensor_with_a_history_raises():
    with pytest.raises(RuntimeError, match="deepcopy"):
        torch_anf.compile(lambda x: copy.deepcopy(x * 2))(leaf(3))


def test_deep_copy_of_overlapping_tensors_keeps_the_overlap():
    def scenario(build):
        def f(x):
            whole, part = copy.deepcopy([x, x[:1]])
            part.add_(1)
            return whole

        yield build(f)(torch.zeros(2))

    assert_same(scenario, lenient)


def test_functional_call_on_named_parameters_leaves_the_module_alone():
    def scenario(build):
        net = network()
        weight = net[0].weight

        @build
        def f(x):
            fast = dict(net.named_parameters())
            loss = functional_call(net, fast, x).square().sum()
            slopes = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
            fast = {name: w - 0.1 * g for (name, w), g in zip(fast.items(), slopes)}
            return functional_call(net, fast, x) + net(x)

        for _ in range(2):
            yield (y := f(leaf(3)))
            yield from (*torch.autograd.grad(y.sum(), weight), net[0].weight is weight)

    assert_same(scenario)


def test_parameters_that_become_tied_are_listed_once():
    def scenario(build):
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        f = build(lambda: sum(p.square().sum() for p in net.parameters()))
        yield f()
        net[1].weight = net[0].weight
        yield f()

    assert_same(scenario)
