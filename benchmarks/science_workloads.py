"""Simulators and high derivatives as scientists write them, in the form of workloads.py."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import grad, hessian, jacfwd, vmap
from workloads import Workload, derivative, layers, tanh_net, uniform


def kalman(ys: Tensor, move: Tensor, view: Tensor, log_q: Tensor, log_r: Tensor) -> Tensor:
    """A Kalman filter's negative log-likelihood: tiny float64 linear algebra in a long loop."""
    q, r = torch.diag(log_q.exp()), torch.diag(log_r.exp())
    mean = ys.new_zeros(move.size(0))
    cov = torch.eye(move.size(0), dtype=ys.dtype, device=ys.device)
    total = ys.new_zeros([])
    for y in ys:
        mean, cov = move @ mean, move @ cov @ move.T + q
        miss = y - view @ mean
        root = torch.linalg.cholesky(view @ cov @ view.T + r)
        gain = torch.cholesky_solve(view @ cov, root).T
        white = torch.linalg.solve_triangular(root, miss[:, None], upper=False)
        total = total + 0.5 * white.square().sum() + root.diagonal().log().sum()
        mean, cov = mean + gain @ miss, cov - gain @ view @ cov
        cov = 0.5 * (cov + cov.T)
    return total / len(ys)


def kalman_args() -> tuple[Any, ...]:
    move = 0.8 * torch.eye(4) + 0.05 * torch.randn(4, 4)
    learned = move, torch.randn(2, 4), torch.randn(4), torch.randn(2)
    return torch.randn(300, 2).double(), *(x.double().requires_grad_() for x in learned)


def wave(slowness: Tensor, pulse: Tensor, recorded: Tensor) -> Tensor:
    """Waveform inversion: a five-point stencil, a point source and a line of receivers."""
    courant = 0.2 / (1.0 + slowness)
    now, before = torch.zeros_like(slowness), torch.zeros_like(slowness)
    traces = []
    for t in range(pulse.size(0)):
        p = F.pad(now, (1, 1, 1, 1))
        laplacian = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4.0 * now
        now, before = 2.0 * now - before + courant * laplacian, now
        now[8, 48] += pulse[t]
        traces.append(now[2])
    return (torch.stack(traces) - recorded).square().mean()


def wave_args() -> tuple[Any, ...]:
    return uniform(96, 96), torch.sin(0.3 * torch.arange(200)), 0.1 * torch.randn(200, 96)


def heston(noise: Tensor, spot: Tensor, variance: Tensor, model: Tensor) -> Tensor:
    """An Asian option's price by Monte Carlo, for its sensitivities: 2,048 independent paths."""
    rate, speed, level, spread = model.unbind()
    dt = 1.0 / noise.size(0)
    price, v = spot.expand(noise.size(2)), variance.expand(noise.size(2))
    total = torch.zeros_like(price)
    for z in noise:
        shock = torch.sqrt(v * dt)
        price = price * torch.exp((rate - 0.5 * v) * dt + shock * z[0])
        v = (v + speed * (level - v) * dt + spread * shock * (0.8 * z[1] - 0.6 * z[0])).abs() + 1e-4
        total = total + price
    return F.softplus(total * dt - 1.0, beta=20.0).mean()


def heston_args() -> tuple[Any, ...]:
    learned = 1.0, 0.09, [0.03, 2.0, 0.09, 0.1]
    return torch.randn(128, 2, 2048), *(torch.tensor(x, requires_grad=True) for x in learned)


def leapfrog(q: Tensor, p: Tensor, seen: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """A learned potential rolled out in time: an inner gradient on every trip."""
    q = q.detach().requires_grad_()
    loss = q.new_zeros([])
    for target in seen:
        hidden = torch.tanh(torch.tanh(q @ ws[0] + bs[0]) @ ws[1] + bs[1])
        p = p - 0.05 * derivative(hidden @ ws[2], q)
        q = q + 0.05 * p
        loss = loss + F.mse_loss(q, target)
    return loss


def leapfrog_args() -> tuple[Any, ...]:
    ws, bs = layers(2, 32, 32, 1)
    return torch.randn(16, 2), torch.randn(16, 2), torch.randn(60, 16, 2), ws, bs[:-1]


def poisson(points: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """A Laplacian in 16 dimensions, by one reverse pass for each."""
    x = points.detach().requires_grad_()
    u = tanh_net(x, ws, bs)[:, 0]
    slope = derivative(u, x)
    laplacian = sum(derivative(slope[:, i], x)[:, i] for i in range(x.size(1)))
    return (laplacian + u - points.sum(1)).square().mean()


def poisson_for(points: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """The same, with a `for` statement."""
    x = points.detach().requires_grad_()
    residual = tanh_net(x, ws, bs)[:, 0]
    slope = derivative(residual, x)
    for i in range(x.size(1)):
        residual = residual + derivative(slope[:, i], x)[:, i]
    return (residual - points.sum(1)).square().mean()


def poisson_args() -> tuple[Any, ...]:
    return torch.rand(512, 16), *layers(16, 64, 64, 64, 1)


def navier(points: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """Navier-Stokes from a stream function: training it takes a fourth derivative."""
    x, y, t = (points[:, i : i + 1].detach().requires_grad_() for i in range(3))
    stream, pressure = tanh_net(torch.cat([x, y, t], 1), ws, bs).split(1, 1)
    u, v = derivative(stream, y), -derivative(stream, x)
    loss = (u.square() + v.square() + pressure.square()).mean()
    for w, along in ((u, x), (v, y)):
        w_x, w_y = derivative(w, x), derivative(w, y)
        inertia = derivative(w, t) + u * w_x + v * w_y
        friction = 0.01 * (derivative(w_x, x) + derivative(w_y, y))
        loss = loss + (inertia + derivative(pressure, along) - friction).square().mean()
    return loss


def lagrangian(q: Tensor, rate: Tensor, seen: Tensor, ws: list[Tensor], bs: list[Tensor]) -> Tensor:
    """A Lagrangian network, written with torch.func: a Hessian and a solve for each sample."""

    def action(q: Tensor, rate: Tensor) -> Tensor:
        hidden = torch.tanh(torch.tanh(torch.cat([q, rate]) @ ws[0] + bs[0]) @ ws[1] + bs[1])
        return (hidden @ ws[2])[0] + 2.0 * rate.square().sum()

    def acceleration(q: Tensor, rate: Tensor) -> Tensor:
        force = grad(action)(q, rate) - jacfwd(grad(action, 1))(q, rate) @ rate
        return torch.linalg.solve(hessian(action, 1)(q, rate), force)

    return F.mse_loss(vmap(acceleration)(q, rate), seen)


def lagrangian_args() -> tuple[Any, ...]:
    ws, bs = layers(6, 64, 64, 1)
    return *(torch.randn(256, 3) for _ in range(3)), ws, bs[:-1]


WORKLOADS = {
    "kalman": Workload("loop", kalman, kalman_args),
    "wave": Workload("loop", wave, wave_args),
    "heston": Workload("loop", heston, heston_args),
    "leapfrog": Workload("loop", leapfrog, leapfrog_args),
    "poisson": Workload("higher", poisson, poisson_args),
    "poisson_for": Workload("higher", poisson_for, poisson_args),
    "navier": Workload("higher", navier, lambda: (torch.rand(1024, 3), *layers(3, *[32] * 4, 2))),
    "lagrangian": Workload("higher", lagrangian, lagrangian_args),
}
