"""A compiled module stands for its module."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from support import may_fall_back, source
from torch import nn
from torch.testing import assert_close

import torch_anf


class Particular(nn.Linear):
    """It overrides what models commonly do."""

    def __init__(self):
        super().__init__(2, 2)
        self.norm, self.count, self.log = nn.BatchNorm1d(2), 7, []
        self._module = nn.Linear(2, 2)

    def forward(self, x, scale=2.0, *, self_loops=None):
        return self._module(self.norm(super().forward(x))) * scale

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self

    def _apply(self, function, recurse=True):
        self.log.append("moved")
        return super()._apply(function, recurse)

    def extra_repr(self):
        return "particular"


def zero_linear(module):
    if type(module) is Particular:
        nn.init.zeros_(module.weight)


def loaded(model):
    state = model.state_dict()
    state |= {key: 9 for key in state if key.endswith("_extra_state")}
    return model.load_state_dict(state)


ACTIONS = {
    "apply": lambda model: model.apply(zero_linear) is model,
    "modules": lambda model: [type(module) for module in model.modules()],
    "named_modules": lambda model: [name for name, _ in model.named_modules(prefix="top")],
    "parameters": lambda model: [name for name, _ in model.named_parameters()],
    "double": lambda model: model.double() is model,
    "train": lambda model: (model.eval() is model, model.train() is model),
    "requires_grad_": lambda model: model.requires_grad_(False) is model,
    "state_dict": lambda model: (list(state := model.state_dict()), state._metadata),
    "load_state_dict": loaded,
    "extra_repr": lambda model: "particular" in repr(model),
    "tables": lambda model: all(x in set(model.modules()) for x in model.children()),
    "get_parameter": lambda model: [
        model.get_parameter(x).shape for x, _ in model.named_parameters()
    ],
}


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
@pytest.mark.parametrize("place", [lambda x: x, nn.Sequential], ids=["alone", "inside"])
def test_a_method_does_what_the_modules_does(action, place):
    plain = Particular()
    twin = copy.deepcopy(plain)
    assert action(place(source(twin))) == action(place(plain))
    assert_close(twin.state_dict(), plain.state_dict())
    assert (twin.log, twin.norm.training) == (plain.log, plain.norm.training)


def test_signature_items_and_names():
    module = Particular()
    assert inspect.signature(source(module).forward) == inspect.signature(module.forward)
    assert source(module)._module is module._module and "count" in dir(source(module))
    layers = source(nn.Sequential(module, nn.Tanh()))
    assert len(layers) == 2 and layers[0] is module and next(iter(layers)) is module
    del layers[1]
    assert len(layers) == 1 and inspect.signature(type(layers).forward)


@pytest.mark.parametrize("is_nested", [False, True])
def test_hooks_get_the_module_and_run_once(is_nested):
    module, seen = nn.Linear(2, 2), []
    compiled = source(module)
    module.register_forward_pre_hook(lambda owner, args: seen.append(owner))
    compiled.register_forward_hook(lambda owner, args, out: seen.append(owner))
    if not is_nested:
        compiled.register_full_backward_hook(lambda owner, *_: seen.append(owner))
    call = source(lambda x: compiled(x) * 2) if is_nested else compiled
    call(torch.ones(2, requires_grad=True)).sum().backward()
    assert [owner is module for owner in seen] == [True] * (2 if is_nested else 3)


def test_an_overridden_call_is_compiled():
    class Shifted(nn.Linear):
        def __call__(self, x):
            return super().__call__(x).exp()

    module, x = Shifted(2, 2), torch.ones(2)
    y = source(module)(x)
    assert_close(y, module(x))
    assert "Anf" in y.grad_fn.name() and "exp" in torch_anf.explain(module, x).stages["imported"]


def test_a_lazy_module_is_initialised():
    module = nn.LazyLinear(2)
    y = source(module)(torch.ones(3))
    assert type(module) is nn.Linear and torch.allclose(y, module(torch.ones(3)))


def test_forward_can_be_wrapped():
    module, x = nn.Linear(2, 2), torch.ones(2)
    compiled, want = source(module), module(x) + 1
    compiled(x)
    old = compiled.forward
    compiled.forward = lambda x: old(x) + 1
    assert_close([compiled(x), compiled.forward(x), module(x)], [want] * 3)


@may_fall_back
def test_functional_call_reaches_the_module():
    module, x = Particular().eval(), torch.ones(3, 2)
    fast = {name: torch.randn_like(w) for name, w in module.named_parameters()}
    want = torch.func.functional_call(module, fast, x)
    compiled = source(module)
    assert_close(torch.func.functional_call(compiled, fast, x), want)
    assert_close(
        torch_anf.compile(lambda x: torch.func.functional_call(compiled, fast, x))(x), want
    )


@pytest.mark.parametrize("has_hook", [False, True])
def test_it_is_no_graph_break(has_hook):
    class Halving(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            while y.abs().sum() > 0.01:
                y = y / 2
            return y

    module, other, x = Halving(2, 2), Halving(2, 2), torch.ones(2)
    if has_hook:
        module.register_forward_hook(lambda owner, args, out: out + owner.bias)
    want = other(module(x))
    other.forward = source(other.forward)
    model = nn.Sequential(source(module), other)
    assert_close(torch.compile(model, backend="anf", fullgraph=True)(x), want)
    direct = torch.compile(lambda x: model[0].forward(x), backend="anf", fullgraph=True)
    assert_close(direct(x), module.forward(x))


def project(module, x):
    return x @ module.weight.t()


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}
CALLABLES = {"method": lambda x: x.forward, "partial": lambda x: functools.partial(project, x)}


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("callable_of", CALLABLES.values(), ids=CALLABLES)
def test_a_copy_of_a_compiled_method_uses_the_copys_weights(duplicate, callable_of):
    module = nn.Linear(3, 3, bias=False)
    module.forward = source(callable_of(module))
    twin = duplicate(module)
    nn.init.zeros_(twin.weight)
    y = twin(torch.ones(3))
    assert not y.any() and "Anf" in y.grad_fn.name() and module(torch.ones(3)).any()


def test_parametrize_reaches_the_module():
    parametrize, x = nn.utils.parametrize, torch.randn(2, 3)
    compiled = torch_anf.compile(layer := nn.Linear(3, 3), strict=True)
    weight, bias = layer.weight, layer.bias
    compiled(x)
    for name in ("weight", "bias"):
        parametrize.register_parametrization(compiled, name, nn.Tanh())
    torch.testing.assert_close(compiled(x), x @ weight.tanh().t() + bias.tanh())
    for name in ("weight", "bias"):
        parametrize.remove_parametrizations(compiled, name, leave_parametrized=False)
    assert type(layer) is nn.Linear
    torch.testing.assert_close(compiled(x), x @ weight.t() + bias)


def test_jit_script_takes_the_original():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    for model in (torch_anf.compile(layer), nn.Sequential(torch_anf.compile(layer))):
        torch.testing.assert_close(torch.jit.script(model)(x), layer(x))
