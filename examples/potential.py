"""Fits an interatomic potential to the forces in small metal clusters.

Forces are the gradient of the energy, so each training step takes a second derivative.
"""

import argparse
from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from speed import compare
from torch import Tensor, nn

import torch_anf

CORNERS = torch.cartesian_prod(*[torch.arange(2.0)] * 3)
OTHERS = torch.tensor([[j for j in range(8) if j != i] for i in range(8)])


def clusters(count: int) -> Tensor:
    """Cubes of eight atoms, each shaken out of its place."""
    return CORNERS + 0.2 * (torch.rand(count, 8, 3) - 0.5)


def distances(positions: Tensor) -> Tensor:
    return (positions[:, :, None] - positions[:, OTHERS]).square().sum(3).sqrt()


def gupta(positions: Tensor) -> Tensor:
    """The energy to be learned: pairs repel, and each atom is bound by its neighbours' density."""
    stretch = distances(positions) - 1
    return (0.2 * (-10 * stretch).exp().sum(2) - 1.8 * (-8 * stretch).exp().sum(2).sqrt()).sum()


def forces(energy: Callable[[Tensor], Tensor], positions: Tensor) -> Tensor:
    positions = positions.detach().requires_grad_()
    return -torch.autograd.grad(energy(positions), positions, create_graph=True)[0]


class Potential(nn.Module):
    """Each atom sums messages from its neighbours, and turns the sum into its energy."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.7, 2.0, 16))
        self.message = nn.Sequential(nn.Linear(16, width), nn.SiLU())
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def energy(self, positions: Tensor) -> Tensor:
        basis = (-30 * (distances(positions)[..., None] - self.centres).square()).exp()
        return self.readout(self.message(basis).sum(2)).sum()

    def forward(self, positions: Tensor, wanted: Tensor) -> Tensor:
        return (forces(self.energy, positions) - wanted).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--plot", default="potential.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    positions, unseen = clusters(4096), clusters(256)
    labels = forces(gupta, positions).detach()
    model = Potential()
    compiled = torch_anf.compile(model, strict=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.steps)
    for step in range(options.steps):
        batch = torch.randint(len(positions), (16,))
        optimizer.zero_grad()
        loss = compiled(positions[batch], labels[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step:5}  loss {loss.item():.2e}", flush=True)

    found, wanted = (forces(f, unseen).detach().flatten() for f in (model.energy, gupta))
    print(f"relative error {(found - wanted).norm() / wanted.norm():.2e} on unseen clusters")
    compare(model, compiled, positions[:16], labels[:16])

    plt.scatter(wanted, found, s=2)
    plt.gca().set(xlabel="true force", ylabel="predicted force", title="Unseen clusters")
    plt.savefig(options.plot)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
