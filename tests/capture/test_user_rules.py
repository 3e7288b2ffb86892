"""autograd.Function, tensor hooks and custom operators keep their meaning at every order."""

import pytest
import torch
from support import assert_parity, backend, data, fallbacks, leaf, lenient, source
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint


class SavesInputs(Function):
    @staticmethod
    def forward(ctx, x, w, k):
        ctx.save_for_backward(x, w)
        ctx.k = k
        return x.sin() * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * x.cos() * w * ctx.k / x.shape[0], g * x.sin(), None


class SavesOutput(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class SavesIntermediate(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return (g * ctx.slope).reshape(-1).view_as(g) * torch.tensor([1.0, 2.0, 3.0])


class ManyResults(Function):
    @staticmethod
    def forward(ctx, x, w):
        frozen = x.cos()
        ctx.mark_non_differentiable(frozen)
        return x * 2, x > 0, frozen, x * w

    @staticmethod
    def backward(ctx, g, _, g_frozen, g_product):
        return g * 3 + g_product + g_frozen, None


class OwnNoGrad(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            k = x.exp()
        return g * k * x


class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.slope


class Nested(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return SavesOutput.apply(x) + 1

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Recomputes(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            y = ctx.saved_tensors[0].cos()
        return g * y * ctx.saved_tensors[0]


with torch.no_grad():

    class DefinedUnderNoGrad(Function):
        @staticmethod
        def forward(ctx, x):
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g * g


def under_no_grad(x, w):
    with torch.no_grad():
        y = SavesOutput.apply(x)
    return y * w


FUNCTIONS = {
    "inputs": lambda x, w: SavesInputs.apply(x, w, 3.0).sin(),
    "broadcast": lambda x, w: SavesInputs.apply(x, w[0].float(), 3.0).sin(),
    "output": lambda x, w: SavesOutput.apply(x * w).sin(),
    "intermediate": lambda x, w: SavesIntermediate.apply(x).t().square(),
    "many results": lambda x, w: ManyResults.apply(x, w),
    "own no_grad": lambda x, w: OwnNoGrad.apply(x).sin(),
    "own enable_grad": lambda x, w: Recomputes.apply(x).sin(),
    "defined under no_grad": lambda x, w: DefinedUnderNoGrad.apply(x).sin(),
    "checkpointed": lambda x, w: checkpoint(SavesOutput.apply, x * w, use_reentrant=False).sin(),
    "nested": lambda x, w: Nested.apply(x).sin(),
    "written afterwards": lambda x, w: SavesInputs.apply(x, w, 1.0).mul_(w).relu_(),
    "under no_grad": under_no_grad,
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, dynamic):
    makers = [lambda: (leaf(2, 3), leaf(2, 3)), lambda: (leaf(4, 3), data(4, 3))]
    assert_parity(
        FUNCTIONS[name], *makers, build=lambda f: backend(f, dynamic=dynamic), tolerance=1e-6
    )


def test_once_differentiable_refuses_a_second_derivative():
    x = leaf(3)
    y = backend(lambda x: Once.apply(x).square().sum())(x)
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    torch.testing.assert_close(slope, 2 * x.sin() * x.cos())
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_function_is_right_at_second_order_in_a_graph_that_falls_back():
    def f(x):
        return SavesOutput.apply(torch.func.vmap(torch.sin_)(x.clone()))

    assert len(fallbacks(lambda: assert_parity(f, lambda: leaf(3), build=lenient))) == 1


def hook_after_a_use(x, w):
    h = x * w
    early = h.sin()
    h.register_hook(lambda g: g.clamp(-0.3, 0.3) * w)
    return early + h.cos()


def hook_after_a_write(x, w):
    h = (x * w).mul_(w)
    h.register_hook(lambda g: g * 3)
    return h.sin()


def hook_that_reads_its_tensor(x, w):
    h = x * w
    h.register_hook(lambda g: g * h)
    return h.sin()


def hook_on_a_view(x, w):
    h = x * w
    row = h[0]
    row.register_hook(lambda g: -g)
    return h.sin() * row


@pytest.mark.parametrize(
    "f", [hook_after_a_use, hook_after_a_write, hook_that_reads_its_tensor, hook_on_a_view]
)
def test_hook(f):
    assert_parity(f, lambda: (leaf(2, 3), leaf(2, 3)))


def hook_reads_a_later_write(x, w):
    h, k = x * w, w.detach().clone()
    h.register_hook(lambda g: g * k)
    k.mul_(5)
    return h.sin()


def write_after_a_hook(x, w):
    h = x * w
    h.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return h.mul_(7)


def two_hooks(x, w):
    h = x * w
    h.register_hook(lambda g: g + 1)
    h.register_hook(lambda g: g * 2)
    return h.sin()


def hook_on_a_result(x, w):
    h = x * w
    h.register_hook(lambda g: g * 2)
    return h, h.sin()


def hook_on_an_input(x, w):
    x.register_hook(lambda g: g * 2)
    return x * w


class Counts(Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * ctx.count.add_(1), None


@torch.compiler.allow_in_graph
def hides_a_function(x):
    return SavesOutput.apply(x)


@torch.compiler.allow_in_graph
def hides_a_hook(x):
    h = x * 2
    h.register_hook(lambda g: g * 5)
    return h


AWKWARD = {
    "hook reads a later write": hook_reads_a_later_write,
    "write after a hook": write_after_a_hook,
    "hook on a result": hook_on_a_result,
    "two hooks": two_hooks,
    "hook on an input": hook_on_an_input,
    "backward writes": lambda x, w: Counts.apply(x, torch.zeros(())) * w,
    "hidden Function": lambda x, w: hides_a_function(x) * w,
    "hidden hook": lambda x, w: hides_a_hook(x) * w,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_a_rule_cannot_express_still_gives_the_eager_answer(name):
    fallbacks(lambda: assert_parity(AWKWARD[name], lambda: (leaf(3), leaf(3)), build=lenient))


@torch.library.custom_op("anf_tests::cube", mutates_args=())
def cube(x: Tensor, *, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    return x**3 * scale, x.argsort()


def save_cube(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs)
    ctx.scale = keyword_only_inputs["scale"]


cube.register_fake(lambda x, scale=1.0: (torch.empty_like(x), torch.empty_like(x).long()))
cube.register_autograd(
    lambda ctx, g, _: g * 3 * ctx.scale * ctx.saved_tensors[0] ** 2, setup_context=save_cube
)


@torch.library.custom_op("anf_tests::bump", mutates_args=["counter"])
def bump(counter: Tensor) -> None:
    counter.add_(1)


def test_custom_operator_falls_back_alone_and_to_any_order():
    def f(x):
        y, order = cube(x.sin(), scale=2.0)
        return y[order].cos()

    (message,) = fallbacks(lambda: assert_parity(f, lambda: leaf(4), build=lenient))
    assert "anf_tests::cube" in message and f"{__file__}:{f.__code__.co_firstlineno + 1}" in message
    assert "Anf" in lenient(f)(leaf(4)).grad_fn.name()


def test_custom_operators_that_need_no_gradient_are_no_fallback():
    def f(x, counter):
        with torch.no_grad():
            scale = cube(x)[0]
        before = counter * 2
        bump(counter)
        return x * scale * cube(counter)[0] + before

    assert_parity(f, lambda: (leaf(4), data(4)))


quietly = torch.no_grad


def under_another_name(ctx, g):
    with quietly():
        slope = ctx.saved_tensors[0].cos()
    return g * slope


def by_statements(ctx, g):
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    slope = ctx.saved_tensors[0].cos()
    torch.set_grad_enabled(before)
    return g * slope


@pytest.mark.parametrize("backward", [under_another_name, by_statements])
def test_a_grad_mode_that_dynamo_hides_is_not_guessed(backward):
    apply = type("Hidden", (OwnNoGrad,), {"backward": staticmethod(backward)}).apply
    x = leaf(3)
    (slope,) = torch.autograd.grad(backend(lambda x: apply(x) * 2)(x).sum(), x, create_graph=True)
    torch.testing.assert_close(slope, 2 * x.cos())
    with pytest.raises(RuntimeError, match=r"test_user_rules.py:\d+: torch.compile hides"):
        torch.autograd.grad(slope.sum(), x)
    assert_parity(lambda x: apply(x).sin(), lambda: leaf(3), build=source)
