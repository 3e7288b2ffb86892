"""Compiles random programs, and compares them with eager to third order.

    python tests/fuzz.py --first 0 --count 1000 [--small 1]

Each is run optimised on the VM's raw tier, and unoptimised on its ATen tier. One that fails is
printed, cut down to the statements that its failure needs.
"""

import argparse
import ast
import contextlib
import faulthandler
import gc
import re
import runpy
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from random_programs import program

import torch_anf

TRIP_COUNTS = (2, 0, 3)
SECONDS = 120  # Of the processor's time for one program, after which the run ends with a traceback.


@contextlib.contextmanager
def unoptimized():
    torch_anf._C.set_optimizing(False)
    try:
        yield
    finally:
        torch_anf._C.set_optimizing(True)


def difference(got, want):
    """In words, or nothing. This is several times as quick as torch.testing."""
    for position, (a, b) in enumerate(zip(got, want, strict=True)):
        if (a is None) != (b is None):
            return f"number {position} is {a}, and eager's is {b}"
        if a is not None and not (a.shape == b.shape and torch.allclose(a, b, 1e-7, 1e-7)):
            return f"number {position} is {a.tolist()}, and eager's is {b.tolist()}"
    return ""


def observe(function, size, trips):
    """The result, the written argument, and three orders of gradients."""
    generator = torch.Generator().manual_seed(trips)
    draws = (
        torch.randn(10, size, size, dtype=torch.float64, generator=generator) * (3 / size) ** 0.5
    )
    leaves, directions = [tensor.clone().requires_grad_() for tensor in draws[:3]], draws[3:]
    state = leaves[2].clone()
    out = function(leaves[0], leaves[1], state, trips)
    seen = {"result": [out.detach().clone()], "state": [state.detach().clone()]}
    loss = (out * directions[0]).sin().sum() + (state * directions[1]).sum()
    seen["plain gradient"] = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
    for order in (1, 2, 3):
        slopes = torch.autograd.grad(loss, leaves, create_graph=order < 3, materialize_grads=True)
        seen[f"order {order}"] = [slope.detach() for slope in slopes]
        # The leaf keeps the loss differentiable when every slope is a constant.
        loss = (torch.stack([*slopes, leaves[0]]) * directions[order : order + 4]).sum()
    return seen


def load(source, folder):
    """Each text gets its own file, since the front end reads it through linecache."""
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=folder, delete=False) as file:
        file.write(source)
    names = runpy.run_path(file.name)
    return names["program"], names["SIZE"]


def check(source, folder, both_ways=True):
    """One of passed, refused, invalid and failed, with the reason."""
    function, size = load(source, folder)
    reads_count = len(re.findall(r"\bn\b", source)) > 1
    counts = TRIP_COUNTS if reads_count else TRIP_COUNTS[:1]
    try:
        wanted = [observe(function, size, trips) for trips in counts]
    except Exception as error:
        return "invalid", repr(error)
    compiled = torch_anf.compile(function, strict=True)
    ways = [("optimised", contextlib.nullcontext), ("unoptimised", unoptimized)]
    for way, mode in ways if both_ways else ways[:1]:
        for trips, want in zip(counts, wanted):
            try:
                with mode():
                    got = observe(compiled, size, trips)
            except torch_anf.UnsupportedError as error:
                return "refused", str(error).partition("cannot compile ")[2]
            except Exception as error:
                return "failed", f"{type(error).__name__}: {error}"
            for what in want:
                if words := difference(got[what], want[what]):
                    return "failed", f"{what}: {way} with n={trips}, {words}"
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
    parser.add_argument("--small", type=int, help="with at most so many loops, branches and defs")
    parser.add_argument("--both-every", type=int, default=1, help="the rest run only optimised")
    options = parser.parse_args()
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.register(signal.SIGVTALRM, chain=True)
    outcomes = Counter()
    for seed in range(options.first, options.first + options.count):
        print(f"seed {seed}: {dict(outcomes)}", end="\r", file=sys.stderr)
        source = program(seed, options.small)
        with tempfile.TemporaryDirectory() as folder:
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            outcome, reason = check(source, Path(folder), seed % options.both_every == 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            outcomes[outcome] += 1
            if outcome != "passed":
                print(f"\nseed {seed} {outcome}: {' '.join(reason.split())[:300]}", flush=True)
            if outcome == "failed" and options.tries:
                print(reduce(source, Path(folder), options.tries), flush=True)
        if seed == options.first:
            gc.freeze()  # Collections would otherwise walk all of torch's modules.
    print(f"\n{dict(outcomes)}")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
