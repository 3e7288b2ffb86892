"""torch.export of compiled code: inner gradients, sizes that vary, and control flow on data."""

import copy
import inspect
import subprocess
import sys
from pathlib import Path

import libraries
import pytest
import torch
import torch.nn.functional as F
from support import source
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torch_anf


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.radial, self.readout = nn.Linear(1, 8), nn.Linear(8, 1)

    def forward(self, pos, edges):
        pos = pos.detach().requires_grad_()
        r = (pos[edges[0]] - pos[edges[1]]).norm(dim=1, keepdim=True)
        atoms = pos.new_zeros(pos.size(0), 8).index_add(0, edges[1], F.silu(self.radial(r)))
        energy = self.readout(F.silu(atoms)).sum()
        return energy, -torch.autograd.grad(energy, pos, create_graph=self.training)[0]


def molecule(atoms, bonds):
    start = torch.randint(atoms, (bonds,))
    return torch.randn(atoms, 3), torch.stack(
        [start, (start + torch.randint(1, atoms, (bonds,))) % atoms]
    )


def test_export_of_forces_needs_only_pytorch(tmp_path):
    model = Potential().eval()
    sizes = {0: torch.export.Dim("atoms")}, {1: torch.export.Dim("bonds")}
    exported = torch.export.export(source(model), molecule(5, 9), dynamic_shapes=sizes)
    torch.export.save(exported, tmp_path / "potential.pt2")
    sample = molecule(11, 40)
    torch.save((sample, [y.detach() for y in model(*sample)]), tmp_path / "sample.pt")
    script = """
import sys, torch
sys.modules["torch_anf"] = None
sample, want = torch.load("sample.pt")
with torch.inference_mode():
    torch.testing.assert_close(list(torch.export.load("potential.pt2").module()(*sample)), want)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_an_exported_potential_still_trains():
    model = Potential()
    sizes = {0: Dim("atoms")}, {1: Dim("bonds")}
    exported = torch.export.export(source(model), molecule(5, 9), dynamic_shapes=sizes).module()
    sample = molecule(7, 20)
    got, want = (
        torch.autograd.grad(sum(y.square().sum() for y in f(*sample)), [*f.parameters()])
        for f in (exported, model)
    )
    assert_close(got, want)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.rand(3, dtype=torch.float64) + 0.5)
        self.register_buffer("calls", torch.zeros([]))

    def forward(self, x):
        self.calls += 1
        return self.function(x, self.w)


def slope(f, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)[0]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, dout):
        return 2 * dout


def curvature(x, w):
    first = torch.func.grad(lambda x: (x * w).tanh().mean(0).square().sum())
    return torch.func.grad(lambda x: first(x).square().sum())(x) / x.size(0)


def masked(x, w):
    return slope(lambda x: (x[x[:, 0] > 0.5] * w).exp()[:, 1:].clamp(max=3), x)


def with_a_rule(x, w):
    return slope(lambda x: Doubled.apply(x * w) * torch.tensor([1.0, 2.0, 3.0]), x)


def through_a_counted_loop(x, w):
    def advance(x):
        for i in range(12):
            x = x + 0.1 * i * torch.sin(x * w)
        return x

    return slope(advance, x)


def relaxed(x, w):
    steps = 0
    while x.abs().max() > 0.05:
        x = x - 0.2 * slope(lambda x: (x * x * w).cosh() + x * x, x)
        steps += 1
    return x * steps


def over_rows(x, w):
    total = torch.zeros_like(w)
    for i in range(x.size(0)):
        total = total.cos() + x[i] * w
    return total


def branching(x, w):
    assert x.max() < 100
    return (x * w).sin() if x.sum() > 10 else x


def export(compiled):
    x = torch.rand(4, 3, dtype=torch.float64)
    return torch.export.export(compiled, (x,), dynamic_shapes=({0: Dim("rows")},))


@pytest.mark.parametrize(
    "f", [curvature, masked, with_a_rule, through_a_counted_loop, relaxed, over_rows, branching]
)
def test_exported_code_matches_at_other_sizes(f, tmp_path):
    model = Calls(f)
    torch.export.save(export(source(model)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert model.calls == 0
    for rows in 2, 19:
        x = torch.rand(rows, 3, dtype=torch.float64)
        assert_close(loaded(x), model(x))
    assert loaded.calls == 2


def test_a_compiled_function_exports_inside_a_plain_module():
    model, x = Calls(source(curvature)), torch.rand(6, 3, dtype=torch.float64)
    assert_close(export(model).module()(x), curvature(x, model.w))


class Averaging(Calls):
    def forward(self, x):
        self.calls = self.calls + self.function(x, self.w).sum().float().detach()
        return x * self.calls


def test_a_buffer_that_is_assigned_to_keeps_changing():
    model, x = Averaging(curvature), torch.rand(6, 3, dtype=torch.float64)
    exported = export(source(copy.deepcopy(model))).module()
    assert_close([exported(x) for _ in range(2)], [model(x) for _ in range(2)])


def test_an_assertion_on_data_is_kept():
    exported = export(source(Calls(branching))).module()
    with pytest.raises(RuntimeError, match="test_export.py"):
        exported(torch.full((2, 3), 200.0, dtype=torch.float64))


def through_a_while(x, w):
    def shrink(x):
        while x.max() > 0.1:  # Here.
            x = x * w.sin()
        return x

    return slope(shrink, x)


def collected(x, w):
    rows = []
    for row in x:  # Here.
        rows.append(w := w.sin() + row)
    return torch.stack(rows)


@pytest.mark.parametrize("f", [through_a_while, collected])
def test_a_loop_that_cannot_be_exported_is_named(f):
    lines, first = inspect.getsourcelines(f)
    line = first + next(i for i, text in enumerate(lines) if "# Here." in text)
    model = source(Calls(f))
    with pytest.raises(torch_anf.UnsupportedError, match=f"test_export.py:{line}: .* staged loop"):
        export(model)
    x = torch.rand(5, 3, dtype=torch.float64)
    assert_close(model(x), f(x, model.w))


def test_a_choice_by_size_is_guarded():
    def f(x, w):
        return curvature(x, w) if x.size(0) < 10 else x

    with pytest.raises(Exception, match="Constraints violated"):
        export(source(Calls(f)))


def test_code_that_we_cannot_compile_exports_as_it_would_without_us():
    def f(x, w):
        return eval("x * w")

    model, x = Calls(f), torch.rand(6, 3, dtype=torch.float64)
    assert_close(export(source(model)).module()(x), x * model.w)


@pytest.mark.slow
def test_mace_exports_with_its_forces_and_stress():
    model = libraries.make_mace(2, torch.float64).eval()

    def batch(counts):
        found = libraries.mace_batch(counts, torch.float64)
        cells = 5 * torch.eye(3, dtype=torch.float64).repeat(len(counts), 1)
        return {name: x.detach() for name, x in found.items()} | {"cell": cells}

    example, options = batch([4, 5, 6]), {"compute_stress": True}
    sizes = {name: {int(name == "edge_index"): Dim.DYNAMIC} for name in example}
    shapes = {"data": sizes, "compute_stress": None}
    exported = torch.export.export(source(model), (example,), options, dynamic_shapes=shapes)
    for counts in [7, 3], [5, 9, 4, 6]:
        data = batch(counts)
        got, want = exported.module()(dict(data), **options), model(dict(data), **options)
        for name in "energy", "forces", "stress":
            assert_close(got[name], want[name])


@pytest.mark.slow
def test_a_packaged_potential_runs_from_cpp(tmp_path):
    from torch.utils import cpp_extension

    model, package = Potential().eval(), tmp_path / "potential.pt2"
    sizes = {0: Dim("atoms")}, {1: Dim("bonds")}
    exported = torch.export.export(source(model), molecule(5, 9), dynamic_shapes=sizes)
    torch._inductor.aoti_compile_and_package(exported, package_path=str(package))

    program = Path(__file__).parents[2] / "examples" / "run_potential.cpp"
    flags = [f"-I{path}" for path in cpp_extension.include_paths()]
    for path in cpp_extension.library_paths():
        flags += [f"-L{path}", f"-Wl,-rpath,{path}"]
    command = ["c++", "-std=c++20", program, *flags, "-ltorch_cpu", "-lc10", "-o", tmp_path / "run"]
    subprocess.run(command, check=True)

    positions = torch.randn(11, 3)
    edges = (~torch.eye(11, dtype=torch.bool)).nonzero().T
    text = " ".join(map(str, positions.flatten().tolist()))
    printed = subprocess.check_output([tmp_path / "run", package], input=text, text=True)
    want = torch.cat([y.detach().flatten() for y in model(positions, edges)])
    assert_close(torch.tensor([*map(float, printed.split())]), want, rtol=1e-4, atol=1e-4)
