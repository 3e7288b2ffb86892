"""Trains a recursive network to evaluate expressions such as max(3, min(7, 5)).

Each tree has another shape. It arrives as lists of ints, which are run-time data, so the recursion
is compiled once and serves them all.
"""

import argparse
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from speed import compare
from torch import Tensor, nn

import torch_anf

OPERATIONS = [max, min, lambda a, b: (a + b) // 2]


class Tree(NamedTuple):
    """Each list has an entry for each node, and the root comes last."""

    symbols: list[int]  # A digit, or an operation's index.
    lefts: list[int]  # -1 for a digit.
    rights: list[int]


def random_tree(digits: int) -> tuple[Tree, Tensor]:
    """An expression with this many digits, and its value."""
    nodes = []

    def grow(digits: int) -> tuple[int, int]:
        if digits == 1:
            nodes.append((value := random.randrange(10), -1, -1))
        else:
            split, symbol = random.randrange(1, digits), random.randrange(len(OPERATIONS))
            (left, a), (right, b) = grow(split), grow(digits - split)
            value = OPERATIONS[symbol](a, b)
            nodes.append((symbol, left, right))
        return len(nodes) - 1, value

    _, value = grow(digits)
    return Tree(*map(list, zip(*nodes))), torch.tensor(float(value))


class TreeNetwork(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.digits = nn.Parameter(0.1 * torch.randn(10, width))
        self.operations = nn.Parameter(0.1 * torch.randn(len(OPERATIONS), 4 * width))
        self.mix, self.merge = nn.Linear(2 * width, 4 * width), nn.Linear(4 * width, width)
        self.readout = nn.Linear(width, 1)

    def encode(self, tree: Tree, node: int) -> Tensor:
        if tree.lefts[node] < 0:
            return self.digits[tree.symbols[node]]
        left, right = self.encode(tree, tree.lefts[node]), self.encode(tree, tree.rights[node])
        hidden = self.mix(torch.cat([left, right])) + self.operations[tree.symbols[node]]
        return self.merge(hidden.relu()).tanh()

    def evaluate(self, tree: Tree) -> Tensor:
        return 4.5 + 4.5 * self.readout(self.encode(tree, len(tree.symbols) - 1))[0]

    def forward(self, tree: Tree, value: Tensor) -> Tensor:
        return F.smooth_l1_loss(self.evaluate(tree), value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps

    random.seed(0)
    torch.manual_seed(0)
    model = TreeNetwork()
    compiled = torch_anf.compile(model, strict=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss = sum(compiled(*random_tree(random.randint(2, 12))) for _ in range(8)) / 8
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // 10, 1) == 0:
            print(f"step {step:5}  loss {loss.item():.2e}", flush=True)

    larger = [random_tree(20) for _ in range(200)]
    right = sum(bool(model.evaluate(tree).round() == value) for tree, value in larger)
    print(f"right on {right / len(larger):.0%} of trees that are larger than any it has seen")
    compare(model, compiled, *larger[0])


if __name__ == "__main__":
    main()
