import signal

import pytest
import torch

import torch_anf


def pytest_configure(config):
    torch_anf._C.set_verifying(True)
    # A shell's background job starts with Ctrl-C ignored, and the tests of it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A fallback gives eager's answer, so one that nobody asked for must not pass as a success.
    config.addinivalue_line("filterwarnings", "error::torch_anf.FallbackWarning")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:torch")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
