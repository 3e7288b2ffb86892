"""Simulators of other shapes than the science workloads, so that tuning for those can't pass.

python run.py --module simulator_workloads -s jax anf
"""

import torch
from torch import Tensor
from workloads import Workload, uniform


def garch(returns: Tensor, model: Tensor) -> Tensor:
    """A threshold volatility model's likelihood: a scalar recurrence with a branch."""
    floor, calm, panic, memory = model.unbind()
    variance = returns.new_ones([])
    total = returns.new_zeros([])
    for r in returns:
        total = total + variance.log() + r * r / variance
        if r < 0:
            variance = floor + panic * r * r + memory * variance
        else:
            variance = floor + calm * r * r + memory * variance
    return total / len(returns)


def epidemic(rates: Tensor, cases: Tensor) -> Tensor:
    """An SEIR model, as one vector of four numbers, with several steps between observations."""

    def slope(state: Tensor) -> Tensor:
        s, e, i, _ = state
        infected, ill, recovered = rates[0] * s * i, rates[1] * e, rates[2] * i
        return torch.stack([-infected, infected - ill, ill - recovered, recovered])

    state = cases.new_tensor([0.98, 0.01, 0.01, 0.0])
    loss = cases.new_zeros([])
    for seen in cases:
        for _ in range(10):
            state = state + 0.1 * slope(state + 0.05 * slope(state))
        loss = loss + (state[2] - seen).square()
    return loss


def nbody(position: Tensor, velocity: Tensor, mass: Tensor, steps: int) -> Tensor:
    """Softened gravity between all pairs of 32 bodies."""
    for _ in range(steps):
        apart = position[None] - position[:, None]
        pull = (apart.square().sum(-1) + 0.1) ** -1.5 * mass
        velocity = velocity + 0.001 * (pull[..., None] * apart).sum(1)
        position = position + 0.001 * velocity
    return position.square().mean() + velocity.square().mean()


def burgers(u: Tensor, viscosity: Tensor, steps: int) -> Tensor:
    """Burgers' equation on a ring of 256 points."""
    for _ in range(steps):
        left, right = u.roll(1), u.roll(-1)
        u = u + 0.1 * (viscosity * (left + right - 2 * u) - 0.5 * u * (right - left))
    return u.square().mean()


def gray_scott(u: Tensor, v: Tensor, rates: Tensor, steps: int) -> Tensor:
    """Reaction and diffusion on a periodic grid."""

    def laplacian(x: Tensor) -> Tensor:
        return x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1) - 4 * x

    feed, kill = 0.1 * rates
    for _ in range(steps):
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + feed * (1 - u)
        v = v + 0.08 * laplacian(v) + reaction - (feed + kill) * v
    return (u - v).square().mean()


def heat(u: Tensor, conductivity: Tensor, steps: int) -> Tensor:
    """Diffusion with fixed edges, which writes to the grid's interior."""
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        inside = u[1:-1, 1:-1] + 0.2 * conductivity * (around - 4 * u[1:-1, 1:-1])
        u = u.clone()
        u[1:-1, 1:-1] = inside
    return u.square().mean()


def cartpole(state: Tensor, gains: Tensor, steps: int) -> Tensor:
    """A linear controller's cost on 64 carts."""
    cost = state.new_zeros([])
    for _ in range(steps):
        _, speed, angle, spin = state.unbind(1)
        force = torch.tanh(state @ gains)
        sin, cos = angle.sin(), angle.cos()
        push = (force + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        state = state + 0.01 * torch.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn], 1)
        cost = cost + state.square().mean()
    return cost


def garch_args() -> tuple[Tensor, Tensor]:
    return torch.randn(2000), torch.tensor([0.1, 0.05, 0.15, 0.8], requires_grad=True)


WORKLOADS = {
    "garch": Workload("loop", garch, garch_args),
    "epidemic": Workload("loop", epidemic, lambda: (uniform(3), 0.1 * torch.rand(100))),
    "nbody": Workload("loop", nbody, lambda: (uniform(32, 3), uniform(32, 3), uniform(32), 50)),
    "burgers": Workload("loop", burgers, lambda: (uniform(256), uniform(1), 400)),
    "gray_scott": Workload(
        "loop", gray_scott, lambda: (uniform(64, 64), uniform(64, 64), uniform(2), 100)
    ),
    "heat": Workload("loop", heat, lambda: (uniform(50, 50), uniform(48, 48), 200)),
    "cartpole": Workload("loop", cartpole, lambda: (uniform(64, 4), uniform(4), 100)),
}
