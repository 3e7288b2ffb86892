"""Compiling keeps nothing alive that the user has let go of."""

import gc
import weakref

import pytest
import torch
from support import source
from torch import nn


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x * 2

    @staticmethod
    def backward(ctx, dout):
        return dout * ctx.owner.in_features, None


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dout):
        return dout * 2


def looped(self, y):
    while y.abs().sum() > 0.1:
        y = y.sin() / 2
    return y


def hooked(self, y):
    y.register_hook(lambda dout: dout * 2)
    return y.sin()


ENDINGS = {
    "plain": lambda self, y: y.sin(),
    "loop": looped,
    "hook": hooked,
    "inlined": lambda self, y: Double.apply(y).sin(),
    "deferred": lambda self, y: Scale.apply(y, self).sin(),
    "gradient": lambda self, y: torch.autograd.grad(y.sin().sum(), y, create_graph=True)[0],
}


class Net(nn.Linear):
    def forward(self, x, ending):
        return ENDINGS[ending](self, super().forward(x))


def is_freed(make):
    references = [weakref.ref(x) for x in make()]
    gc.collect(), gc.collect()  # What C++ held is garbage only once its owner has gone.
    return [reference() is None for reference in references]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_module_and_its_first_arguments_are_freed(ending):
    kept = []

    def run():
        module, x = Net(3, 3), torch.ones(3)
        source(module)(x, ending).sum().backward()
        kept.append(source(lambda x: Net.forward(other, x, ending)))
        kept[0](first := torch.ones(3))
        return module, module.weight, x, first

    other = Net(3, 3)
    assert all(is_freed(run))


def test_a_module_that_holds_its_own_compiled_method_is_freed():
    def run():
        module = torch.fx.symbolic_trace(nn.Linear(3, 3))  # Its checks hold the module itself.
        module.fast = source(module.forward)
        module.fast(torch.ones(3))
        return [module]

    assert all(is_freed(run))
