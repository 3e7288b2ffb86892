"""Random tensor programs, with closures, branches, loops, recursion, lists, views and writes.

Every tensor variable is a square matrix, and every stored value is squashed, so any program runs
and stays bounded. Buffers are the only tensors that are written, and they are read through
operators that save nothing, so that eager accepts the writes. random_python.py adds the rest of
Python to these.
"""

import math
import random
from dataclasses import dataclass, field, replace

HEADER = """import torch
import torch.nn.functional as F


def slope(a, b):
    return torch.autograd.grad((a.sin() * b).sum(), a, create_graph=True)[0]


def program(x, y, state, n: int, rows{}):
    SIZE = x.size(0)
"""

RARER_FORMS = (
    *("(-{a} * {b})", "({k} - {a} / -(2 + {b}.sin()))", "({a}.square() + 1).log()", "F.gelu({a})"),
    *("F.softplus({a})", "{a}.log_softmax({d})", "({a}.logsumexp({d}, keepdim=True) - {b})"),
    *("(({a} @ {b}[{i}]) * {b})", "torch.outer({a}[{i}], {b}[:, 1])", "F.linear({a}, {b}, {b}[0])"),
    *(
        "{a}[torch.arange(SIZE).flip(0) // 2]",
        "{a}.index_add(0, torch.arange(SIZE) // 2, {b})",
        "{a}.cumsum({d})",
        "{a}.triu()",
    ),
    *("torch.stack({a}.unbind({d})[::-1], 1)", "torch.cat({a}.split(2, {d})[::-1], {d})"),
    *("({a}.diagonal() * {b})", "F.pad({a}[1:], (0, 0, 1, 0))", "{a}.clamp(max={k})"),
    *("({a}[:, None] * {b}).mean(-1)", "{a}.t().contiguous()"),
)
# Their first operand is any number of rows: often one, or none.
FORMS_ON_ROWS = (
    *("({r}.sum(0) * {b})", "({r}.t() @ {r}.cos())", "({r}.prod(0) + {b})", "({b} * len({r}))"),
    *("({r}.squeeze().sum(0).mean() * {b})", "({b} * {r}.squeeze(0).dim())"),
    *(
        "({r}.softmax(0).sum(0) * {b})",
        "torch.cat([{r}, {b}])[:SIZE]",
        "({r}.cumsum(0).sum() + {b})",
    ),
    *("({r}.reshape(-1).square().sum() * {b})", "({r}[-1] * {b} if len({r}) > 0 else {b})"),
    *(
        "(({r} * {r}[:1]).sum(0) - {b})",
        "({r}[1:].flip(0).sum(0) + {b})",
        "({r} @ {b}).sum(0).diag()",
    ),
)
# These lay their result out as their operand is, or draw in that order.
FORMS_ON_LAYOUTS = (
    *("F.dropout({a}, 0.3)", "({b} * torch.rand_like({a}))", "({a} + torch.randn(SIZE))"),
    "({a} if {a}.is_contiguous() else -{a})",
)


@dataclass
class Scope:
    """The names that a block may use."""

    values: list[str]
    assignable: list[str]
    counters: list[str]
    buffers: list[str] = field(default_factory=list)
    rebindable: list[str] = field(default_factory=list)  # The buffers that are its own variables.
    rows: list[str] = field(default_factory=list)  # Views of buffers.
    lists: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)  # Lists of buffers.
    functions: list[str] = field(default_factory=list)
    result: str = "{}"  # What the function returns, given a matrix.
    in_loop: bool = False
    depth: int = 0

    def inner(self, **changes):
        copies = {k: list(v) for k, v in vars(self).items() if isinstance(v, list)}
        return replace(self, **{**copies, "depth": self.depth + 1, **changes})


def indented(lines):
    return ["    " + line for line in lines]


class Writer:
    """What it writes is also TorchScript."""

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
        # What a buffer holds when an index is taken may not be what it holds when that is used.
        read = [f"int(bool({x}[0, 1] > {self.number() / 4}))" for x in scope.buffers[-1:]]
        return self.pick("0", "1", "-1", *(f"{counter} % 3" for counter in scope.counters), *read)

    def atom(self, scope):
        return self.pick(
            *scope.values,
            *scope.values[-2:],
            *(f"({buffer} + 0.5)" for buffer in scope.buffers),
            *(f"({row} - {scope.values[-1]})" for row in scope.rows),
            *(f"{items}[{self.pick(0, -1)}]" for items in scope.lists),
            *(f"torch.stack({items}).mean(0)" for items in scope.lists + scope.held),
        )

    def some_rows(self, scope):
        value, counter = self.pick(*scope.values), self.pick(*scope.counters)
        return self.pick(
            "rows", f"{value}[{value}[:, 0] > {self.number()}]", f"{value}[:{counter}]"
        )

    def other_forms(self, scope):
        return [self.pick(*FORMS_ON_ROWS), self.pick(*FORMS_ON_ROWS), self.pick(*FORMS_ON_LAYOUTS)]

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
            *self.other_forms(scope),
        )
        a, b = (self.expression(scope, depth - 1) for _ in range(2))
        parts = {"k": self.number(), "d": self.pick(0, 1), "c": self.pick(*scope.counters)}
        return form.format(a=a, b=b, i=self.index(scope), r=self.some_rows(scope), **parts)

    def squashed(self, scope):
        return f"{self.expression(scope)}.{self.pick('tanh', 'sin')}()"

    def condition(self, scope):
        value, counter = self.pick(*scope.values), self.pick(*scope.counters)
        return self.pick(
            f"bool({value}.mean() > {self.number() / 4})",
            f"float({value}[0, 1].detach()) < {self.number()}",
            f"{counter} % 2 == 0",
            f"{counter} > 1 and bool({value}.sum() < {self.number()})",
        )

    def simple_statements(self, scope):
        options = [self.define, self.assign, self.assign, self.buffer, self.new_list]
        options += [self.write] * 3 + [self.row, self.alias, self.alias] if scope.buffers else []
        options += [self.use_list] * 2 * bool(scope.lists) + [self.leave] * bool(scope.depth)
        return options + [self.use_held] * 2 * bool(scope.held)

    def compound_statements(self, scope):
        return [self.branch, self.for_loop, self.for_loop, self.while_loop]

    def block(self, scope, count):
        lines = []
        for _ in range(count):
            has_room = scope.depth < 3 and self.bodies_left > 0
            with_body = self.compound_statements(scope) if has_room else []
            statement = self.pick(*self.simple_statements(scope), *with_body)
            self.bodies_left -= statement in with_body
            lines += statement(scope)
        return lines

    def body(self, scope):
        count = self.random.randint(0, 1 if self.is_small else 2)
        last = self.pick(self.assign, self.write) if scope.buffers else self.assign
        return indented(self.block(scope, count) + last(scope))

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
            [f"{first} = {self.pick(self.squashed(scope), second)}.clone()"],
        )

    def buffer(self, scope):
        start = self.pick("torch.zeros_like(x)", f"{self.squashed(scope)}.clone()")
        scope.buffers.append(name := self.name("b"))
        scope.rebindable.append(name)
        return [f"{name} = {start}"]

    def alias(self, scope):
        """Gives a buffer another name, or a name another buffer. Some of these copy at times."""
        first, second = self.pick(*scope.buffers), self.pick(*scope.buffers)
        same = self.pick(
            *(first, f"{first}.t()", f"{first} if {self.condition(scope)} else {second}"),
            *(
                f"{first}.contiguous()",
                f"{first}.reshape(-1).view(SIZE, SIZE)",
                f"{first}.t() + 0.1",
            ),
        )
        kind = self.pick("new", "held", *["old", "old", "swap"] * bool(scope.rebindable))
        if kind == "held":
            scope.held.append(name := self.name("h"))
            return [f"{name} = [{same}]"]
        if kind == "new":
            scope.buffers.append(name := self.name("b"))
            scope.rebindable.append(name)
            return [f"{name} = {same}"]
        first, second = self.pick(*scope.rebindable), self.pick(*scope.rebindable)
        return [f"{first} = {same}" if kind == "old" else f"{first}, {second} = {second}, {first}"]

    def use_held(self, scope):
        items = self.pick(*scope.held)
        return self.pick(
            *([f"{items}.append({buffer})"] for buffer in scope.buffers),
            [f"{items}[{self.pick(0, -1)}].add_({self.squashed(scope)})"],
        )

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
            [f"{target}[{self.pick(*scope.counters)} % 3 :] = {value}[0]"],
            [f"{target}[{target}[:, 0] > {self.number()}] = {value}[0]"],
            [f"{target}.index_add_(0, torch.arange(SIZE) // 2, {value})"],
            [f"added = {value}", "with torch.no_grad():", f"    {target}[{i}].add_(added[2])"],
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
            [f"{items}.append({self.pick(*scope.values)})"],
            [f"if len({items}) > 1:", f"    {target} = {items}.pop()"],
            [f"for {item} in {items}:", f"    {target} = ({target} + {item} * {item}).sin()"],
        )

    def branch(self, scope):
        lines = [f"if {self.condition(scope)}:", *self.body(scope.inner())]
        return lines + self.pick([], ["else:", *self.body(scope.inner())])

    def leave(self, scope):
        exits = ("break", "continue") if scope.in_loop else ()
        how = self.pick(f"return {scope.result.format(self.squashed(scope))}", *exits, *exits)
        return [f"if {self.condition(scope)}:", f"    {how}"]

    def for_loop(self, scope):
        counter, trips = self.name("i"), self.pick("2", *scope.counters, "n", "1, n + 1")
        inner = scope.inner(counters=[*scope.counters, counter], in_loop=True)
        if self.random.random() < 0.15:
            row, target = self.name("e"), self.pick(*scope.assignable)
            return [
                f"for {counter}, {row} in enumerate({self.some_rows(scope)}):",
                f"    {target} = ({target} * {row}).cos()",
                *self.body(inner),
            ]
        return [f"for {counter} in range({trips}):", *self.body(inner)]

    def while_loop(self, scope):
        counter, value = self.name("k"), self.pick(*scope.assignable)
        inner = scope.inner(counters=[*scope.counters, counter], in_loop=True)
        test = f"{counter} < 3 and bool({value}.sum() < {self.number() + 2})"
        return [f"{counter} = 0", f"while {test}:", f"    {counter} += 1", *self.body(inner)]

    def start(self):
        buffers = self.pick([], ["state"])
        return Scope(["x", "y"], ["x", "y"], ["n"], buffers, list(buffers), result="[{}]")

    def extras(self, scope):
        """Results that the caller may find to be one another, or to depend on one another."""
        names = [*scope.assignable, *scope.buffers, *(f"{x}[-1]" for x in scope.lists + scope.held)]
        return [self.pick(*names) for _ in range(self.pick(0, 0, 1, 2))]

    def header(self):
        return HEADER.format("")

    def program(self):
        """`program(x, y, state, n, rows)`: two inputs, one that it may write, a count, and rows."""
        scope = self.start()
        lines = self.block(scope, self.random.randint(*(1, 3) if self.is_small else (2, 5)))
        terms = [*scope.assignable[-3:], *scope.buffers, *(f"{items}[-1]" for items in scope.lists)]
        terms += [f"torch.stack({items}).sum(0)" for items in scope.held]
        lines.append(f"return [{', '.join([' + '.join(terms), *self.extras(scope)])}]")
        return self.header() + "".join(f"{line}\n" for line in indented(lines))
