"""torch_anf.compile on an fx.GraphModule."""

import logging

import pytest
import torch
from support import assert_parity, compilations, data, fallbacks, leaf
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torch_anf


def strict(module):
    return torch_anf.compile(module, strict=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.act, self.drop = nn.LeakyReLU(0.1), nn.Dropout(0.5)
        self.scale = nn.Parameter(torch.randn(3))
        self.register_buffer("shift", torch.randn(3))
        self.plain = torch.randn(3)

    def forward(self, x):
        h = self.drop(self.act(self.first(x))) * self.scale
        return self.second(h + self.shift).view(x.size(0), -1) * self.plain


def outcome(module, x):
    torch.manual_seed(1)
    y = module(x)
    weights = [p for p in module.parameters() if p.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), weights)


CHANGES = {
    "attribute": lambda net: setattr(net.act, "negative_slope", 0.7),
    "training": lambda net: net.drop.eval(),
    "parameter replaced": lambda net: setattr(net.first, "bias", nn.Parameter(torch.ones(3))),
    "parameter removed": lambda net: setattr(net.first, "bias", None),
    "storage replaced": lambda net: setattr(net.first.weight, "data", torch.eye(3)),
    "buffer replaced": lambda net: setattr(net, "shift", torch.ones(1)),
    "plain tensor written": lambda net: net.plain.add_(1),
    "frozen": lambda net: net.first.requires_grad_(False),
    "weights tied": lambda net: setattr(net.second, "weight", net.first.weight),
    "module replaced": lambda net: setattr(net, "act", nn.Tanh()),
    "own hook": lambda net: net.register_forward_hook(lambda module, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_is_seen(change):
    net, x = fx.symbolic_trace(Block()), torch.randn(4, 3)
    compiled = strict(net)
    assert_close(outcome(compiled, x), outcome(net, x))
    CHANGES[change](net)
    assert_close(outcome(compiled, x), outcome(net, x))


def test_edited_graph_is_seen():
    module, x = fx.symbolic_trace(lambda x: torch.sin(x)), data(3)
    compiled = strict(module)
    compiled(x)
    module.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
    module.recompile()
    assert_close(compiled(x), x.cos())


def test_hook_on_a_submodule_runs_on_every_call():
    net, seen = fx.symbolic_trace(Block()), []
    compiled, x = torch_anf.compile(net), torch.randn(4, 3)
    compiled(x)
    net.first.register_forward_hook(lambda module, args, out: seen.append(out))
    compiled(x), compiled(x)
    assert_close(seen[:2], [net.first(x)] * 2)


def test_nested_and_keyword_arguments():
    def f(pair, named, scale=2.0, *rest, **more):
        return {"y": pair[0] * named["w"] * scale + more["z"], "extra": [None, pair[1], 3]}

    module = fx.symbolic_trace(f)
    compiled, a, b, w = strict(module), leaf(3), leaf(3), leaf(3)
    for args, kwargs in [
        (((a, b), {"w": w}), {"z": b}),
        (([b, a],), {"named": {"v": a, "w": w}, "z": 1, "scale": 3}),
    ]:
        got = compiled(*args, **kwargs)
        assert_close(got, module(*args, **kwargs))
        assert (type(got), type(got["extra"])) == (dict, list) and got["extra"][1] is args[0][1]
    with pytest.raises(TypeError):
        compiled()


def test_make_fx_graph_with_trees_and_constants():
    def f(tree, b):
        b.add_(1)
        return {"y": tree["p"] / tree["q"][0].exp() * torch.tensor([1.0, 2.0, 3.0]) + b}

    module = make_fx(f)({"p": leaf(3), "q": [leaf(3)]}, data(3))
    makers = [
        lambda: ({"p": leaf(3), "q": [leaf(3)]}, data(3)),
        lambda: ({"q": [leaf(3)], "p": leaf(3)}, data(3)),
    ]
    assert_parity(module, *makers, build=strict)


def test_symbolic_make_fx_graph():
    module = make_fx(lambda x: x.sin().view(-1) / x.shape[0], tracing_mode="symbolic")(data(2, 3))
    assert_parity(module, lambda: leaf(2, 3), lambda: leaf(5, 4), build=strict)


def test_change_to_a_dict_argument_reaches_the_caller():
    def f(batch):
        batch.update({"y": batch["x"] * 2})
        return batch["x"].sin()

    batch = {"x": data(3)}
    strict(fx.symbolic_trace(f))(batch)
    assert_close(batch["y"], batch["x"] * 2)


def test_recurrent_leaf_module():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 2)

        def forward(self, x):
            return self.rnn(x)[0]

    net, x = fx.symbolic_trace(Recurrent().double()), data(4, 2, 3)
    assert_close(outcome(strict(net), x), outcome(net, x))


STATE = {"gain": 1.0}


def reads_state(x):
    return x * STATE["gain"]


fx.wrap("reads_state")


def test_wrapped_function_runs_on_every_call(monkeypatch):
    compiled, x = torch_anf.compile(fx.symbolic_trace(lambda x: reads_state(x))), data(3)
    compiled(x)
    monkeypatch.setitem(STATE, "gain", 3.0)
    assert_close(compiled(x), x * 3)


def test_generator_argument():
    module = fx.symbolic_trace(lambda x, g: torch.bernoulli(x, generator=g))
    x, found = torch.full((9,), 0.5), []

    def run():
        for f in (module, torch_anf.compile(module)):
            found.append(f(x, torch.Generator().manual_seed(0)))

    assert not fallbacks(run)
    assert_close(*found)


def test_modes_are_part_of_the_key():
    module = fx.symbolic_trace(lambda x, n: x @ x + n / 2)
    compiled, args = strict(module), (leaf(3, 3, dtype=torch.float32), torch.arange(3))
    for mode in (
        torch.enable_grad,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        torch.enable_grad,
    ):
        with mode():
            got, want = compiled(*args), module(*args)
        assert_close((got, got.requires_grad), (want, want.requires_grad), rtol=0.02, atol=0.02)
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(*args).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_sizes_that_keep_changing_stop_compiling(caplog):
    compiled = strict(fx.symbolic_trace(lambda x: x + 1))
    compiled(data(2)), compiled(data(3))
    caplog.set_level(logging.INFO, logger="torch_anf")
    for size in range(4, 30):
        assert_close(compiled(x := data(size)), x + 1)
    assert not compilations(caplog)
