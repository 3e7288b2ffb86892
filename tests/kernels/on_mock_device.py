"""Whole programs on the mock device, against eager on the CPU. test_mock_device.py runs these.

The mock runs the generated source on the host, and counts what a GPU would be asked to do. It shows
nothing of speed, or of the real driver.
"""

import contextlib
import os
from pathlib import Path

import mock_device
import parity
import pytest
import science_workloads
import systems
import torch
import workloads
from mock_device import DEVICE, counted
from support import data, leaf, slow_except, source
from torch.utils._pytree import tree_map_only

import torch_anf


@pytest.fixture(scope="module", autouse=True)
def keep_sources():
    """For the real NVRTC, which this process can't load beside the mock."""
    yield
    if folder := os.environ.get("MOCK_DEVICE_SOURCES"):
        for number, text in enumerate(mock_device.sources()):
            Path(folder, f"{number}.cu").write_text(text)


def on_device(tree):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(DEVICE).requires_grad_(x.requires_grad), tree
    )


def assert_close(got, want, tolerance):
    assert {str(x.device) for x in parity.tensors(got)} <= {DEVICE}
    atol = tolerance * parity.magnitude(parity.tensors(want))
    torch.testing.assert_close(
        tree_map_only(torch.Tensor, torch.Tensor.cpu, got), want, rtol=tolerance, atol=atol
    )


def check_step(loss, compiled, args):
    """Compares the loss and its gradients with eager's. Gives what the device did for them."""
    got, work = counted(systems.eager(compiled, on_device(args)))
    assert_close(got, systems.eager(loss, args)(), 1e-4)
    return work


def check_everything(function, *calls):
    """All that a caller can see, to second order. Gives the last call's bytecode."""
    compiled = source(function)
    for args in calls:
        want, _ = parity.observe(function, args)
        got, _ = parity.observe(compiled, on_device(args))
        for what in want:
            assert_close(got[what], want[what], 1e-9)
    return torch_anf.explain(compiled, *on_device(calls[-1])).stages["bytecode"]


def pendulum_args(lanes, trips):
    return *(workloads.uniform(lanes) for _ in range(4)), trips


def heston_args(lanes, trips):
    return torch.randn(trips, 2, lanes), *science_workloads.heston_args()[1:]


@pytest.mark.parametrize(
    ("loss", "make_args", "lanes"),
    [
        (workloads.pendulum, pendulum_args, 16),
        (workloads.pendulum, pendulum_args, 16384),
        (science_workloads.heston, heston_args, 2048),
    ],
)
def test_a_step_takes_few_launches_whatever_its_trips(loss, make_args, lanes):
    compiled = source(loss)
    for trips in (12, 20):
        check_step(loss, compiled, make_args(lanes, trips))
    for trips in (15, 40 if lanes > 4096 else 128):
        work = check_step(loss, compiled, make_args(lanes, trips))
        # The operators are autograd's, which makes the first gradient, and any copy of an argument.
        assert work.launches + work.operators <= 10
        assert (work.waits, work.compiles, work.atomics) == (0, 0, 0)


def pinn_args(points):
    return workloads.uniform(points, 2), *workloads.layers(2, 32, 32, 32, 32, 1)


def forces_args(atoms):
    src = torch.randint(atoms, (7 * atoms + 3,))
    dst = (src + torch.randint(1, atoms, src.shape)) % atoms
    return torch.randn(atoms, 3, requires_grad=True), src, dst, *workloads.layers(16, 32, 32, 1)


@pytest.mark.parametrize(
    ("loss", "make_args"), [(workloads.pinn, pinn_args), (workloads.forces, forces_args)]
)
def test_new_sizes_cause_no_compile_and_no_wait(loss, make_args):
    compiled = source(loss)
    for size in (40, 50):
        assert check_step(loss, compiled, make_args(size)).compiles > 0
    for size in (7, 301):
        work = check_step(loss, compiled, make_args(size))
        assert (work.waits, work.compiles) == (0, 0)
        assert work.launches > 0


ALL = workloads.WORKLOADS | science_workloads.WORKLOADS


@pytest.mark.parametrize("name", slow_except(sorted(ALL.keys() - {"pointwise", "gpt"}), ["mlp"]))
def test_workload(name):
    workload = ALL[name]
    check_step(workload.loss, source(workload.loss), workload.make_args())


def test_the_mock_counts_a_branch_on_data_as_a_wait():
    def clipped(x):
        return (x if x.sum() > 0 else -x).square().sum()

    assert check_step(clipped, source(clipped), (leaf(5),)).waits > 0


def messages(x, src, dst):
    picked = x[src] * x.index_select(0, dst) + x.gather(0, dst[:, None].expand(-1, x.size(1)))
    return x.index_add(0, dst, picked.sin()), torch.zeros_like(x).index_put((src,), picked, True)


def message_args(rows, edges):
    return leaf(rows, 3), torch.randint(-rows, rows, (edges,)), torch.randint(rows, (edges,))


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_gathers_and_scatter_adds():
    code = check_everything(messages, *(message_args(*x) for x in [(9, 40), (11, 300), (5, 20)]))
    assert "aten index" not in code.split("_backward")[0] and "fused {index_add}" in code


def test_no_atomic_is_used_while_deterministic_algorithms_are_asked_for():
    def loss(*args):
        return sum(y.square().sum() for y in messages(*args))

    compiled, args = source(loss), message_args(9, 40)
    assert check_step(loss, compiled, args).atomics > 0
    with deterministic():
        work = check_step(loss, compiled, args)
    assert (work.atomics, work.waits) == (0, 0)


@pytest.mark.parametrize("bad", [9, -10])
def test_a_bad_index_is_an_assert_on_the_device(bad):
    x, src, dst = on_device((data(9, 3), torch.tensor([0, bad] * 5), torch.arange(10) % 9))
    work = counted(lambda: source(messages)(x, src, dst))[1]
    assert work.asserts > 0 and work.waits == 0


def test_stencils_and_concatenations():
    def stencil(u, w):
        inner = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return torch.cat([inner * w, u[1:-1, ::2]], 1), torch.stack([u[0], u[-1].sin()], 1)

    code = check_everything(stencil, *((leaf(n, 7), leaf()) for n in (6, 9, 40)))
    assert "fused {cat}" in code and "fused {stack}" in code


def test_halves():
    def mixed(h, x):
        return (h * x).sum(1).to(h.dtype), torch.cat([h, h[:, :2]], 1)

    for dtype in (torch.float16, torch.bfloat16):
        compiled = source(mixed)
        for rows in (3, 5, 70):
            args = data(rows, 4, dtype=dtype), torch.randint(9, (4,)).float()
            moved = on_device(args)
            got, work = counted(lambda: compiled(*moved))  # noqa: B023
            assert_close(got, mixed(*args), 0)
            assert work.launches > 0


def test_sums_over_nothing_are_zero():
    def masked(x, keep):
        return x[keep].exp().sum(0), x[keep] * 2

    x = leaf(6, 3)
    check_everything(masked, (x, x[:, 0] > 0), (x, x[:, 0] > 100))


def lorenz(state, constants, trips):
    sigma, rho, beta = constants.unbind()
    for _ in range(trips):
        x, y, z = state.unbind(1)
        state = state + 0.01 * torch.stack(
            [sigma * (y - x), x * (rho - z) - y, x * y - beta * z], 1
        )
    return state


def orbits(position, mass, trips):
    speed = torch.zeros_like(position)
    for _ in range(trips):
        distance = (position * position).sum(1, keepdim=True) + 1
        speed = speed - 0.1 * mass * position / distance
        position = position + 0.1 * speed[:, :].tanh()
    return position, speed


def trajectory(x, rate, trips):
    points = [x]
    for i in range(trips):
        x = torch.where(x > 0, x * rate.cos(), x + 1 / (i + 1))
        points.append(x.sin())
    return torch.stack(points, 1)


def running_loss(x, rate, trips):
    total = x.new_ones(())
    for _ in range(trips):
        x = (x * rate).sin()
        total = 0.9 * total + x.square().mean()
    return total


def written(x, rate, trips):
    for _ in range(trips):
        first = x[:, 1].cos() * rate
        x = x.clone()
        x[:, 0] = first
        x = torch.cat([x[:, 1:], x.amax(1, keepdim=True)], 1)
    return x


def no_lanes(x, rate, trips):
    for _ in range(trips):
        x = x / x.square().sum().sqrt() + rate * x[0]
    return x


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lorenz, [(8, 3), (3,)]),
        (orbits, [(70, 3), (3,)]),
        (trajectory, [(70,), (70,)]),
        (running_loss, [(70,), ()]),
        (written, [(70, 3), ()]),
        (no_lanes, [(5,), ()]),
    ],
)
def test_a_loop_is_one_launch_in_each_direction(function, shapes):
    check_everything(function, *((*(leaf(*x) for x in shapes), trips) for trips in (12, 0, 13)))

    def loss(*args):
        return sum(y.sum() for y in parity.tensors(function(*args)))

    compiled = source(loss)
    works = [check_step(loss, compiled, (*(leaf(*x) for x in shapes), n)) for n in (12, 13, 14, 30)]
    assert works[-1] == works[-2] and works[-1].waits == 0


def test_a_loop_takes_any_count_of_lanes():
    compiled = source(workloads.pendulum)
    for lanes in (20, 30):
        check_step(workloads.pendulum, compiled, pendulum_args(lanes, 12))
    for lanes in (2, 65, 1000):
        work = check_step(workloads.pendulum, compiled, pendulum_args(lanes, 12))
        assert work.compiles == 0 and work.launches < 10


def test_lanes_that_meet_are_left_to_the_vm():
    def centred(x, trips):
        for _ in range(trips):
            x = (x - x.mean()).sin() + x.roll(1)
        return x

    assert "no machine code" in check_everything(centred, (leaf(70), 12))


def test_a_bad_counter_in_a_loop_raises_eagers_error():
    def forced(x, forces, trips):
        for i in range(trips):
            x = x.sin() + forces[i]
        return x

    compiled, (x, forces) = source(forced), on_device((data(70), data(12, 70)))
    compiled(x, forces, 12)
    with pytest.raises(IndexError):
        compiled(x, forces, 13)
    assert_close(compiled(x, forces, 11), forced(x.cpu(), forces.cpu(), 11), 1e-9)
    assert counted(lambda: compiled(x, forces, 12))[1][1:] == (1, 0, 0, 0, 0)


def trainer(device, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.to(device).parameters(), **options)

    def step(x, y):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize("options", [{"capturable": True}, {"capturable": True, "foreach": True}])
def test_a_whole_training_step_never_waits(options):
    eager, compiled = trainer("cpu"), source(trainer(DEVICE, **options))
    batch = torch.randn(20, 3), torch.randn(20, 1)
    moved = on_device(batch)
    for _ in range(5):
        loss, work = counted(lambda: compiled(*moved))
        assert_close(loss, eager(*batch), 1e-5)
    assert (work.waits, work.compiles) == (0, 0)


def test_under_capture_an_optimiser_must_be_capturable(monkeypatch):
    """The mock captures nothing, so torch is only told that its stream is being captured."""

    class Stream:
        capturing = False

        def is_capturing(self):
            return self.capturing

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda *_: Stream())
    if torch.__version__ < "2.13":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", Stream().is_capturing)
    batch = on_device((torch.randn(20, 3), torch.randn(20, 1)))
    plain, capturable = source(trainer(DEVICE)), source(trainer(DEVICE, capturable=True))
    for _ in range(3):
        plain(*batch), capturable(*batch)
    Stream.capturing = True
    capturable(*batch)
    with pytest.raises(RuntimeError, match="capturable is False"):
        plain(*batch)
    Stream.capturing = False
    assert plain(*batch).cpu().isfinite()
