"""What the test files share."""

import contextlib
import functools
import warnings

import parity
import pytest
import torch

import torch_anf

backend = functools.partial(torch.compile, backend="anf", fullgraph=True, options={"strict": True})
source = functools.partial(torch_anf.compile, strict=True)
lenient = functools.partial(torch.compile, backend="anf")

may_fall_back = pytest.mark.filterwarnings("ignore::torch_anf.FallbackWarning")


def slow_except(names, quick):
    """The names as parameters, of which `make test` runs only the quick ones."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def data(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def assert_parity(fn, *makers, build=backend, tolerance=1e-7):
    """Compares what a caller can see, to second order. Each maker gives one call's arguments."""
    compiled = build(fn)
    for seed, make in enumerate(makers):
        seen = []
        for function in (fn, compiled):
            torch.manual_seed(seed)
            args = make()
            seen.append(parity.observe(function, args if isinstance(args, tuple) else (args,))[0])
        want, got = seen
        for what in want:
            torch.testing.assert_close(
                got[what],
                want[what],
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda message, what=what, seed=seed: f"call {seed}, {what}: {message}",
            )


@contextlib.contextmanager
def taylor_mode(policy):
    """For the plans that are made meanwhile: "ALWAYS" where it is valid, "NEVER" or "BY_WORK"."""
    before = torch_anf._C.set_taylor_policy(getattr(torch_anf._C.TaylorPolicy, policy))
    try:
        yield
    finally:
        torch_anf._C.set_taylor_policy(before)


def bytecode(function, *args):
    return torch_anf.explain(function, *args).stages["bytecode"]


def fallbacks(action):
    """The messages of the fallback warnings that `action()` gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(w.message) for w in caught if w.category is torch_anf.FallbackWarning]


def compilations(caplog):
    """The log's messages about recordings."""
    return [x for x in caplog.messages if x.startswith("compiled ")]


def plans(caplog):
    return [x for x in caplog.messages if x.startswith("planned ")]
