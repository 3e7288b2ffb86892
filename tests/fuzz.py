"""Compiles random programs, and compares them with eager to third order on both tiers of the VM.

    python tests/fuzz.py --first 0 --count 1000

Each program that fails is printed, cut down to the statements that its failure needs.
"""

import argparse
import ast
import contextlib
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from random_programs import program
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_anf

TRIP_COUNTS = (2, 0, 3)


class Watching(TorchDispatchMode):
    """Under any dispatch mode the VM makes ATen calls, and runs no kernel of its own."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def observe(function, trips):
    """The result, the written argument, and three orders of gradients."""
    generator = torch.Generator().manual_seed(trips)
    x, y, start, *directions = torch.randn(9, 3, 3, dtype=torch.float64, generator=generator)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, y, start)]
    state = leaves[2].clone()
    out = function(leaves[0], leaves[1], state, trips)
    seen = {"result": out.detach().clone(), "state": state.detach().clone()}
    loss = (out * directions[0]).sin().sum() + (state * directions[1]).sum()
    seen["plain gradient"] = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
    for order in (1, 2, 3):
        slopes = torch.autograd.grad(loss, leaves, create_graph=order < 3, materialize_grads=True)
        seen[f"order {order}"] = [slope.detach() for slope in slopes]
        loss = sum((g * d).sum() for g, d in zip(slopes, directions[order:])) + 0 * leaves[0].sum()
    return seen


def load(source, folder):
    """Each text gets its own file, since the front end reads it through linecache."""
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=folder, delete=False) as file:
        file.write(source)
    return runpy.run_path(file.name)["program"]


def check(source, folder):
    """One of passed, refused, invalid and failed, with the reason."""
    function = load(source, folder)
    try:
        wanted = [observe(function, trips) for trips in TRIP_COUNTS]
    except Exception as error:
        return "invalid", repr(error)
    compiled = torch_anf.compile(function, strict=True)
    for tier, mode in (("raw", contextlib.nullcontext), ("ATen", Watching)):
        for trips, want in zip(TRIP_COUNTS, wanted):
            try:
                with mode():
                    got = observe(compiled, trips)
            except torch_anf.UnsupportedError as error:
                return "refused", str(error).partition("cannot compile ")[2]
            except Exception as error:
                return "failed", f"{type(error).__name__}: {error}"
            for what in want:
                try:
                    assert_close(got[what], want[what], rtol=1e-7, atol=1e-7)
                except (AssertionError, TypeError) as error:
                    return "failed", f"{what}: on the {tier} tier with n={trips}, {error}"
    return "passed", ""


def smaller(source):
    """The program less one statement, or with a part of a block or expression for the whole."""
    count = len(list(ast.walk(ast.parse(source).body[-1])))
    for position in range(1, count):
        for choice in range(3):
            tree = ast.parse(source)
            node = list(ast.walk(tree.body[-1]))[position]
            if isinstance(node, ast.stmt):
                options = [[], getattr(node, "body", None), getattr(node, "orelse", None) or None]
            elif isinstance(node, ast.BinOp | ast.Call | ast.IfExp | ast.Subscript):
                options = [ast.Name("x"), getattr(node, "left", None), getattr(node, "right", None)]
            else:
                break
            if options[choice] is not None:
                yield ast.unparse(Replace(node, options[choice]).visit(tree)) + "\n"


class Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def reduce(source, folder, budget):
    """Takes smaller programs while they fail in the same way, for at most `budget` tries."""

    def symptom(text):
        with contextlib.suppress(SyntaxError):
            outcome, reason = check(text, folder)
            return outcome, reason.partition(":")[0]

    original, skipped = symptom(source), 0
    for _ in range(budget):
        candidates = list(smaller(source))
        if skipped >= len(candidates):
            break
        if symptom(candidates[skipped]) == original:
            source = candidates[skipped]
        else:
            skipped += 1
    return source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--tries", type=int, default=200, help="for cutting down each failure")
    options = parser.parse_args()
    outcomes = Counter()
    for seed in range(options.first, options.first + options.count):
        print(f"seed {seed}: {dict(outcomes)}", end="\r", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            outcome, reason = check(program(seed), Path(folder))
            outcomes[outcome] += 1
            if outcome == "refused":
                print(f"\nseed {seed} was refused: {reason}", flush=True)
            if outcome == "failed":
                print(f"\nseed {seed}: {' '.join(reason.split())[:300]}", flush=True)
                if options.tries:
                    print(reduce(program(seed), Path(folder), options.tries), flush=True)
    print(f"\n{dict(outcomes)}")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
