"""Adds Python's own semantics to the random programs, and what only Python can run.

These take one more argument, `log`, a list that shows the order of their effects.
"""

from dataclasses import dataclass, field

import random_programs
from random_programs import HEADER, Writer, indented

PRELUDE = """import collections
import contextlib
import random

import torch

ONE = torch.ones((), dtype=torch.float64, requires_grad=True)
Pair = collections.namedtuple("Pair", "first second")


class Rejected(Exception):
    pass


class Box:
    def __init__(self, value):
        self.value, self.count = value, 0

    def __add__(self, other):
        self.count += 1
        return self.value * other

    __radd__ = __add__


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, gain):
        ctx.save_for_backward(a)
        ctx.gain = gain
        return a**3

    @staticmethod
    def backward(ctx, g):
        return ctx.gain * g * ctx.saved_tensors[0] ** 2, None


class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(b, result := a.sin())
        return result, a * b

    @staticmethod
    def backward(ctx, g, h):
        b, result = ctx.saved_tensors
        return g * result + h * b, h.flip(0)


def gradient(y, x):
    if not (y.requires_grad and x.requires_grad):
        return 0
    (found,) = torch.autograd.grad(y.sum(), x, create_graph=True, allow_unused=True)
    return 0 if found is None else found


@contextlib.contextmanager
def noted(log, mark):
    log.append(mark)
    try:
        yield
    finally:
        log.append(-mark)


"""
# A program that has one of these is expected to fall back.
ONLY_PYTHON = ("random.random()", ".numpy()", "class Local")


@dataclass
class Scope(random_programs.Scope):
    numbers: list[str] = field(default_factory=list)  # Places that hold an int or a float.
    places: list[str] = field(default_factory=list)  # Entries and attributes that hold a matrix.
    objects: list[tuple[str, str]] = field(default_factory=list)  # Each with the way to its matrix.
    iterators: list[str] = field(default_factory=list)


class PythonWriter(Writer):
    def header(self):
        return PRELUDE + HEADER.format(", log")

    def start(self):
        return Scope(**vars(super().start()))

    def extras(self, scope):
        wholes = [*scope.lists, *scope.held]
        lists = [self.pick(*wholes)] if wholes and self.pick(True, False) else []
        return [*super().extras(scope), *scope.numbers, *lists]

    def atom(self, scope):
        return self.pick(*[super().atom(scope)] * 4, *scope.places[-2:])

    def other_forms(self, scope):
        return [
            *super().other_forms(scope),
            *("slope({a} + ONE, {b})", "Cube.apply({a}, {k})", "Both.apply({a}, {b})[{d}]"),
            self.pick(
                "({a} + Box({b}))", "Pair({a}, {b})[{c} % 2]", "sum(p.cos() for p in ({a}, {b}))"
            ),
            *(f"({{a}} * {number})" for number in scope.numbers),
        ]

    def condition(self, scope):
        value = self.pick(*scope.values)
        return self.pick(
            *[super().condition(scope)] * 5,
            f"any({value}[0, j] > {self.number()} for j in (0, 1))",
            *(f"{self.number()} < {number} < 2.003" for number in scope.numbers),
            *(f"{buffer} is {self.pick(*scope.buffers)}" for buffer in scope.buffers[-1:]),
        )

    def simple_statements(self, scope):
        options = [self.new_number, self.new_object, self.hook, self.note, self.inner_gradient]
        options += [self.change_number] * 2 * bool(scope.numbers)
        options += [self.change_object] * 3 * bool(scope.objects)
        options += [self.only_python, self.reject] if self.random.random() < 0.4 else []
        return super().simple_statements(scope) + options + [self.take] * 2 * bool(scope.iterators)

    def compound_statements(self, scope):
        rarer = self.pick(self.late_binding, self.stateful_closure, self.managed)
        options = [self.closure, self.recursion, self.generator, self.attempt, rarer]
        return super().compound_statements(scope) + options

    # Numbers, containers and effects

    def scalar(self, scope):
        read = f"{self.pick(*scope.values)}[0, 0].item()"
        return self.pick("1", "0.25", read, read, self.pick(*scope.counters), *scope.numbers)

    def new_number(self, scope):
        line = f"{(name := self.name('t'))} = {self.pick('0', '0.5', self.scalar(scope))}"
        scope.numbers.append(name)
        return [line]

    def change_number(self, scope):
        target, other = self.pick(*scope.numbers), self.scalar(scope)
        return self.pick(
            [f"{target} = ({target} + {other}) % 3"],
            [f"{target} = max(0, {target} - {other})"],
            [f"{target} = min({other}, 1)"],
            [f"{target} = int({other} * 2.003) // 2"],
        )

    def note(self, scope):
        return [f"log.append({self.scalar(scope)})"]

    def new_object(self, scope):
        name, value = self.name("o"), self.atom(scope)
        made, place, count = self.pick(
            (f"{{'a': {value}, 'k': 0}}", "['a']", "['k']"),
            (f"Box({value})", ".value", ".count"),
            (f"[{value}, 0]", "[0]", "[1]"),
            (f"collections.deque([0, {value}], 2)", "[-1]", "[0]"),
        )
        scope.objects.append((name, place))
        scope.places.append(name + place)
        scope.numbers.append(name + count)
        return [f"{name} = {made}"]

    def change_object(self, scope):
        name, place = self.pick(*scope.objects)
        other = self.pick(*(x for x, its in scope.objects if its == place))
        value = self.squashed(scope)
        if self.random.random() < 0.6:
            return [f"{name}{place} = {value}"]
        chosen = self.pick(name, f"{name} if {self.condition(scope)} else {other}")
        scope.objects.append((alias := self.name("o"), place))
        scope.places.append(alias + place)
        return [f"{alias} = {chosen}"]

    def hook(self, scope):
        name, gain = self.name("v"), self.pick(self.number(), *scope.counters)
        lines = [
            f"{name} = ({self.expression(scope, 1)} + state).sin()",
            f"if {name}.requires_grad:",
            f"    {name}.register_hook(lambda g: None if g is None else g * {gain})",
        ]
        scope.values.append(name)
        return lines

    def inner_gradient(self, scope):
        """For any earlier tensor, which the other may be, or may depend on."""
        target = self.pick(*scope.assignable)
        items = (f"{items}[{self.pick(0, -1)}]" for items in scope.lists)
        earlier = self.pick(*scope.values, *scope.buffers, *scope.places, *items)
        return [f"{target} = ({target} + gradient({self.atom(scope)} * {target}, {earlier})).sin()"]

    def only_python(self, scope):
        target = self.pick(*scope.assignable)
        return self.pick(
            [f"{target} = {target} * random.random()"],
            [f"log.append(float({target}.detach().numpy().sum()))"],
            ["class Local:", f"    gain = {self.number()}", f"{target} = {target} * Local.gain"],
        )

    # Exceptions

    def reject(self, scope):
        condition = self.condition(scope)
        return self.pick(
            [f"if {condition}:", f"    raise Rejected({self.scalar(scope)})"],
            [f"if {condition}:", "    raise Rejected(0) from KeyError()"],
        )

    def attempt(self, scope):
        inner = scope.inner()
        first = self.body(inner)
        fails = self.pick(self.reject(inner), ["{}[n]"], ["raise Rejected"], [])
        lines = ["try:", *first, *indented(fails + self.assign(inner))]
        lines += ["except (Rejected, KeyError):", *self.body(scope.inner())]
        lines += self.pick([], ["else:", *indented(self.assign(scope))])
        return lines + self.pick([], ["finally:", *indented(self.note(scope) + self.assign(scope))])

    def managed(self, scope):
        inner = scope.inner()
        manager = self.pick("contextlib.suppress(Rejected)", f"noted(log, {self.names + 1})")
        lines = [f"with {manager}:", *self.body(inner)]
        return lines + indented(self.pick([], self.reject(inner) + self.assign(inner)))

    # Generators

    def generator(self, scope):
        name, parameter, counter = self.name("g"), self.name("a"), self.name("i")
        inner = self.function_scope(scope, parameter, counter)
        steps = [f"for {counter} in range({self.pick('3', 'n')}):"]
        steps += indented(
            [*self.pick(self.assign, self.note)(inner), f"yield {self.squashed(inner)}"]
        )
        # When Python closes a generator that a variable holds is up to its collector.
        is_held = self.random.random() < 0.4
        if not is_held and self.pick(True, False):
            steps = ["try:", *indented(steps), "finally:", "    log.append(-1)"]
        lines = [f"def {name}({parameter}):", *indented(steps)]
        items = f"{name}({self.atom(scope)})"
        if is_held:
            lines.append(f"{(held := self.name('s'))} = {items}")
            scope.iterators.append(items := held)
        loop = scope.inner(values=[*scope.values, item := self.name("e")], in_loop=True)
        return [*lines, f"for {item} in {items}:", *self.body(loop), *indented(self.leave(loop))]

    def take(self, scope):
        target, items = self.pick(*scope.assignable), self.pick(*scope.iterators)
        return self.pick([f"{target} = next({items}, {target})"], [f"{items}.close()"])

    # Functions

    def function_scope(self, scope, parameter, *counters):
        """A nested function reads its captures, and writes to the buffers and lists among them."""
        return scope.inner(
            values=[*scope.values, parameter],
            assignable=[parameter],
            counters=[*scope.counters, *counters],
            rebindable=[],
            numbers=[x for x in scope.numbers if x.startswith("o")],
            result="{}",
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

    def late_binding(self, scope):
        name, counter, target = self.name("f"), self.name("i"), self.pick(*scope.assignable)
        default = self.pick("", f", {counter}={counter}")
        each = f"lambda a{default}: (a * ({counter} + 0.5) + {self.pick(*scope.values)}).sin()"
        return [
            f"{name} = [{each} for {counter} in range(2)]",
            f"{target} = {name}[int({self.condition(scope)})]({target})",
        ]

    def stateful_closure(self, scope):
        name, parameter, kept = self.name("f"), self.name("a"), self.name("v")
        lines = [
            f"{kept} = {self.atom(scope)}",
            f"def {name}({parameter}):",
            f"    nonlocal {kept}",
        ]
        inner = self.function_scope(scope, parameter)
        inner.values.append(kept)
        lines += indented([f"{kept} = {self.squashed(inner)}", f"return {kept} * {parameter}"])
        scope.values.append(kept)
        return lines + self.use(scope, name)


def program(seed, bodies=None):
    """One in four is also TorchScript.

    With `bodies` it is short, and has at most so many loops, branches and functions.
    """
    return (PythonWriter if seed % 4 else Writer)(seed, bodies).program()
