"""Finds the ground state of ten bosons in a trap, by variational Monte Carlo in 30 dimensions.

The kinetic energy is a Laplacian, written as one autograd.grad for each dimension. The compiler
turns those into one forward pass. Springs join the particles, so the exact energy is known.
"""

import argparse
import math

import torch
from speed import compare
from torch import Tensor, nn

import torch_anf

PARTICLES = 10
SPRING = 0.1
EXACT_ENERGY = 1.5 * (1 + (PARTICLES - 1) * math.sqrt(1 + PARTICLES * SPRING))


class WaveFunction(nn.Module):
    """Gives log psi. It starts as the ground state without the springs."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        hidden = nn.Linear(6, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        self.net = nn.Sequential(*hidden, last := nn.Linear(width, 1, bias=False))
        nn.init.zeros_(last.weight)

    def forward(self, x: Tensor) -> Tensor:
        positions = x.view(-1, PARTICLES, 3)
        centre = positions.mean(1, keepdim=True).expand_as(positions)
        shares = self.net(torch.cat([positions, centre], 2))
        return shares.sum((1, 2)) - 0.5 * x.square().sum(1)


def potential(x: Tensor) -> Tensor:
    positions = x.view(-1, PARTICLES, 3)
    gaps = positions[:, :, None] - positions[:, None]
    return 0.5 * x.square().sum(1) + 0.25 * SPRING * gaps.square().sum((1, 2, 3))


def local_energy(log_psi: nn.Module, walkers: Tensor) -> Tensor:
    x = walkers.detach().requires_grad_()
    (slope,) = torch.autograd.grad(log_psi(x).sum(), x, create_graph=True)
    laplacian = torch.zeros(len(x))
    for i in range(x.size(1)):
        (curve,) = torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)
        laplacian = laplacian + curve[:, i]
    return potential(walkers) - 0.5 * (laplacian + slope.square().sum(1))


def variance(log_psi: nn.Module, walkers: Tensor) -> Tensor:
    """In an eigenstate the local energy is the same everywhere, so this is 0."""
    return local_energy(log_psi, walkers).var()


@torch.no_grad()
def walk(log_psi: nn.Module, walkers: Tensor, moves: int) -> Tensor:
    """Metropolis moves, after which the walkers are distributed as psi squared."""
    level = log_psi(walkers)
    for _ in range(moves):
        tried = walkers + 0.25 * torch.randn_like(walkers)
        tried_level = log_psi(tried)
        accepted = torch.rand_like(level).log() < 2 * (tried_level - level)
        walkers = torch.where(accepted[:, None], tried, walkers)
        level = torch.where(accepted, tried_level, level)
    return walkers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = WaveFunction()
    walkers = torch.randn(128, 3 * PARTICLES) * math.sqrt(0.5)
    print(torch_anf.explain(variance, model, walkers))
    compiled = torch_anf.compile(variance, strict=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps)
    for step in range(steps):
        walkers = walk(model, walkers, 3)
        optimizer.zero_grad()
        loss = compiled(model, walkers)
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // 10, 1) == 0:
            print(f"step {step:5}  variance {loss.item():.2e}", flush=True)

    energy_of, means = torch_anf.compile(local_energy, strict=True), []
    for _ in range(20):
        walkers = walk(model, walkers, 20)
        means.append(energy_of(model, walkers).mean().detach())
    found, error = torch.stack(means).mean(), torch.stack(means).std() / math.sqrt(len(means))
    print(f"energy {found:.4f} +- {error:.4f}, and exactly {EXACT_ENERGY:.4f}")
    compare(variance, compiled, model, walkers)


if __name__ == "__main__":
    main()
