"""Moves the way out of a `while True` loop to after it, so that the loop can be staged.

    while True:              first
        first                while not done:
        if done:                 second
            last                 first
            return y         last
        second               return y

On the left, whatever `last` does must be joined with what an ordinary trip does, and often cannot.
"""

import ast
import functools
from collections.abc import Iterator

from torch_anf._frontends.source.syntax import FunctionNode


def _own_jumps(block: list[ast.stmt]) -> Iterator[ast.AST]:
    """The `break` and `continue` statements that belong to the loop around this block."""
    todo: list[ast.AST] = list(block)
    while todo:
        if isinstance(node := todo.pop(), ast.Break | ast.Continue):
            yield node
        elif isinstance(node, ast.For | ast.While):
            todo += node.orelse
        elif not isinstance(node, FunctionNode):
            todo += ast.iter_child_nodes(node)


def _returns(block: list[ast.stmt]) -> bool:
    if block and isinstance(last := block[-1], ast.If):
        return _returns(last.body) and _returns(last.orelse)
    return bool(block) and isinstance(block[-1], ast.Return | ast.Raise)


def _path(side: list[ast.stmt], rest: list[ast.stmt]) -> tuple[list[ast.stmt], bool]:
    """What one side of an `if` goes on to run in this trip, and whether it then leaves the loop."""
    is_whole = _returns(side) or (side and isinstance(side[-1], ast.Break | ast.Continue))
    block = side if is_whole else side + rest
    if block and isinstance(block[-1], ast.Break | ast.Continue):
        return block[:-1], isinstance(block[-1], ast.Break)
    return block, _returns(block)


@functools.lru_cache(maxsize=4096)
def rotated(loop: ast.While, test: ast.If) -> list[ast.stmt] | None:
    """The loop on the right, if `test` is a statement of its body and the only way out."""
    if not (isinstance(loop.test, ast.Constant) and loop.test.value):
        return None
    position = loop.body.index(test)
    first, rest = loop.body[:position], loop.body[position + 1 :]
    (then, then_leaves), (other, other_leaves) = _path(test.body, rest), _path(test.orelse, rest)
    if then_leaves == other_leaves or any(_own_jumps(first + then + other)):
        return None
    goes_on = ast.UnaryOp(ast.Not(), test.test) if then_leaves else test.test
    last, second = (then, other) if then_leaves else (other, then)
    inner = ast.While(goes_on, [*second, *first], [])
    return [*first, ast.copy_location(inner, test), *last]
