"""Runs one scenario twice, with its function compiled and not, and compares all that it reports."""

import logging
import warnings

import torch
from support import source
from torch.testing import assert_close

import torch_anf


def lenient(function):
    """Compiles, and lets it fall back in silence."""
    compiled = torch_anf.compile(function)

    def call(*args):
        with warnings.catch_warnings(action="ignore", category=torch_anf.FallbackWarning):
            return compiled(*args)

    return call


def assert_same(scenario, build=source):
    """`scenario(build)` makes its own state, and yields numbers and tensors as it goes."""
    seen = []
    for how in (lambda function: function, build):
        torch.manual_seed(0)
        seen.append([x.detach().clone() if torch.is_tensor(x) else x for x in scenario(how)])
    assert seen[0]
    assert_close(seen[1], seen[0], equal_nan=True)


def recordings(caplog, action):
    """How many times a function was recorded while `action()` ran."""
    caplog.clear()
    with caplog.at_level(logging.INFO, logger="torch_anf"):
        action()
    return sum(record.getMessage().startswith("compiled") for record in caplog.records)
