"""What cannot be compiled runs eagerly and says so, or raises if strict."""

import functools
import io
import logging
import random
import re
import textwrap
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, data, fallbacks, leaf, lenient
from torch.testing import assert_close

import torch_anf
from torch_anf import _C


def forward_mode(x, calls):
    calls.add_(1)
    return torch.func.jvp(torch.cos_, (x.clone(),), (-torch.ones_like(x),))[1]


UNSUPPORTED_LINE = f"{__file__}:{forward_mode.__code__.co_firstlineno + 2}"


def test_one_warning_for_a_line_however_often_it_compiles():
    compiled, calls = lenient(forward_mode), torch.zeros(())

    def run():
        for x in (data(3).abs(), data(4).abs(), data(2, 2).abs()):
            assert_close(compiled(x, calls), x.sin())

    (message,) = fallbacks(run)
    assert UNSUPPORTED_LINE in message and "argument of jvp" in message and calls == 3


def test_strict_raises_before_any_effect():
    calls = torch.zeros(())
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as error:
        backend(forward_mode)(data(3), calls)
    cause = error.value.inner_exception
    assert isinstance(cause, torch_anf.UnsupportedError) and calls == 0
    assert UNSUPPORTED_LINE in str(cause) and "argument of jvp" in str(cause)


def mapped_by_another_name(x):
    batched = torch.func.vmap(torch.sin_)
    return batched(x.clone())


TRANSFORMS = {
    "vmap": mapped_by_another_name,
    "jvp": lambda x: torch.func.jvp(torch.sin_, (x.clone(),), (x.clone(),))[1],
}
LIBRARY_CALLS = {
    "LOG.warning": lambda x: LOG.warning("a") or x,
    "random.gauss": lambda x: x * random.gauss(0, 1),
    "TEXT.write": lambda x: TEXT.write("a") and x,
}
LOG, TEXT = logging.getLogger("a user's"), io.StringIO()


@pytest.mark.parametrize(
    "name, build",
    [(name, torch_anf.compile) for name in TRANSFORMS | LIBRARY_CALLS]
    + [(name, lenient) for name in TRANSFORMS],
)
def test_a_warning_is_in_the_users_words(name, build):
    message = fallbacks(lambda: build((TRANSFORMS | LIBRARY_CALLS)[name])(data(3)))[0]
    place, _, construct = message.partition(" torch_anf cannot compile ")
    assert place.startswith(__file__) and name in construct
    assert not re.search(r"\b_", construct)


def test_a_warning_quotes_no_internal_error():
    @torch.library.custom_op("fallback_tests::without_a_fake", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    (message,) = fallbacks(lambda: torch_anf.compile(lambda x: opaque(x))(data(3)))
    assert message.endswith("cannot compile a call of opaque; it runs through PyTorch")


def test_an_abandoned_recording_leaves_a_librarys_functions_alone():
    def f(x):
        textwrap.dedent.mark = lambda: 1
        return x * random.random() * textwrap.dedent.mark()

    with pytest.raises(torch_anf.UnsupportedError):
        torch_anf.compile(f, strict=True)(data(3))
    assert not hasattr(textwrap.dedent, "mark")


def noisy(x):
    return x * random.random()


def three_lines(x):
    scale = float(x.numpy().max())
    y = x * scale
    time.time()
    return noisy(x) + y


THREE_LINES = [
    *(three_lines.__code__.co_firstlineno + offset for offset in (1, 3)),
    noisy.__code__.co_firstlineno + 1,
]


def test_each_line_warns_once_on_the_first_call():
    compiled = torch_anf.compile(three_lines)
    messages = fallbacks(lambda: compiled(data(3)))
    assert [int(x.split(":")[1]) for x in messages] == THREE_LINES
    assert not fallbacks(lambda: [compiled(data(n, n)) for n in range(1, 20)])


def test_explain_lists_each_line_and_runs_none():
    state = random.getstate()
    report = torch_anf.explain(three_lines, data(3))
    assert [x.line for x in report.fallbacks] == THREE_LINES
    assert random.getstate() == state


def test_a_path_that_no_trip_takes_is_blamed_for_its_loop():
    def f(x):
        for _ in range(100):
            x = x.sin()
            if x.isnan().any():
                time.time()
        return x

    (message,) = fallbacks(lambda: torch_anf.compile(f)(data(3)))
    assert (
        f":{f.__code__.co_firstlineno + 4}: torch_anf cannot compile a call of time.time" in message
    )


def test_strict_refuses_every_call():
    compiled = torch_anf.compile(three_lines, strict=True)
    for _ in range(12):
        with pytest.raises(torch_anf.UnsupportedError, match="numpy"):
            compiled(data(3))


def test_a_line_in_a_library_comes_with_the_users_own(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    text = "import time, torch\ndef timed(x):\n    time.time()\n    return torch.sin(x)\n"
    (folder / "installed_model.py").write_text(text)
    monkeypatch.syspath_prepend(folder)
    from installed_model import timed

    def f(x):
        return timed(x)

    (message,) = fallbacks(lambda: torch_anf.compile(f)(data(3)))
    assert message.startswith(f"{folder / 'installed_model.py'}:3:")
    assert f"{__file__}:{f.__code__.co_firstlineno + 1}" in message


def test_unrelated_functions_share_no_cache(monkeypatch):
    monkeypatch.setattr("torch_anf._frontends.source.function.MAX_VARIANTS", 2)

    def summed(f):
        return lambda x: f(x).sum()

    x = data(3)
    for f in (lambda x: x.sin(), lambda x: x.cos(), torch.tanh, torch.erf):
        for g in (summed(f), functools.partial(summed(f))):
            second = torch_anf.grad(summed(torch_anf.grad(g)))
            assert_close(second(x), torch.func.grad(summed(torch.func.grad(g)))(x))


def test_fallback_costs_only_the_call():
    log = []

    def f(x, steps):
        for _ in range(steps):
            x = torch.tanh(1.1 * x)
        scale = float(np.median(x.detach().numpy())) + random.random()
        log.append(scale)
        for _ in range(steps):
            x = x + scale * torch.sin(x)
        return x.sum()

    def run(f, steps):
        random.seed(steps)
        x = torch.linspace(-1, 2, 5, dtype=torch.float64, requires_grad=True)
        with torch.profiler.profile() as profile:
            (slope,) = torch.autograd.grad(f(x, steps), x, create_graph=True)
        sines = sum(event.name in ("aten::sin", "aten::tanh") for event in profile.events())
        return torch.autograd.grad(slope.square().sum(), x), sines

    compiled = torch_anf.compile(f)
    with pytest.warns(torch_anf.FallbackWarning):
        run(compiled, 30)
    warnings.simplefilter("ignore", torch_anf.FallbackWarning)
    run(compiled, 40)
    (got, sines), (want, _) = run(compiled, 50), run(f, 50)
    assert_close(got, want)
    assert len(log) == 4 and log[2] == pytest.approx(log[3])
    assert sines < 10


def test_fallback_inside_a_loop_runs_once_a_trip():
    seen = []

    def f(x, steps):
        for i in range(steps):
            x = x + 0.1 * torch.cos(x)
            seen.append((i, random.random(), float(x.detach().numpy()[0])))
        return x

    def run(f):
        random.seed(0)
        seen.clear()
        x = torch.ones(2, dtype=torch.float64, requires_grad=True)
        y = f(x, 3000)
        return torch.autograd.grad(y.sum(), x), list(seen), y.grad_fn.name()

    with pytest.warns(torch_anf.FallbackWarning):
        *got, name = run(torch_anf.compile(f))
    assert_close(got, list(run(f)[:2]))
    assert "Anf" in name


def test_unknown_option():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no option 'strcit'"):
        torch.compile(lambda x: x + 1, backend="anf", options={"strcit": True})(data(3))


def replaces_data(x):
    x.data = x.data * 2
    return x.sin()


REFUSED_GRAPHS = {
    "vmap": lambda x: torch.func.vmap(torch.sin_)(x.clone()),
    "jvp": lambda x: torch.func.jvp(torch.neg_, (x.clone(),), (x.clone(),)),
    "new data": replaces_data,
}


@pytest.mark.parametrize("name", REFUSED_GRAPHS)
def test_refused_graph_gives_eagers_answer(name):
    f = REFUSED_GRAPHS[name]
    found = fallbacks(lambda: assert_parity(f, lambda: leaf(3, 2), build=lenient))
    is_left_out_by_dynamo = f is replaces_data and torch.__version__ >= "2.14"
    assert found or is_left_out_by_dynamo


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
