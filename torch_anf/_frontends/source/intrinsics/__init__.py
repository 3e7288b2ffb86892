"""The functions that the front end carries out itself. Importing this package registers them.

The interpreter finds them through registry.py, and imports none of them.
"""

# ruff: noqa: F401

from torch_anf._frontends.source.autograd import backward, functions, hooks, inlining
from torch_anf._frontends.source.intrinsics import (
    control,
    copying,
    forward_mode,
    generators,
    grad_modes,
    instances,
    jacobians,
    members,
    optimizers,
    packing,
    recurrent,
    size_functions,
    standard,
    torch_functions,
    transforms,
    vmap,
)
