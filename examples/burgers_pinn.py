"""Solves Burgers' equation, u_t + u u_x = nu u_xx, with a physics-informed network.

A sine wave steepens into a shock. The answer is checked against the exact Cole-Hopf solution.
"""

import argparse
import math

import matplotlib.pyplot as plt
import numpy as np
import torch
from speed import compare
from torch import Tensor, nn

import torch_anf

VISCOSITY = 0.01 / math.pi


def exact(t: Tensor, x: Tensor) -> Tensor:
    """The Cole-Hopf integrals, by Gauss-Hermite quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(100))
    y = math.pi * (x[:, None] - (4 * VISCOSITY * t[:, None]).sqrt() * nodes)
    shares = (weights.log() - y.cos() / (2 * math.pi * VISCOSITY)).softmax(1)
    return -(shares * y.sin()).sum(1).float()


class Burgers(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        hidden = [x for _ in range(3) for x in (nn.Linear(width, width), nn.Tanh())]
        self.net = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    def velocity(self, t: Tensor, x: Tensor) -> Tensor:
        """It starts as -sin(pi x) and stays 0 at both walls, whatever the weights are."""
        change = self.net(torch.stack([2 * t - 1, 4 * x], 1))[:, 0]
        return t * (1 - x * x) * change - torch.sin(math.pi * x)

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        t, x = t.detach().requires_grad_(), x.detach().requires_grad_()
        u = self.velocity(t, x)
        u_t, u_x = torch.autograd.grad(u.sum(), (t, x), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - VISCOSITY * u_xx).square().mean()


def sample(count: int = 1024) -> tuple[Tensor, Tensor]:
    """Times and places, most of them near the shock at x = 0."""
    spread = 2 * torch.rand(count) - 1
    return torch.rand(count), 0.1 * spread + 0.9 * spread**3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--plot", default="burgers.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Burgers()
    compiled = torch_anf.compile(model, strict=True)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.steps)
    for step in range(options.steps):
        optimizer.zero_grad()
        loss = compiled(*sample())
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step:5}  residual {loss.item():.2e}", flush=True)

    t, x = torch.cartesian_prod(torch.linspace(0.25, 1, 4), torch.linspace(-1, 1, 400)).unbind(1)
    found, wanted = model.velocity(t, x).detach(), exact(t, x)
    print(f"relative error {(found - wanted).norm() / wanted.norm():.2e}")
    compare(model, compiled, *sample())

    for time in t.unique():
        plt.plot(x[t == time], found[t == time], linewidth=3, label=f"network, t = {time:.2f}")
    plt.plot(x[:400], wanted.view(4, 400).T, "k:", label=["exact", None, None, None])
    plt.gca().set(xlabel="x", ylabel="u", title="Burgers' equation")
    plt.legend()
    plt.savefig(options.plot)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
