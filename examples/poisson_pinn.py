"""Solves a Poisson equation on the unit square with a physics-informed network.

The loss holds second derivatives of the network, so each training step takes a third. The whole
step is compiled, with backward() and the optimiser.
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn

import torch_anf


def solution(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points).prod(1)


class Pinn(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        layers = [nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        self.net = nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def field(self, points: Tensor) -> Tensor:
        x, y = points.unbind(1)
        return 16 * x * (1 - x) * y * (1 - y) * self.net(points)[:, 0]  # Zero on the boundary.

    def forward(self, points: Tensor, source: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(self.field(points).sum(), points, create_graph=True)
        residual = source
        for axis in range(2):
            (curve,) = torch.autograd.grad(slope[:, axis].sum(), points, create_graph=True)
            residual = residual + curve[:, axis]
        return residual.square().mean()


def train(steps: int, compiled: bool) -> float:
    """Returns the seconds that a step takes."""
    torch.manual_seed(0)
    model = Pinn()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def step(points: Tensor) -> float:
        source = 2 * math.pi**2 * solution(points)
        optimizer.zero_grad()
        loss = model(points.detach().requires_grad_(), source)
        loss.backward()
        optimizer.step()
        return loss.item()

    take_step = torch_anf.compile(step, strict=True) if compiled else step
    times = []
    for number in range(steps):
        points = torch.rand(512, 2)
        start = time.perf_counter()
        residual = take_step(points)
        times.append(time.perf_counter() - start)
        schedule.step()
        if number % max(steps // 5, 1) == 0:
            print(f"  step {number:5}  residual {residual:.2e}")
    points = torch.rand(10_000, 2)
    error = (model.field(points) - solution(points)).abs().max().item()
    step_time = sorted(times)[steps // 2]
    print(f"  largest error {error:.1e}")
    print(f"  first two steps {sum(times[:2]):.2f} s, then {1e3 * step_time:.2f} ms")
    return step_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    print("eager")
    eager = train(steps, compiled=False)
    print("torch_anf.compile(step)")
    print(f"{eager / train(steps, compiled=True):.1f}x eager")


if __name__ == "__main__":
    main()
