"""PyTorch's recurrent layers, to second order."""

import pytest
import torch
from support import assert_parity, data, leaf
from torch import nn
from torch.fx import GraphModule, symbolic_trace

import torch_anf

LAYERS = {
    "lstm": (torch.lstm, nn.LSTM, {}),
    "deep lstm": (torch.lstm, nn.LSTM, {"num_layers": 2, "bidirectional": True}),
    "lstm without bias": (torch.lstm, nn.LSTM, {"bias": False, "batch_first": True}),
    "gru": (torch.gru, nn.GRU, {}),
    "deep gru": (torch.gru, nn.GRU, {"num_layers": 2, "bidirectional": True}),
    "rnn": (torch.rnn_tanh, nn.RNN, {"batch_first": True}),
}


def as_graph(kernel, layer) -> GraphModule:
    """The one call that the layer's forward makes."""
    options = layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first
    count = len(list(layer.parameters()))

    def call(xs, h, c, weights):
        state = [h, c] if kernel is torch.lstm else h
        return kernel(xs, state, [weights[i] for i in range(count)], *options)

    return symbolic_trace(call)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-7)])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_eager(name, dtype, tolerance):
    kernel, kind, options = LAYERS[name]
    layer = kind(3, 4, **options)
    state = layer.num_layers * (1 + layer.bidirectional), 2, 4

    def arguments(make_state):
        xs = leaf(*((2, 5, 3) if layer.batch_first else (5, 2, 3)), dtype=dtype)
        weights = [leaf(*weight.shape, dtype=dtype) for weight in layer.parameters()]
        return xs, make_state(*state, dtype=dtype), make_state(*state, dtype=dtype), weights

    assert_parity(
        as_graph(kernel, layer),
        lambda: arguments(leaf),
        lambda: arguments(data),
        build=lambda graph: torch_anf.compile(graph, strict=True),
        tolerance=tolerance,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-7)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_module_matches_eager(kind, dtype, tolerance):
    layer, xs = kind(3, 4, num_layers=2, dtype=dtype), leaf(5, 2, 3, dtype=dtype)
    sources, seen = [xs, *layer.parameters()], []
    for module in (layer, torch_anf.compile(layer, strict=True)):
        out = module(xs)[0]
        slopes = torch.autograd.grad(out.sin().sum(), sources, create_graph=True)
        seen.append(
            [out, slopes, torch.autograd.grad(sum(g.square().sum() for g in slopes), sources)]
        )
    torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance)
