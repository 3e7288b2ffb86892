"""Learns a predator-prey system through torchdiffeq's odeint, unmodified.

The library's solver is compiled with the network, and its loop over steps stays a loop. With
--adjoint, so is the solver that it runs in backward. It needs: pip install torchdiffeq
"""

import argparse

import matplotlib.pyplot as plt
import torch
from speed import compare
from torch import Tensor, nn
from torchdiffeq import odeint, odeint_adjoint

import torch_anf

TIMES = torch.linspace(0, 12, 121)
WINDOW = 12  # Observations in each piece that is trained on.


def lotka_volterra(t: Tensor, y: Tensor) -> Tensor:
    """The rates of the logarithms of the two populations."""
    prey, predators = y.exp().unbind(-1)
    return torch.stack([1 - predators, prey - 1], -1)


class Field(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--method", default="rk4", help="one of torchdiffeq's, such as dopri5")
    parser.add_argument("--adjoint", action="store_true", help="use odeint_adjoint")
    parser.add_argument("--plot", default="torchdiffeq_ode.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    starts = torch.tensor([[0.4, 0.0], [0.7, 0.0], [1.0, 0.0]])
    observed = odeint(lotka_volterra, starts, TIMES)  # Time, orbit, species.
    pieces = observed.unfold(0, WINDOW, 1).flatten(0, 1).permute(2, 0, 1)  # Time, piece, species.
    field, solve = Field(), odeint_adjoint if options.adjoint else odeint

    def misfit(piece: Tensor, times: Tensor) -> Tensor:
        path = solve(field, piece[0], times, method=options.method, rtol=1e-4, atol=1e-5)
        return (path - piece).abs().mean()

    compiled = torch_anf.compile(misfit, strict=True)
    optimizer = torch.optim.Adam(field.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-2, options.steps)
    for step in range(options.steps):
        optimizer.zero_grad()
        loss = compiled(pieces[:, torch.randint(pieces.size(1), (16,))], TIMES[:WINDOW])
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step:5}  loss {loss.item():.2e}", flush=True)

    with torch.no_grad():
        found = odeint(field, starts, TIMES, rtol=1e-5, atol=1e-6)
    print(f"relative error {(found - observed).norm() / observed.norm():.2e} on the whole orbits")
    compare(misfit, compiled, pieces[:, torch.arange(0, 320, 20)], TIMES[:WINDOW])

    plt.plot(TIMES, observed[:, -1].exp(), "k.", label=["observed", None])
    plt.plot(TIMES, found[:, -1].exp(), label=["prey, learned", "predators, learned"])
    plt.gca().set(xlabel="time", ylabel="population", title="A neural ODE through torchdiffeq")
    plt.legend()
    plt.savefig(options.plot)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
