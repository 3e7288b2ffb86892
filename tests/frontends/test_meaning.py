"""Python's own rules, as the language reference gives them.

Each function is run by Python and compiled, on several inputs. Those that are not marked as left to
Python must compile whole.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
import types

import numpy as np
import pytest
import torch
from support import may_fall_back

import torch_anf
from torch_anf._frontends.source import switches
from torch_anf._frontends.source.intrinsics import standard

COMPILED, LEFT_TO_PYTHON = [], []
compiled, left_to_python = (lambda f, to=to: to.append(f) or f for to in (COMPILED, LEFT_TO_PYTHON))

INPUTS = [1.0, 2.0], [-3.0, 0.5], [0.0, 0.0], [0.25, -0.125]


def described(value):
    """With its types, since 1 == 1.0."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), repr(value.float().tolist())
    if isinstance(value, BaseException):
        return type(value), described(value.__cause__), type(value.__context__)
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return repr(value)


def outcomes(f):
    seen = []
    for values in INPUTS:
        torch.manual_seed(0)
        x = torch.tensor(values, dtype=torch.float64)
        try:
            result = f(x)
        except torch_anf.UnsupportedError:
            raise
        except Exception as error:
            result = error
        seen.append(described([result, x, torch.rand(())]))
    return seen


# Order of evaluation


@compiled
def key_before_value(x):
    draws = iter(range(9))
    return {next(draws): next(draws) for _ in range(2)}, {next(draws): next(draws)}


@compiled
def defaults_in_order(x):
    draws = iter(range(9))
    return (lambda a=next(draws), *, b=next(draws): (a, b))()  # noqa: B008


@compiled
def value_before_its_format(x):
    draws = iter(range(3, 9))
    return f"{next(draws):{next(draws)}}"


@compiled
def text_keeps_the_values_of_its_moment(x):
    items, y = [1], x.sum()
    before = f"{items} {y:.1f} {x[0].item()}"
    items.append(2), y.add_(1)
    return before + "!", ", ".join([before, str(items)])


@compiled
def unpacking_takes_one_more(x):
    draws = itertools.count()
    with contextlib.suppress(ValueError):
        _a, _b = draws
    return next(draws)


@compiled
def each_key_before_the_next_item(x):
    log = []
    return max((log.append(v) or v for v in (1, 2)), key=lambda v: log.append(-v) or v), log


@compiled
def generator_expression_takes_its_iterator_at_once(x):
    try:
        return (v for v in 5)
    except TypeError:
        return "refused"


# Operators


class Length:
    def __add__(self, other):
        return "Length.add"

    def __radd__(self, other):
        return "Length.radd"

    def __lt__(self, other):
        return "Length.lt"

    def __iadd__(self, other):
        return NotImplemented

    def __rsub__(self, other):
        return "Length.rsub"


class Angle(Length):
    def __radd__(self, other):
        return "Angle.radd"

    def __gt__(self, other):
        return "Angle.gt"


class Plain(Length):
    pass


class Near:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return abs(self.value - other.value) < 1 if isinstance(other, Near) else NotImplemented

    def __repr__(self):
        return f"Near({self.value})"

    def __index__(self):
        return 1

    def __round__(self, digits=0):
        return digits


class Metres(float):
    def __radd__(self, other):
        return "Metres.radd"


@compiled
def reflected_operators(x):
    a = Length()
    a += Angle()
    return a, Length() + Plain(), Length() < Angle(), x + Length(), x[0].item() + Metres(2)


@compiled
def no_reflection_within_one_class(x):
    try:
        return Length() - Length()
    except TypeError:
        return "refused"


@compiled
def not_equal_inverts_equal(x):
    a = Near(x[0].item())
    return a != Near(0.5), a == 3, a != 3, [5, 6][a], round(a, 3), repr(a), f"{a}"


@left_to_python
def items_compare_by_their_own_method(x):
    return [Near(x[0].item())] == [Near(0.5)], str([Near(x[1].item())])


@compiled
def deque_finds_a_run_time_number(x):
    return collections.deque([x[0].item(), 1.0]).count(1.0)


@left_to_python
def identity_of_numbers(x):
    a, b = int(x[0]), int(x[0])
    return a is b


@compiled
def identity_of_a_chosen_list(x):
    a, b = [x], [x * 2]
    return (a if x[0] > 0 else b) is a


# Classes


class classproperty:
    def __get__(self, instance, owner):
        return owner.__name__


class Doubling(type):
    def __call__(cls, value):
        return super().__call__(2 * value)

    def __instancecheck__(cls, instance):
        return instance.value > 0

    @property
    def unit(cls):
        return "m"


class Box(metaclass=Doubling):
    name = classproperty()

    def __init__(self, value):
        self.value = value

    @property
    def fixed(self):
        return 1


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Key:
    value: int


@compiled
def metaclasses_and_descriptors(x):
    box, refused = Box(x[0].item()), False
    try:
        box.fixed = 2
    except AttributeError:
        refused = True
    return box.value, Box.name, Box.unit, isinstance(Near(x[0].item()), (str, Box)), refused


@compiled
def enums_and_keys(x):
    table = {Key(1): "one", Colour(2): Colour["RED"].value}
    return table.get(Key(int(x[0]))), table[Colour.BLUE], [c.name for c in Colour], f"{Colour.RED}"


@compiled
def namespaces(x):
    return types.SimpleNamespace(y=x * 2).y


class Noisy:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("gone")


@left_to_python
def finalisers(x):
    Noisy(log := [])
    return log


@compiled
def attributes_of_inner_functions(x):
    def inner(scale=2):
        """Five."""

    @functools.wraps(inner)
    def wrapper():
        pass

    inner.scope = 3
    names = wrapper.__name__, wrapper.__doc__, inner.__qualname__, wrapper.__wrapped__ is inner
    return names, inner.scope, inner.__defaults__, hasattr(inner, "definition")


# Exceptions


class Diverged(Exception):
    def __init__(self, step, size):
        super().__init__(f"step {step}")
        self.size = size


@compiled
def cause_of_a_run_time_error(x):
    if x[0] < 0:
        raise ValueError("negative") from KeyError("x")
    return x


@compiled
def context_of_an_error_in_a_handler(x):
    try:
        {}["a"]
    except KeyError:
        assert x[0] >= 0
    return x


@compiled
def exceptions_with_their_own_init(x):
    try:
        raise Diverged(x[0].item(), x * 2)
    except Diverged as error:
        return str(error), error.size


@compiled
def name_is_unbound_after_its_handler(x):
    error = 1
    try:
        raise KeyError
    except KeyError as error:  # noqa: F841
        pass
    try:
        return error
    except UnboundLocalError:
        return "unbound"


@left_to_python
def return_in_finally_drops_the_error(x):
    try:
        raise KeyError
    finally:
        return x  # noqa: B012


@left_to_python
def manager_swallows_a_run_time_error(x):
    with contextlib.suppress(ValueError):
        if x[0] < 0:
            raise ValueError
        x = x * 2
    return x


@left_to_python
def unread_result_still_raises(x):
    try:
        math.sqrt(x[0].item())
    except ValueError:
        return "negative"
    return "fine"


@left_to_python
def unread_index_still_raises(x):
    try:
        x[int(x[0]) + 1], x[x > 0].max()
    except (IndexError, RuntimeError) as error:
        return type(error)


@left_to_python
def exception_is_changed_on_one_path(x):
    error = ValueError()
    if x[0] > 0:
        error.args = (3,)
    return error.args


@compiled
def writes_and_draws_before_an_error_stay(x):
    x += torch.rand(2)
    if x[0] < 0:
        raise ValueError
    return x * 2


# Generators and iterators


def scales(log):
    try:
        yield 2.0
        yield 3.0
    finally:
        log.append("closed")


@compiled
def loop_closes_its_generator(x):
    log = []
    for scale in scales(log):
        log.append(scale)
        break
    return [*log, "after"]


@compiled
def closing_a_generator(x):
    steps = scales(log := [])
    next(steps), steps.close()
    return log, next(steps, "done")


@left_to_python
def dropped_generator(x):
    next(scales(log := []))
    return list(log)


@compiled
def stop_inside_a_generator(x):
    try:
        return [*(next(iter([])) for _ in range(2))]
    except RuntimeError as error:
        return error


@compiled
def break_leaves_the_rest_of_an_iterator(x):
    items = iter([0.0, 0.5, 1.5, 9.0])
    for limit in items:
        if x[0] < limit:
            break
    return list(items)


@compiled
def any_stops_its_generator(x):
    log = []
    return any(log.append(limit) or x[0] < limit for limit in (0.0, 0.5, 1.5)), log


@compiled
def any_stops_its_draws(x):
    return any(x[0] < limit + torch.rand(()) for limit in (-1.0, 0.5, 1.5))


@left_to_python
def all_never_reaches_the_error(x):
    return all(test(x[0].item()) for test in (lambda v: v > 0, lambda v: math.log(v) < 9))


@compiled
def endless_count(x):
    for i in itertools.count():
        if x[0] + i > 3:
            return i


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if self.left <= 0:
            raise StopIteration
        self.left -= 1
        return self.left


@compiled
def iterators_of_the_users(x):
    return next(Countdown(0), "none"), list(Countdown(3)), iter(Countdown(2)).left


@left_to_python
def iterator_that_the_data_ends(x):
    return sum(1 for _ in zip(range(3), Countdown(x[1].item())))


@compiled
def list_grows_as_it_is_walked(x):
    queue = [x[0]]
    for item in queue:
        if item < 1:
            queue.append(item + 1)
    return torch.stack(queue)


@compiled
def staged_list_is_changed_as_it_is_walked(x):
    items, total = [x * i for i in range(10)], 0
    for item in items:
        total = total + item
        if len(items) < 12:
            items.append(item + 1)
    return total


@left_to_python
def reversed_tensor_is_a_copy(x):
    for item in reversed(x):
        item += 1
    return x


# Numbers


@compiled
def min_and_max_keep_the_kind(x):
    low = max(0, x[0].item())
    return low, low + 1, -low * 2, low / 2, min(low, 1), x * low, torch.arange(2) * low, f"{low}"


@compiled
def int_on_one_path(x):
    total = 0
    for i in range(12):
        if x[0] > i / 4:
            total += 0.5
    return total, isinstance(total, int), torch.tensor(total)


@compiled
def time_that_starts_as_an_int(x):
    t = 0
    for _ in range(12):
        x, t = x + torch.full((2,), t) // 2, t + 0.75
    return x, t


@compiled
def int_against_float(x):
    big = 2**53 + int(x[0])
    return big == 2.0**53, big > 2.0**53, big <= 2.0**53, big < 2**70


@compiled
def floor_division(x):
    v = x[0].item()
    return v // 0.1, v // math.inf, v % math.inf, v // -3, int(v) // -2, divmod(v, 0.3)


@left_to_python
def ints_outgrow_a_word(x):
    n = int(x[0]) + 4
    for _ in range(12):
        n = n * 1000
    return n, (2**60 + int(x[1])) / 3


@left_to_python
def powers(x):
    return x[0].item() ** 0.5


@left_to_python
def errors_of_math(x):
    v, found = x[0].item(), []
    for f in (
        lambda: (1e200 * v) ** 2,
        lambda: math.sin(v * math.inf),
        lambda: math.log(v * math.inf),
        lambda: math.pow(v, -0.5),
        lambda: int(v * math.inf),
    ):
        try:
            found.append(f())
        except (ValueError, OverflowError) as error:
            found.append(error)
    return found


@left_to_python
def numpy_scalars_do_not_raise(x):
    with np.errstate(all="ignore"):
        return float(np.float64(1) / x[0].item())


@compiled
def numpy_scalars_stay_numpys(x):
    v, root = x[0].item(), np.sqrt(2.0)
    tensors = torch.tensor(root), torch.tensor([root * v]), torch.tensor(min(root, v))
    return tensors, root * v, float(root * v), ~np.isnan(v), np.isnan(v) + (root > v)


@compiled
def numpy_scalar_after_the_first_trip(x):
    t = 0.0
    for _ in range(12):
        t = t + np.sqrt(2.0)
    return torch.tensor(t)


@left_to_python
def sizes_from_the_data_broadcast_in_a_loop(x):
    for _ in range(10):
        x = x + (x[x > 0] * x[x > 1.5]).sum() / 100
    return x.round(decimals=6)


@compiled
def assumed_number_is_nan(x):
    return round((x[0] / x[0]).item(), 2), operator.index(x[0].long())


@pytest.mark.parametrize("f", COMPILED)
def test_compiles_with_pythons_meaning(f):
    assert outcomes(torch_anf.compile(f, strict=True)) == outcomes(f)


@may_fall_back
@pytest.mark.parametrize("f", LEFT_TO_PYTHON)
def test_is_left_to_python(f):
    assert outcomes(torch_anf.compile(f)) == outcomes(f)


def test_sum_of_floats_as_python_3_12_takes_it(monkeypatch):
    def f(x):
        tenths, terms = [x[0].item() / 10] * 10, [x * i for i in range(12)]
        return sum(tenths), sum([1, 1e100, x[0].item(), -1e100]), sum(terms).tolist(), sum([1, 2])

    monkeypatch.setattr(standard, "_SUM", standard.polyfill_compensated_sum)
    found = torch_anf.compile(f, strict=True)(torch.ones(1, dtype=torch.float64))
    assert described(found) == described((1.0, 1.0, [66.0], 3))


def test_switches_stage_every_loop_or_none():
    def loops(how, trips):
        def f(x):
            for _ in range(trips):
                x = x.sin()
            while x.sum() > 1:
                x = x / 2
            return x

        with switches.staging(how):
            return torch_anf.explain(f, torch.ones(3)).stages["imported"].count("loop(")

    assert [loops("every", 1), loops("long", 9), loops("none", 9)] == [2, 2, 0]
