"""Random programs that take nested gradients over rows, for Taylor mode.

Most keep their rows independent. Some couple them in a way that the sizes don't show, since there
are as many rows as features, and some reach a point where a derivative is infinite.
"""

import random
import warnings

import parity
import torch

import torch_anf

SIZE = 4  # Of rows and of features.

PRELUDE = """import torch
import torch.nn.functional as F


def slope(y, x):
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)[0]


def weighted_slope(y, x, weights):
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y, x, weights, create_graph=True, materialize_grads=True)[0]


class Skewed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.sin()

    @staticmethod
    def backward(ctx, dout):
        return dout * ctx.saved_tensors[0].roll(1, 1).cos()


"""

# Each makes a SIZE x SIZE tensor from two others, a matrix and a vector.
ROW_WISE = [
    "({a} @ {w}).tanh()",
    "({a} @ {w} + {v}).sin()",
    "F.linear({a}, {w}, {v}).sigmoid()",
    "F.silu({a} @ {w})",
    "F.softplus({a}) * {v}",
    "({a} * {b}).cos()",
    "{a} + 0.5 * {b}",
    "{a} / (2 + {b}.sin())",
    "{a} * {b}.detach()",
    "{a} * {b}.detach().mean(0)",
    "{a} * {w}",
    "({a} - {b}.mean(1, keepdim=True)).tanh()",
    "{a}.softmax(1) * {b}",
    "torch.where({b} > 0, {a}.sin(), {a} * {v})",
    "torch.cat([{a}[:, :1].exp().clamp(max=3), {b}[:, 1:]], 1)",
    "torch.stack(({a} * {v}).unbind(1)[::-1], 1).sin()",
    "({a}.reshape(-1, 2) @ {w}[:2, :2]).tanh().view(-1, SIZE)",
    "({a}.unsqueeze(2) * {b}.unsqueeze(1)).sin().mean(2)",
    "{a}.cumsum(1).roll(1, 1).atan()",
    "{a} * (1 + {b}.square()).norm(dim=1, keepdim=True).log()",
    "torch.einsum('ij,bj->bi', {w}, {a}).tanh()",
    "({w} @ {a}.T).T.sin()",
    "{a} * torch.linalg.slogdet({b}.view(-1, 2, 2) / 4 + torch.eye(2))[1][:, None]",
    "{a}[:, [2, 0, 0, 1]].erf()",
]
COUPLED = [
    "({w} @ {a}).tanh()",
    "({a} @ {b}).sin()",
    "{a} * {b}.T",
    "torch.einsum('ij,jb->bi', {w}, {a}).tanh()",
    "({a} @ {w}).T.sin()",
    "{a} * {b}.T[1].sin()",
    "{a} * {b}.sum(1).sin()",
    "({a} - {a}.mean(0)).tanh()",
    "{a} * {b}[0].cos()",
    "{a}.softmax(-2)",
    "{a} * {b}.roll(1).sin()",
    "{a}.reshape(2, -1).cumsum(1).view(-1, SIZE).sin()",
    "{a} * {b}.diagonal()",
    "{a}.tril().sin() * {b}.sum().cos()",
    "Skewed.apply({a})",
]
SINGULAR = [
    "torch.where({a} > 0, {a}.sqrt(), {b})",
    "({a} * ({b} > 0)).square().sqrt()",
    "{a}.relu() * {b}",
    "{a}.abs() * {b}.sin()",
]

# Each makes a vector of rows from earlier ones.
FIELDS = [
    "slope({u}, {x})[:, {i}]",
    "slope({u}, {x})[:, {i}]",
    "slope({u}, {x})[:, {i}] - 0.3 * slope({other}, {y})[:, {j}]",
    "slope({u}, {x})[:, {i}] * {other}",
    "slope({u}, {x}).square().sum(1)",
    "slope({u}.mean(), {x}).sum(1) + {other}",
    "(slope({u}, {x}) * {x}.cos())[:, {i}]",
    "torch.stack([slope({u}, {x})[:, {i}], {other}], 1)[:, 0]",
    "slope({u}, {x}).T[{i}] + slope({other}, {y}).detach()[:, {j}]",
    "weighted_slope({u}, {x}, v0)[:, {i}]",
    "slope({u}, {x})[:, {i}].detach() * {other}",
    "slope({u}.sin(), {x}).unbind(1)[{i}] / 2 + 1",
]


def program(seed):
    rng = random.Random(seed)
    widths = {"x": rng.choice([1, 2, 4, 5, 9])} | ({"t": 1} if rng.random() < 0.4 else {})
    joined = "torch.cat([x, t], 1)" if "t" in widths else "x"
    lines = [
        f"x = points[:, :{widths['x']}].detach().requires_grad_()",
        "t = times" if "t" in widths else "t = None",
        f"h0 = {joined} @ first[:{sum(widths.values())}]",
    ]
    layers = rng.randint(1, 4)
    odd = rng.choice([ROW_WISE] * 4 + [COUPLED, SINGULAR]), rng.randrange(layers)
    for k in range(layers):
        layer = rng.choice(odd[0] if k == odd[1] else ROW_WISE)
        names = {"a": f"h{k}", "b": f"h{rng.randint(0, k)}"}
        names |= {"w": f"w{rng.randrange(2)}", "v": f"v{rng.randrange(2)}"}
        lines.append(f"h{k + 1} = {layer.format(**names)}")
    last = rng.choice(["{}[:, 1]", "{}.sum(1)", "{} @ v1"]).format(f"h{layers}.sin()")
    lines += [f"u0 = {last}", f"u1 = h{rng.randint(1, layers)}.cos()[:, 0]"]

    orders = [0, 0]
    for k in range(2, rng.randint(4, 6)):
        u, other = (rng.choice([i for i in range(k) if orders[i] < 3][-3:]) for _ in range(2))
        x, y = rng.choices(list(widths), k=2)
        if orders[u] < 2 and rng.random() < 0.3:
            lines += [
                f"g{k}, u{k} = slope(u{u}, x), {rng.choice(['u1', 'torch.zeros_like(u0)'])}",
                "for i in range(x.size(1)):",
                f"    u{k} = u{k} + slope(g{k}[:, i], x)[:, i]",
            ]
            orders.append(orders[u] + 2)
            continue
        columns = {"i": rng.randrange(widths[x]), "j": rng.randrange(widths[y])}
        field = rng.choice(FIELDS).format(u=f"u{u}", other=f"u{other}", x=x, y=y, **columns)
        lines.append(f"u{k} = {field}")
        orders.append(max(orders[u], orders[other]) + 1)
    if rng.random() < 0.3:  # New coordinates, made from the gradients so far.
        k = len(orders)
        lines += [
            f"z = (u{k - 1} + 1).detach().requires_grad_()",
            f"u{k} = slope(slope((z * u0.detach()).sin() * v1, z), z) + u{k - 1}",
        ]
        orders.append(orders[-1])
    held = [f"u{k}" for k in range(len(orders) - 1)] + [f"h{k}" for k in range(layers + 1)]
    results = [f"u{len(orders) - 1}", *rng.sample(held, rng.randrange(3))]
    lines.append(f"return {', '.join(results)}")
    body = "".join(f"    {line}\n" for line in lines)
    return f"{PRELUDE}SIZE = {SIZE}\n\n\ndef program(points, times, first, w0, w1, v0, v1):\n{body}"


def observe(function):
    torch.manual_seed(0)
    shapes = (SIZE, 9), (SIZE, 1), (10, SIZE), (SIZE, SIZE), (SIZE, SIZE), (SIZE,), (SIZE,)
    args = tuple((torch.randn(x, dtype=torch.float64) / 2).requires_grad_() for x in shapes)
    return args, parity.observe(function, args)[0]


def difference(function, want):
    got = observe(function)[1]
    for what in want:
        try:
            torch.testing.assert_close(got[what], want[what], rtol=1e-6, atol=1e-7, equal_nan=True)
        except (AssertionError, TypeError, KeyError) as error:
            return f"{what}: {error}"
    return ""


def check(function):
    """Compares Taylor mode, wherever it is valid, with eager. Gives the outcome and a reason."""
    args, want = observe(function)
    before = torch_anf._C.set_taylor_policy(torch_anf._C.TaylorPolicy.ALWAYS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch_anf.FallbackWarning)
            report = torch_anf.explain(function, *args)
            if words := difference(torch_anf.compile(function), want):
                return "failed", words
    finally:
        torch_anf._C.set_taylor_policy(before)
    if report.fallbacks:
        return "fell back", report.fallbacks[0].reason
    return "Taylor mode" if ": Taylor mode" in str(report) else "reverse mode", ""
