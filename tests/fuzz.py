"""Compiles random programs, and compares them with CPython to third order.

    python tests/fuzz.py --first 0 --count 1000 [--small 1 | --gradients]

Each is compiled with every loop staged, with none staged, and from TorchScript if it is that. One
that fails is printed, cut down to the statements that its failure needs. One is ill-conditioned,
and does not fail, if CPython's own answers move further when its inputs change in their last bits.
"""

import argparse
import ast
import contextlib
import faulthandler
import gc
import math
import random
import runpy
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).with_name("cases")))  # As pytest's settings do.

import random_gradients
import torch
from random_python import ONLY_PYTHON, program
from torch.utils._pytree import tree_leaves

import torch_anf
from torch_anf._frontends.source import switches

SECONDS = 120  # Of the processor's time for one program, after which the run ends with a traceback.
NUDGE = 2.0**-46  # A relative error of 64 roundings.


class Call(NamedTuple):
    size: int
    trips: int
    rows: int
    order: int  # Of the highest gradient.


def calls_for(seed):
    """A new size or a higher order costs a compilation, so each program gets only some."""
    size = 17 if seed % 3 == 1 else 3  # Kernels overwrite their operands only at the larger.
    last_size = size + (seed % 5 == 0)
    rows = [(2, 2, 2), (1, 1, 1), (0, 0, 0), (3, 1, 2), (2, 0, 4)][seed // 5 % 5]
    return [Call(size, 2, rows[0], 3), Call(size, 0, rows[1], 2), Call(last_size, 3, rows[2], 1)]


@contextlib.contextmanager
def unoptimized():
    torch_anf._C.set_optimizing(False)
    try:
        yield
    finally:
        torch_anf._C.set_optimizing(True)


def are_close(a, b):
    """This is several times as quick as torch.testing."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 1e-7, 1e-7)
    if type(a) is type(b) is float:
        return math.isclose(a, b, rel_tol=1e-7, abs_tol=1e-7)
    return type(a) is type(b) and a == b


def is_within_rounding(a, b, nudged):
    """Whether `a` is no further from `b` than is the answer for nudged inputs."""
    if not type(a) is type(b) is type(nudged) or not isinstance(a, torch.Tensor | float):
        return False
    a, b, nudged = (torch.as_tensor(x, dtype=torch.float64) for x in (a, b, nudged))
    is_alike = a.shape == b.shape == nudged.shape and a.numel() > 0
    return is_alike and bool((a - b).abs().max() <= (nudged - b).abs().max())


def difference(got, want, nudged=None):
    """In words, or nothing."""
    for what in want:
        if len(got.get(what, ())) != len(want[what]):
            return f"{what}: {got.get(what)}, and CPython's is {want[what]}"
        for position, (a, b) in enumerate(zip(got[what], want[what])):
            if b is ... or are_close(a, b):
                continue
            others = (nudged or {}).get(what, ())
            if len(others) != len(want[what]) or not is_within_rounding(a, b, others[position]):
                return f"{what}: number {position} is {a}, and CPython's is {b}"
    return ""


def observe(function, call, takes_log, nudge=0.0):
    """All that a caller can see of one call."""
    generator = torch.Generator().manual_seed(call.trips)
    shape = 11, call.size, call.size
    draws = torch.randn(shape, dtype=torch.float64, generator=generator) * (3 / call.size) ** 0.5
    draws *= 1 + nudge * torch.randn(shape, dtype=torch.float64, generator=generator)
    leaves, directions = [tensor.clone().requires_grad_() for tensor in draws[:3]], draws[3:]
    state, rows, log = leaves[2].clone(), draws[-2:].flatten(0, 1)[: call.rows].clone(), []
    torch.default_generator.manual_seed(0)
    random.seed(0)
    try:
        arguments = leaves[0], leaves[1], state, call.trips, rows, *[log] * takes_log
        results, raised = tree_leaves(function(*arguments)), []
    except Exception as error:
        if type(error).__name__ != "Rejected":
            raise
        results, raised = [], [type(error.__cause__), *error.args]
    tensors = [x for x in results if isinstance(x, torch.Tensor)]
    storages = [x.untyped_storage().data_ptr() for x in (*leaves, state, *tensors)]
    seen = {
        "error": [len(raised), *raised],
        "result": [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in results],
        "results that need a gradient": [x.requires_grad or ... for x in (state, *tensors)],
        "state": [state.detach().clone()],
        "log": list(log),
        "next draws": [torch.rand(()), random.random()],
        "aliases": [storages.index(storage) for storage in storages],
    }
    loss = (state * directions[0]).sum()
    for position, result in enumerate(tensors):
        loss = loss + (result * directions[1 + position % 7]).sin().sum()
    seen["plain gradient"] = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
    if len(tensors) > 1:
        seen["gradient between results"] = between(tensors, directions[1])
    for order in range(1, call.order + 1) if call.order > 1 else ():
        is_last = order == call.order
        slopes = torch.autograd.grad(loss, leaves, create_graph=not is_last, materialize_grads=True)
        seen[f"order {order}"] = [slope.detach() for slope in slopes]
        # The leaf keeps the loss differentiable when every slope is a constant.
        loss = (torch.stack([*slopes, leaves[0]]) * directions[order : order + 4]).sum()
    return seen


def between(results, direction):
    """The gradient of the first result for each of the others.

    It is `...` where there can be none. An item of a staged list needs one if any item does.
    """
    live = [x for x in results[1:] if x.requires_grad] if results[0].requires_grad else []
    found = live and torch.autograd.grad(results[0], live, direction, True, allow_unused=True)
    slopes = {id(x): torch.zeros_like(x) if g is None else g for x, g in zip(live, found)}
    return [slopes.get(id(x), ...) for x in results[1:]]


def load(source, folder):
    """Each text gets its own file, since the front end reads it through linecache."""
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=folder, delete=False) as file:
        file.write(source)
    return runpy.run_path(file.name)["program"]


def ways(function, calls, seed, takes_log):
    """Each with what it compiles, the loops that are staged, and the calls that it makes."""
    yield "every loop staged", function, "every", calls
    # An unrolled loop is compiled again for each number of trips.
    yield "no loop staged", function, "none", [calls[2 * (seed % 2)]._replace(order=1 + seed % 2)]
    if not takes_log:
        yield (
            "scripted",
            torch.jit.script(function),
            "long",
            [x._replace(order=1) for x in calls[:2]],
        )
    if seed % 8 == 1:
        yield "unoptimised", function, "every", calls[:1]


def check(source, folder, seed=0, only=""):
    """One of passed, fell back, ill-conditioned, invalid and failed, with the reason.

    A program that has fallen back has still given CPython's results. `only` names one way.
    """
    function, calls = load(source, folder), calls_for(seed)
    takes_log = "log" in function.__code__.co_varnames[: function.__code__.co_argcount]
    rounded = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            wanted = {}
            plans = [x for x in ways(function, calls, seed, takes_log) if only in ("", x[0])]
            runs = [(given, call) for _, given, _, its_calls in plans for call in its_calls]
            for given, call in sorted(runs, key=lambda run: -run[1].order):
                if (given, call[:3]) not in wanted:
                    with torch.jit.optimized_execution(False):
                        wanted[given, call[:3]] = observe(given, call, takes_log)
        except Exception as error:
            return "invalid", repr(error)
        for way, given, loops, its_calls in plans:
            compiled = torch_anf.compile(given)
            mode = unoptimized if way == "unoptimised" else contextlib.nullcontext
            for call in dict.fromkeys(its_calls):
                try:
                    with switches.staging(loops), mode():
                        got = observe(compiled, call, takes_log)
                except Exception as error:
                    return "failed", f"{type(error).__name__}: {way}, {call}, {error}"
                want = {what: wanted[given, call[:3]].get(what, ()) for what in got}
                if not (rounding := difference(got, want)):
                    continue
                rounded = rounding
                with torch.jit.optimized_execution(False):
                    nudged = observe(given, call, takes_log, NUDGE)
                if words := difference(got, want, nudged):
                    what, _, rest = words.partition(":")
                    return "failed", f"{what}: {way}, {call},{rest}"
    fallbacks = [str(x.message) for x in caught if x.category is torch_anf.FallbackWarning]
    if fallbacks and not any(text in source for text in ONLY_PYTHON):
        return "fell back", fallbacks[0].partition("cannot compile ")[2].partition("; it runs")[0]
    return ("ill-conditioned", rounded) if rounded else ("passed", "")


def smaller(source):
    """The program less one statement, or with a part of a block or expression for the whole."""
    prelude, text = source[: (start := source.index("def program("))], source[start:]
    nodes = list(ast.walk(ast.parse(text)))
    for position in sorted(range(2, len(nodes)), key=lambda i: isinstance(nodes[i], ast.expr)):
        for choice in range(3):
            tree = ast.parse(text)
            node = list(ast.walk(tree))[position]
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                break  # Without its counter, a `while` may never end.
            if isinstance(node, ast.stmt):
                options = [[], getattr(node, "body", None), getattr(node, "orelse", None) or None]
            elif isinstance(node, ast.BinOp | ast.Call | ast.IfExp | ast.Subscript):
                options = [ast.Name("x"), getattr(node, "left", None), getattr(node, "right", None)]
            else:
                break
            if options[choice] is not None:
                yield prelude + ast.unparse(Replace(node, options[choice]).visit(tree)) + "\n"


class Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def reduce(source, folder, budget, seed=0):
    """Takes smaller programs while they fail in the same way, for at most `budget` tries."""

    def symptom(text, only=""):
        with contextlib.suppress(SyntaxError):
            outcome, reason = check(text, folder, seed, only)
            return outcome, reason.partition(",")[0]

    original, skipped, candidates = symptom(source), 0, list(smaller(source))
    way = original[1].partition(": ")[2]
    for _ in range(budget):
        if skipped >= len(candidates):
            break
        if symptom(candidates[skipped], way) == original:
            source = candidates[skipped]
            candidates = list(smaller(source))
        else:
            skipped += 1
    return source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--tries", type=int, default=200, help="for cutting down each failure")
    parser.add_argument("--small", type=int, help="with at most so many loops, branches and defs")
    parser.add_argument("--gradients", action="store_true", help="nested gradients over rows")
    options = parser.parse_args()
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.register(signal.SIGVTALRM, chain=True)
    outcomes = Counter()
    for seed in range(options.first, options.first + options.count):
        print(f"seed {seed}: {dict(outcomes)}", end="\r", file=sys.stderr)
        source = (
            random_gradients.program(seed) if options.gradients else program(seed, options.small)
        )
        with tempfile.TemporaryDirectory() as folder:
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            if options.gradients:
                outcome, reason = random_gradients.check(load(source, Path(folder)))
            else:
                outcome, reason = check(source, Path(folder), seed)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            outcomes[outcome] += 1
            if reason:
                print(f"\nseed {seed} {outcome}: {' '.join(reason.split())[:300]}", flush=True)
            if outcome == "failed" and options.tries:
                tries = 0 if options.gradients else options.tries  # Those are short already.
                reduced = reduce(source, Path(folder), tries, seed) if tries else source
                print(reduced[reduced.index("def program(") :], flush=True)
        if seed == options.first:
            gc.freeze()  # Collections would otherwise walk all of torch's modules.
    print(f"\n{dict(outcomes)}")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
