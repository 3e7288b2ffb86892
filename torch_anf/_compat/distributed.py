"""The inside of DDP and FSDP2."""

import types

_DDP = "torch.nn.parallel.distributed"
_FSDP = "torch.distributed.fsdp."
_TO_THE_MODULE = ("DistributedDataParallel.forward", "DistributedDataParallel._run_ddp_forward")


def calls_replica(function: types.FunctionType) -> bool:
    """Whether it lies on the way from a call of DDP to the module that it wraps."""
    home = function.__globals__.get("__name__")
    return home == _DDP and function.__code__.co_qualname in _TO_THE_MODULE


def coordinates_ranks(function: types.FunctionType) -> bool:
    """Whether it is their own work round a module's call, such as gathering the weights."""
    home = str(function.__globals__.get("__name__"))
    return (home == _DDP or home.startswith(_FSDP)) and not calls_replica(function)
