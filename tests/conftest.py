import signal

import pytest
import torch

import torch_anf

_AWKWARD = "test_what_a_rule_cannot_express_still_gives_the_eager_answer"
# Before 2.13, Dynamo changes these before any backend sees them, or eager itself refuses them.
NEED_2_13 = {
    "test_edge[same_tensor_twice_to_function]",
    "test_edge[hook_on_intermediate]",
    "test_hook[hook_that_reads_its_tensor]",
    f"{_AWKWARD}[hook reads a later write]",
    f"{_AWKWARD}[write after a hook]",
    f"{_AWKWARD}[hook on a result]",
    f"{_AWKWARD}[two hooks]",
    "test_a_dirty_argument_gets_the_functions_history[build1]",  # Dynamo drops mark_dirty.
    "test_function[defaults and keywords]",  # Function.apply takes no keywords.
}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in NEED_2_13 and torch.__version__ < "2.13":
            item.add_marker(pytest.mark.xfail(reason="a fault of this release of torch"))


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
