"""What cannot be compiled runs eagerly and says so, or raises if strict."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, data, fallbacks, leaf, lenient
from torch.testing import assert_close

import torch_anf
from torch_anf import _C


def forward_mode(x, calls):
    calls.add_(1)
    return torch.func.jvp(torch.cos, (x,), (-torch.ones_like(x),))[1]


UNSUPPORTED_LINE = f"{__file__}:{forward_mode.__code__.co_firstlineno + 2}"


def test_one_warning_for_a_line_however_often_it_compiles():
    compiled, calls = lenient(forward_mode), torch.zeros(())

    def run():
        for x in (data(3).abs(), data(4).abs(), data(2, 2).abs()):
            assert_close(compiled(x, calls), x.sin())

    (message,) = fallbacks(run)
    assert UNSUPPORTED_LINE in message and "a call of" in message and calls == 3


def test_strict_raises_before_any_effect():
    calls = torch.zeros(())
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as error:
        backend(forward_mode)(data(3), calls)
    cause = error.value.inner_exception
    assert isinstance(cause, torch_anf.UnsupportedError) and calls == 0
    assert UNSUPPORTED_LINE in str(cause) and "a call of" in str(cause)


def test_unknown_option():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no option 'strcit'"):
        torch.compile(lambda x: x + 1, backend="anf", options={"strcit": True})(data(3))


def replaces_data(x):
    x.data = x.data * 2
    return x.sin()


WHOLE_GRAPHS = {
    "vmap": lambda x: torch.func.vmap(torch.dot)(x, x),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    "new data": replaces_data,
}


@pytest.mark.parametrize("name", WHOLE_GRAPHS)
def test_whole_graph_falls_back(name):
    assert fallbacks(lambda: assert_parity(WHOLE_GRAPHS[name], lambda: leaf(3, 2), build=lenient))


def test_abandoned_recording_restores_the_modes():
    graph = torch.fx.Graph()
    graph.call_function(torch._C._set_grad_enabled, (False,))
    graph.call_function(torch.amp.autocast_mode._enter_autocast, ("cpu", None, True, None))
    graph.output(graph.call_method("resize_", (graph.call_function(torch.ones, (3,)), 2)))
    with pytest.raises(torch_anf.UnsupportedError, match="resizing"):
        torch_anf.compile(torch.fx.GraphModule({}, graph), strict=True)()
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.fixture
def without_rule(monkeypatch):
    """Makes the recorder believe that the named operators have no rule."""

    def hide(*names):
        has_rule = _C.has_rule
        monkeypatch.setattr(_C, "has_rule", lambda op: op not in names and has_rule(op))

    return hide


DECOMPOSED = {
    "silu": lambda x: F.silu(x.t()).t().view(-1),
    "hardswish_": lambda x: F.hardswish(x * 2, inplace=True),
    "native_layer_norm": lambda x: F.layer_norm(x, (3,), x[0]),
}


@pytest.mark.parametrize("op", DECOMPOSED)
def test_operator_without_a_rule_is_decomposed(op, without_rule):
    without_rule(op)
    assert_parity(DECOMPOSED[op], lambda: leaf(2, 3))


def test_operator_without_a_rule_or_a_decomposition_is_named(without_rule):
    without_rule("mm")
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="operator mm"):
        backend(lambda x: x @ x)(leaf(3, 3))
    assert_parity(lambda x, b: x + b @ b, lambda: (leaf(3, 3), data(3, 3)))


def test_what_is_no_callable_is_refused():
    with pytest.raises(TypeError, match="int"):
        torch_anf.compile(3)
