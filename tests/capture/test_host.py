"""What the C++ side asks of Python."""

import pytest
import torch
from support import data, fallbacks
from torch.testing import assert_close

import torch_anf
from torch_anf._capture.fallback import Location, Reporter
from torch_anf._capture.host import Host


def host(strict=False):
    return Host(lambda _, args: args, Reporter(strict), Location("model.py", 1))


def tensor(sizes, strides=None, dtype=torch.float32):
    return dtype, torch.device("cpu"), sizes, strides


MATRIX = tensor((4, 3), (3, 1))
INFERRED = [
    ("t", [MATRIX], tensor((3, 4), (1, 3))),
    ("t", [tensor((4, 3))], tensor((3, 4))),
    ("mul.Tensor", [tensor((2,), (1,), torch.int64), float], tensor((2,), (1,))),
    ("mm", [tensor((-1, 4)), MATRIX], tensor((-1, 3))),
    ("add.Tensor", [tensor((-1, 3)), tensor((-1, 1))], tensor((-1, 3))),
    ("slice.Tensor", [tensor((-1, 3)), 0, 0, 2], tensor((-1, 3))),
    ("slice.Tensor", [MATRIX, 0, int, int], tensor((-1, 3))),
    ("select.int", [MATRIX, 0, int], tensor((3,), (1,))),
    ("cat", [[MATRIX, MATRIX], 1], tensor((4, 6), (6, 1))),
    ("nonzero", [MATRIX], tensor((-1, 2), None, torch.int64)),
    ("arange.start", [5, float], tensor((-1,))),
    ("clone", [tensor((4, 3), (1, 4)), 0], MATRIX),
    ("zeros", [[2], torch.float32, 0, torch.device("cpu")], tensor((2,), (1,))),
    ("max.dim", [MATRIX, 1], [tensor((4,), (1,)), tensor((4,), (1,), torch.int64)]),
    ("_local_scalar_dense", [tensor((), ())], float),
]


@pytest.mark.parametrize("op,args,want", INFERRED, ids=[case[0] for case in INFERRED])
def test_infer(op, args, want):
    assert host().infer(op, args) == want


def test_infer_refuses_to_guess_a_dimension():
    with pytest.raises(TypeError):
        host().infer("unsqueeze", [MATRIX, int])


def test_cut_is_differentiated_twice_and_warns_once():
    cut, x, y, u, v = host().native("mul.Tensor", "model.py", 7), *data(4, 3)
    first = cut.vjp([True, False])
    second = first.vjp([True, True, True])

    def run():
        assert_close(cut(x, y), x * y)
        assert_close(first(x, y, u), (u * y, None))
        assert_close(second(x, y, u, (v, None)), (None, u * v, y * v))

    (message,) = fallbacks(run)
    assert "model.py:7" in message and "mul.Tensor" in message


def test_cut_takes_lists_and_one_tensor_twice():
    pullback, x, dout = host().native("cat", "", 0).vjp([True, False]), data(2), data(4)
    fallbacks(lambda: assert_close(pullback([x, x], 0, dout), ([dout[:2], dout[2:]], None)))


def test_strict_cut_raises_only_when_its_gradient_is_called():
    cut, x = host(strict=True).native("sin", "model.py", 7), data(3)
    pullback = cut.vjp([True])
    assert_close(cut(x), x.sin())
    with pytest.raises(torch_anf.UnsupportedError, match="model.py:7"):
        pullback(x, x)


def test_dynamo_compiles_nothing_that_a_backward_asks_for():
    asked, graphs, x = host(), [], data(3)

    def record(graph, example_inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=record)
    def step():
        cut = asked.native("sin", "", 0)
        return asked.infer("t", [MATRIX])[2], cut(x), cut.vjp([True])(x, x)

    fallbacks(lambda: assert_close(step(), ((3, 4), x.sin(), (x.cos() * x,))))
    assert not graphs
