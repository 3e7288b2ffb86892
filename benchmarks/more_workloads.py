"""More programs of the same kinds, so that tuning for the nine workloads can't pass for speed.

python run.py --module more_workloads -s eager jax anf
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import Workload, derivative, layers, tanh_net, uniform, weight


def gru(xs: Tensor, wx: Tensor, wh: Tensor, bias: Tensor) -> Tensor:
    """A gated cell over a batch-first sequence, with weights stored as nn.Linear stores them."""
    h = xs.new_zeros(xs.size(0), wh.size(1))
    states = []
    for t in range(xs.size(1)):
        xr, xz, xn = F.linear(xs[:, t], wx, bias).chunk(3, 1)
        hr, hz, hn = F.linear(h, wh).chunk(3, 1)
        update = torch.sigmoid(xz + hz)
        h = (1 - update) * torch.tanh(xn + torch.sigmoid(xr + hr) * hn) + update * h
        states.append(h)
    return torch.stack(states, 1).square().mean()


def lorenz(state: Tensor, constants: Tensor, steps: int) -> Tensor:
    """Runge-Kutta integration of eight Lorenz systems."""

    def slope(s: Tensor) -> Tensor:
        x, y, z = s.unbind(-1)
        sigma, rho, beta = constants[0], constants[1], constants[2]
        return torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)

    dt = 0.01
    for _ in range(steps):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state.square().mean()


def neural_ode(y: Tensor, ws: list[Tensor], bs: list[Tensor], steps: int) -> Tensor:
    """Heun's method on a learnt field."""
    for _ in range(steps):
        first = tanh_net(y, ws, bs)
        y = y + 0.025 * (first + tanh_net(y + 0.05 * first, ws, bs))
    return y.square().mean()


def hmm(scores: Tensor, transitions: Tensor) -> Tensor:
    """The forward algorithm, in log space."""
    moves = transitions.log_softmax(1)
    alpha = scores[0]
    for t in range(1, scores.size(0)):
        alpha = torch.logsumexp(alpha.unsqueeze(2) + moves, 1) + scores[t]
    return -alpha.logsumexp(1).mean()


def penalty(x: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """A critic with a gradient penalty."""
    h = x
    for w, b in zip(ws[:-1], bs[:-1]):
        h = F.softplus(h @ w + b)
    score = h @ ws[-1] + bs[-1]
    return score.mean() + 10 * (derivative(score, x).norm(dim=1) - 1).square().mean()


def helmholtz(points: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """The residual of Helmholtz's equation, for a network of sines."""
    h = points
    for w, b in zip(ws[:-1], bs[:-1]):
        h = torch.sin(h @ w + b)
    u = (h @ ws[-1] + bs[-1]).squeeze(1)
    slopes = derivative(u, points)
    laplacian = derivative(slopes[:, 0], points)[:, 0] + derivative(slopes[:, 1], points)[:, 1]
    return (laplacian + 4 * u - points.sin().prod(1)).square().mean()


WORKLOADS = {
    "gru": Workload(
        "loop", gru, lambda: (torch.randn(4, 80, 24), weight(144, 24), weight(144, 48), weight(144))
    ),
    "lorenz": Workload("loop", lorenz, lambda: (uniform(8, 3), uniform(3), 100)),
    "neural_ode": Workload("loop", neural_ode, lambda: (uniform(32, 4), *layers(4, 64, 4), 40)),
    "hmm": Workload("loop", hmm, lambda: (uniform(200, 4, 16), weight(16, 16))),
    "penalty": Workload("higher", penalty, lambda: (uniform(128, 20), *layers(20, 96, 96, 1))),
    "helmholtz": Workload(
        "higher", helmholtz, lambda: (uniform(512, 2), *layers(2, 48, 48, 48, 1))
    ),
}
