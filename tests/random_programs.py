"""Random Python programs, with closures, branches, loops, recursion, lists, views and writes.

Every tensor variable is a square matrix, and every stored value is squashed, so any program runs
and stays bounded. Buffers are the only tensors that are written, and they are read through
operators that save nothing, so that eager accepts the writes.
"""

import math
import random
from dataclasses import dataclass, field, replace

HEADER = """import torch
import torch.nn.functional as F

SIZE = {}
ROWS = torch.arange(SIZE).flip(0) // 2


def slope(a, b):
    return torch.autograd.grad((a.sin() * b).sum(), a, create_graph=True)[0]


def program(x, y, state, n):
"""
SIZES = (3, 17, 3)  # Kernels overwrite their operands only at the larger.

RARER_FORMS = (
    *("(-{a} * {b})", "({k} - {a} / -(2 + {b}.sin()))", "({a}.square() + 1).log()", "F.gelu({a})"),
    *("F.softplus({a})", "{a}.log_softmax({d})", "({a}.logsumexp({d}, keepdim=True) - {b})"),
    *("(({a} @ {b}[{i}]) * {b})", "torch.outer({a}[{i}], {b}[:, 1])", "F.linear({a}, {b}, {b}[0])"),
    *("{a}[ROWS]", "{a}.index_add(0, ROWS, {b})", "{a}.cumsum({d})", "{a}.triu()"),
    *("torch.stack({a}.unbind({d})[::-1], 1)", "torch.cat({a}.split(2, {d})[::-1], {d})"),
    *("({a}.diagonal() * {b})", "F.pad({a}[1:], (0, 0, 1, 0))", "{a}.clamp(max={k})"),
    *("({a}[:, None] * {b}).mean(-1)", "{a}.t().contiguous()", "slope({a} + state, {b})"),
)


@dataclass
class Scope:
    """The names that a block may use."""

    values: list[str]
    assignable: list[str]
    counters: list[str]
    buffers: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)  # Views of buffers.
    lists: list[str] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    in_loop: bool = False
    depth: int = 0

    def inner(self, **changes):
        copies = {k: list(v) for k, v in vars(self).items() if isinstance(v, list)}
        return replace(self, **{**copies, "depth": self.depth + 1, **changes})


def indented(lines):
    return ["    " + line for line in lines]


class Writer:
    def __init__(self, seed, bodies):
        self.random = random.Random(seed)
        self.is_small = bodies is not None
        self.bodies_left = bodies if self.is_small else math.inf
        self.names = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def number(self):
        """Never a round one, so that rounding decides no comparison."""
        return round(self.random.uniform(-1, 1), 2) + 0.003

    def index(self, scope):
        return self.pick("0", "1", "-1", *(f"{counter} % 3" for counter in scope.counters))

    def atom(self, scope):
        return self.pick(
            *scope.values,
            *scope.values[-2:],
            *(f"({buffer} + 0.5)" for buffer in scope.buffers),
            *(f"({row} - {scope.values[-1]})" for row in scope.rows),
            *(f"{items}[{self.pick(0, -1)}]" for items in scope.lists),
            *(f"torch.stack({items}).mean(0)" for items in scope.lists),
        )

    def expression(self, scope, depth=2):
        if depth <= self.is_small or self.random.random() < 0.15:
            return self.atom(scope)
        form = self.pick(
            *self.random.sample(RARER_FORMS, 12),
            *("({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} @ {b})", "({a} * {k})"),
            *("{a}.sin()", "{a}.sigmoid()", "{a}.softmax({d})", "({a} / (2 + {b}.cos()))"),
            *(
                "{a}.t()",
                "{a}[{i}].expand(SIZE, SIZE)",
                "({a}[:, {i}, None] * {b})",
                "{a}.flip({d})",
            ),
            *(
                "{a}.reshape(-1).view(SIZE, SIZE)",
                "torch.cat([{a}[1:], {b}[:1]])",
                "({a} * {c} / 3)",
            ),
            *("({a}.sum({d}, keepdim=True) * {b})", "({a}.mean() + {b})", "({a}.detach() * {b})"),
            "torch.where({a} > {k}, {a}, {b})",
            f"({{a}} if {self.condition(scope)} else {{b}})",
            *(f"{function}({{a}})" for function in scope.functions * 3),
        )
        a, b = (self.expression(scope, depth - 1) for _ in range(2))
        counter = self.pick(*scope.counters)
        return form.format(
            a=a, b=b, k=self.number(), d=self.pick(0, 1), i=self.index(scope), c=counter
        )

    def squashed(self, scope):
        return f"{self.expression(scope)}.{self.pick('tanh', 'sin')}()"

    def condition(self, scope):
        value, counter = self.pick(*scope.values), self.pick(*scope.counters)
        return self.pick(
            f"{value}.mean() > {self.number() / 4}",
            f"{value}[0, 1].item() < {self.number()}",
            f"{counter} % 2 == 0",
            f"{counter} > 1 and {value}.sum() < {self.number()}",
        )

    def block(self, scope, count):
        kinds = [self.define, self.assign, self.assign, self.buffer, self.new_list]
        lines = []
        for _ in range(count):
            options = list(kinds)
            with_body = [self.branch, self.for_loop, self.while_loop, self.closure, self.recursion]
            options += with_body * (scope.depth < 3 and self.bodies_left > 0)
            options += [self.write] * 3 * bool(scope.buffers) + [self.row] * bool(scope.buffers)
            options += [self.use_list] * 2 * bool(scope.lists) + [self.leave] * bool(scope.depth)
            statement = self.pick(*options)
            self.bodies_left -= statement in with_body
            lines += statement(scope)
        return lines

    def body(self, scope):
        count = self.random.randint(0, 1 if self.is_small else 2)
        return indented(self.block(scope, count) + self.assign(scope))

    def define(self, scope):
        line = f"{(name := self.name('v'))} = {self.squashed(scope)}"
        scope.values.append(name)
        scope.assignable.append(name)
        return [line]

    def assign(self, scope):
        first, second = self.pick(*scope.assignable), self.pick(*scope.assignable)
        return self.pick(
            [f"{first} = {self.squashed(scope)}"],
            [f"{first} = ({first} * {self.expression(scope, 1)} + {second}).tanh()"],
            [f"{first}, {second} = {second}, {self.pick(first, self.squashed(scope))}"],
        )

    def buffer(self, scope):
        start = self.pick("torch.zeros_like(x)", f"{self.squashed(scope)}.clone()")
        scope.buffers.append(name := self.name("b"))
        return [f"{name} = {start}"]

    def row(self, scope):
        view = self.pick(f"[{self.index(scope)}]", "[:, 1]", ".diagonal()", ".t()[0]")
        line = f"{(name := self.name('r'))} = {self.pick(*scope.buffers)}{view}"
        scope.rows.append(name)
        return [line]

    def write(self, scope):
        target, value, i = self.pick(*scope.buffers), self.squashed(scope), self.index(scope)
        return self.pick(
            [f"{target}[{i}] = {value}[0]"],
            [f"{target}[:, {i}] += {value}[1]"],
            [f"{target}[1:, :-1].mul_({value}[:-1, 1:])"],
            [f"{target}.mul_(0.5).add_({value})"],
            [f"{target}.t().copy_({value})"],
            ["with torch.no_grad():", f"    {target}[{i}].add_({value}[2])"],
            *([f"{row}.sub_({value}[2], alpha=0.5)"] for row in scope.rows * 2),
        )

    def new_list(self, scope):
        counter = self.name("i")
        each = self.squashed(scope.inner(counters=[*scope.counters, counter]))
        items = self.pick(f"[{self.atom(scope)}]", f"[{each} for {counter} in range(n + 1)]")
        scope.lists.append(name := self.name("l"))
        return [f"{name} = {items}"]

    def use_list(self, scope):
        items, value = self.pick(*scope.lists), self.squashed(scope)
        target, item = self.pick(*scope.assignable), self.name("e")
        return self.pick(
            [f"{items}.append({value})"],
            [f"{items}.append({value})"],
            [f"{items}[-1] = {value}"],
            [f"if len({items}) > 1:", f"    {target} = {items}.pop()"],
            [f"for {item} in {items}:", f"    {target} = ({target} + {item} * {item}).sin()"],
        )

    def branch(self, scope):
        lines = [f"if {self.condition(scope)}:", *self.body(scope.inner())]
        return lines + self.pick([], ["else:", *self.body(scope.inner())])

    def leave(self, scope):
        exits = ("break", "continue") if scope.in_loop else ()
        how = self.pick(f"return {self.squashed(scope)}", *exits, *exits)
        return [f"if {self.condition(scope)}:", f"    {how}"]

    def for_loop(self, scope):
        counter, trips = self.name("i"), self.pick("2", *scope.counters, "n", "1, n + 1")
        inner = scope.inner(counters=[*scope.counters, counter], in_loop=True)
        return [f"for {counter} in range({trips}):", *self.body(inner)]

    def while_loop(self, scope):
        counter, value = self.name("k"), self.pick(*scope.assignable)
        inner = scope.inner(counters=[*scope.counters, counter], in_loop=True)
        test = f"{counter} < 3 and {value}.sum() < {self.number() + 2}"
        return [f"{counter} = 0", f"while {test}:", f"    {counter} += 1", *self.body(inner)]

    def function_scope(self, scope, parameter, *counters):
        """A nested function reads its captures, and writes to the buffers and lists among them."""
        return scope.inner(
            values=[*scope.values, parameter],
            assignable=[parameter],
            counters=[*scope.counters, *counters],
            in_loop=False,
        )

    def closure(self, scope):
        name, parameter = self.name("f"), self.name("a")
        inner = self.function_scope(scope, parameter)
        if self.random.random() < 0.3:
            lines = [f"{name} = lambda {parameter}: {self.squashed(inner)}"]
        else:
            lines = [f"def {name}({parameter}):", *self.body(inner)]
            lines.append(f"    return {self.squashed(inner)}")
        return lines + self.use(scope, name)

    def recursion(self, scope):
        name, parameter, left = self.name("f"), self.name("a"), self.name("d")
        inner = self.function_scope(scope, parameter, left)
        lines = [f"if {left} <= 0:", f"    return {self.squashed(inner)}"]
        lines += self.block(inner, self.random.randint(0, 1))
        one, two = (f"{name}({self.squashed(inner)}, {left} - {step})" for step in (1, 2))
        lines.append(
            "return " + self.pick(one, f"{one} * {parameter}.cos()", f"({one} + {two}).sin()")
        )
        header = f"def {name}({parameter}, {left}=2):"
        target = self.pick(*scope.assignable)
        call = f"{target} = {name}({self.expression(scope, 1)}, n)"
        scope.functions.append(name)
        return [header, *indented(lines), call]

    def use(self, scope, function):
        target = self.pick(*scope.assignable)
        calls = (f"{function}({target})", f"(lambda f, t: f(f(t)))({function}, {target})")
        scope.functions.append(function)
        return [f"{target} = {self.pick(*calls)}"]


def program(seed, bodies=None):
    """The source of `program(x, y, state, n)`: two inputs, one that it may write, and a count.

    With `bodies` it is short, and has at most so many loops, branches and functions.
    """
    writer = Writer(seed, bodies)
    scope = Scope(["x", "y"], ["x", "y"], ["n"], buffers=writer.pick([], ["state"]))
    lines = writer.block(scope, writer.random.randint(*(1, 3) if writer.is_small else (2, 5)))
    terms = [*scope.assignable[-3:], *scope.buffers, *(f"{items}[-1]" for items in scope.lists)]
    lines.append(f"return {' + '.join(terms)}")
    return HEADER.format(SIZES[seed % 3]) + "".join(f"{line}\n" for line in indented(lines))
