"""Gives the traced backward of an autograd.Function the grad mode that it has in eager.

Dynamo traces a backward under `no_grad` and leaves that in the graph, so a second derivative
silently misses it. The user's own `no_grad` changed nothing during that trace and left no node,
so it is read back from the stack and the source. Where the source leaves it in doubt, a second
derivative raises.
"""

import ast
import functools
import linecache
import os

import torch
from torch import fx

from torch_anf import _compat
from torch_anf._capture.fallback import Location, frames

_NO_GRAD = ("no_grad()", "no_grad", "inference_mode()", "set_grad_enabled(False)")
# The names of the contexts that leave grad mode alone, or leave a node if they change it.
_HARMLESS = ("enable_grad", "autocast", "sdpa_kernel", "record_function", "device", "nullcontext")


def restore_grad_modes(module: fx.GraphModule) -> None:
    """Rewrites each backward in place, so that a graph that falls back is right too."""
    for owner in module.modules():
        for node in owner.graph.nodes if isinstance(owner, fx.GraphModule) else ():
            if _compat.MARKERS.get(getattr(node.target, "__name__", "")) == "apply_function":
                outer = len(frames(node.meta.get("stack_trace") or ""))
                _restore(getattr(owner, node.args[1].target), outer)


def is_once_differentiable(backward: object) -> bool:
    return isinstance(backward, fx.GraphModule) and bool(backward.meta.get("once_differentiable"))


def doubtful_line(backward: object) -> Location | None:
    """One that may run with grad mode off, for all that can be told."""
    return backward.meta.get("doubtful_line") if isinstance(backward, fx.GraphModule) else None


def _restore(backward: fx.GraphModule, outer_frames: int) -> None:
    if "once_differentiable" in backward.meta:
        return
    backward.meta["once_differentiable"] = False
    graph, nodes = backward.graph, [n for n in backward.graph.nodes if n.op != "placeholder"]
    with graph.inserting_before(nodes[0]):
        ambient = graph.call_function(torch.is_grad_enabled)
    traced = False
    current: fx.Node | bool = ambient
    for node in nodes:
        if node.target is _compat.set_grad_enabled:
            traced = bool(node.args[0])
            graph.erase_node(node)
            continue
        stack = frames(node.meta.get("stack_trace") or "")[outer_frames:]
        once = any(_is_once_wrapper(*frame) for frame in stack)
        backward.meta["once_differentiable"] |= once
        modes = [_keeps_grad(at) for at, _ in stack]
        wanted: fx.Node | bool = ambient
        if node.op != "output" and (traced or once or False in modes):
            wanted = traced
        elif node.op != "output" and None in modes:
            backward.meta["doubtful_line"] = stack[modes.index(None)][0]
        if wanted is not current:
            with graph.inserting_before(node):
                graph.call_function(_compat.set_grad_enabled, (wanted,))
            current = wanted
    backward.recompile()


def _is_once_wrapper(location: Location, function: str) -> bool:
    return function == "wrapper" and location.file.endswith(os.path.join("autograd", "function.py"))


def _keeps_grad(location: Location) -> bool | None:
    """None if that is in doubt."""
    return _modes_of_lines("".join(linecache.getlines(location.file))).get(location.line, True)


def _callee(call: ast.expr) -> str:
    return ast.unparse(call.func if isinstance(call, ast.Call) else call).rpartition(".")[2]


@functools.lru_cache(maxsize=32)
def _modes_of_lines(source: str) -> dict[int, bool | None]:
    """False for each line where grad mode is turned off, and None where it may be."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A file that was edited since its import.
        return {}
    modes: dict[int, bool | None] = {}
    for node in ast.walk(tree):  # A block comes before those inside it.
        if not isinstance(node, ast.With | ast.FunctionDef):
            continue
        body = range(node.body[0].lineno, (node.end_lineno or 0) + 1)
        if isinstance(node, ast.With):
            contexts = [item.context_expr for item in node.items]
            is_in_doubt = any(not _callee(context).startswith(_HARMLESS) for context in contexts)
        else:
            # Any other decorator is Python, whose own lines are on the stack.
            contexts = node.decorator_list
            statements = (x.value for x in ast.walk(node) if isinstance(x, ast.Expr))
            is_in_doubt = any(_callee(x).endswith("set_grad_enabled") for x in statements)
            modes |= dict.fromkeys(body, True)  # A function does not run where it is defined.
        if any(ast.unparse(context).endswith(_NO_GRAD) for context in contexts):
            modes |= dict.fromkeys(body, False)
        elif is_in_doubt:
            modes |= {line: None for line in body if modes.get(line, True)}
    return modes
