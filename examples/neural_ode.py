"""Learns the vector field of a spiral by differentiating through an adaptive ODE solver.

The solver's loop and its choice to accept a step depend on tensor values. Both are compiled as they
are, so the number of steps changes during training and nothing compiles again.
"""

import argparse
from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from speed import compare
from torch import Tensor, nn

import torch_anf

Field = Callable[[Tensor], Tensor]
INTERVAL = 0.1  # Between observations.


def spiral(y: Tensor) -> Tensor:
    return y**3 @ torch.tensor([[-0.1, 2.0], [-2.0, -0.1]])


def advance(field: Field, y: Tensor, tolerance: float) -> Tensor:
    """Integrates over one interval by the Bogacki-Shampine method."""
    left = step = torch.tensor(INTERVAL)
    k1 = field(y)
    while left > 0:
        step = torch.minimum(step, left)
        k2 = field(y + step / 2 * k1)
        k3 = field(y + step * 3 / 4 * k2)
        proposal = y + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = field(proposal)
        error = (step * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72).detach().abs().max() / tolerance
        if error <= 1:
            y, k1, left = proposal, k4, left - step
        step = step * (0.9 * error ** (-1 / 3)).clamp(0.2, 5)
    return y


def solve(field: Field, y: Tensor, count: int, tolerance: float = 1e-3) -> Tensor:
    path = [y]
    for _ in range(count - 1):
        y = advance(field, y, tolerance)
        path.append(y)
    return torch.stack(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--plot", default="neural_ode.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    observed = solve(spiral, torch.tensor([1.5, 0.0]), 150, tolerance=1e-5)
    pieces = observed.unfold(0, 10, 1).permute(2, 0, 1)  # Time, piece, coordinate.
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))

    def misfit(piece: Tensor) -> Tensor:
        return (solve(net, piece[0], len(piece)) - piece).abs().mean()

    compiled = torch_anf.compile(misfit, strict=True)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.steps)
    for step in range(options.steps):
        optimizer.zero_grad()
        loss = compiled(pieces[:, torch.randint(pieces.size(1), (16,))])
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step:5}  loss {loss.item():.2e}", flush=True)

    found = solve(net, observed[0], len(observed)).detach()
    print(f"relative error {(found - observed).norm() / observed.norm():.2e} on the whole spiral")
    compare(misfit, compiled, pieces[:, torch.arange(0, 128, 8)])

    plt.plot(*observed.T, "k.", label="observed")
    plt.plot(*found.T, label="learned, from the first point")
    plt.gca().set(aspect="equal", title="A neural ODE")
    plt.legend(loc="upper center", bbox_to_anchor=(0.5, -0.05), ncols=2)
    plt.savefig(options.plot)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
