"""Torch functions whose own forms take plain ints serve every size too, with eager's answers."""

import logging

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, compilations, leaf, plans, slow_except, source
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_anf

F64 = torch.float64


@pytest.fixture(autouse=True)
def log_compilations(caplog):
    caplog.set_level(logging.INFO, logger="torch_anf")


def assert_settles(f, make, sizes, caplog):
    """Nothing is compiled or planned after the third of the sizes."""
    compiled = source(f)
    for batch in (sizes[:3], sizes[3:]):
        caplog.clear()
        assert_parity(f, *(lambda n=n: make(n) for n in batch), build=lambda _: compiled)
    assert compilations(caplog) + plans(caplog) == []


def grids(x, k):
    ends = x.detach().min(), x.detach().max()
    return (
        x.T * torch.linspace(0, 1, len(x), dtype=F64),
        torch.linspace(*ends, steps=len(x) + 1),
        torch.logspace(-1, 1, int(k.max()), 2.0),
    )


def frequencies(x, k):
    n, gap = len(x), x.detach()[0, 0]
    return torch.fft.fftfreq(n, 0.1), torch.fft.rfftfreq(n, d=1 / n), torch.fft.fftfreq(n, gap)


def pooled(x, k):
    return (
        F.max_pool1d(x.T, 2),
        nn.MaxPool1d(3, 2, 1, ceil_mode=True, return_indices=True)(x.T[None]),
        torch.max_pool1d(x.T, [2], dilation=2),
        F.max_pool1d(x.T[None], len(x)),
    )


FUNCTIONS = {
    "grids": grids,
    "frequencies": frequencies,
    "pooled": pooled,
    "one_hot": lambda x, k: (F.one_hot(k, len(x)).double() @ x, F.one_hot(k)),
    "combinations": lambda x, k: (torch.combinations(x[:, 0]), torch.combinations(k, 3, True)),
    "take_along_dim": lambda x, k: (x.take_along_dim(k[:, None] - 2, 0), x.take_along_dim(k)),
    "kron": lambda x, k: (torch.kron(x, x.T.contiguous()), x[:, 0].kron(x)),
    "block_diag": lambda x, k: torch.block_diag(x, k, x[0, 0], x.T),
}


def rows_and_indices(n):
    return leaf(n, 3), torch.arange(n).flip(0).clamp(max=n - 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_new_sizes_compile_nothing(name, caplog):
    assert_settles(FUNCTIONS[name], rows_and_indices, (9, 12, 11, 8, 15), caplog)


def test_a_count_may_be_zero_or_one_but_not_negative():
    def f(n):
        return torch.linspace(1, 2, n), torch.fft.fftfreq(n), torch.fft.rfftfreq(n)

    compiled = source(f)
    assert_parity(f, *(lambda n=n: n for n in (4, 5, 1, 0)), build=lambda _: compiled)
    with pytest.raises(RuntimeError, match="non-negative"):
        compiled(-1)


@pytest.mark.parametrize("build", [source, backend])
@pytest.mark.parametrize("wrong", [3, -1])
def test_a_class_that_is_out_of_range_raises(wrong, build):
    compiled = build(lambda classes: F.one_hot(classes, 3))
    assert compiled(torch.tensor([2])).tolist() == [[0, 0, 1]]
    with pytest.raises(RuntimeError):
        compiled(torch.tensor([wrong]))


def test_a_count_of_classes_may_turn_out_to_ask_for_the_default():
    calls = (lambda n=n: (torch.tensor([0, 2]), n) for n in (4, 5, -1, 6))
    assert_parity(lambda classes, n: F.one_hot(classes, n), *calls, build=source)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, num_layers=2, dropout=0.5),
}


def sentences(longest):
    lengths = torch.randint(1, longest, (longest // 3,))
    lengths[1] = longest
    return leaf(len(lengths), longest + 1, 3), lengths


@pytest.mark.parametrize("name", slow_except(LAYERS, quick=["lstm"]))
def test_packed_sequences_of_new_lengths_compile_nothing(name, caplog):
    layer = LAYERS[name]().double()

    def encode(xs, lengths):
        packed, state = layer(pack_padded_sequence(xs, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True, padding_value=-1.0), state

    assert_settles(encode, sentences, (10, 13, 16, 6, 22), caplog)


@pytest.mark.filterwarnings("ignore::torch_anf.FallbackWarning")
@pytest.mark.parametrize(("lengths", "words"), [([2, 3], "sorted"), ([3, 0], "greater than 0")])
def test_bad_lengths_raise_as_in_eager(lengths, words):
    compiled, xs = torch_anf.compile(lambda xs, n: pack_padded_sequence(xs, n).data), leaf(3, 2)
    for _ in range(2):
        assert compiled(xs, torch.tensor([3, 1])).tolist() == xs.flatten()[[0, 1, 2, 4]].tolist()
        with pytest.raises(RuntimeError, match=words):
            compiled(xs, torch.tensor(lengths))
