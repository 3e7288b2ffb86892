"""Turns the LLVM IR that C++ prints into machine code for this processor, through llvmlite."""

import contextlib
import functools
import importlib
import logging
import platform
import threading
import time
import warnings
from typing import Any

import torch

with contextlib.suppress(ImportError, OSError):  # _binding warns, if code is ever wanted.
    importlib.import_module("llvmlite.binding")

_log = logging.getLogger("torch_anf")
_lock = threading.Lock()  # LLVM's context takes one thread at a time.


class MachineCode:
    """The address of an array of functions, which last as long as this does."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.address: int = engine.get_global_value_address("kernels")


def vector_bytes() -> int:
    """As ATen's kernels have, so that ATEN_CPU_CAPABILITY rules both. 0 if none can be made."""
    return _widest_vectors() if _binding() else 0


@functools.cache
def _widest_vectors() -> int:
    if platform.machine() in ("arm64", "aarch64"):
        return 16
    # Without AVX2 there is no fused multiply-add, which the elementary functions need.
    return {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 0)


@functools.cache
def _binding() -> Any:
    """None, after one warning, where LLVM can't run: as where no memory may be made executable."""
    try:
        from llvmlite import binding  # type: ignore[import-untyped]

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.check_jit_execution()
    except (ImportError, OSError) as error:
        warnings.warn(f"torch_anf runs without machine code: {error}", RuntimeWarning, 1)
        return None
    return binding


@functools.cache
def _features(llvm: Any) -> str:
    features = llvm.get_host_cpu_features()
    if vector_bytes() == 32:
        features.update({name: False for name in features if name.startswith("avx512")})
    return str(features.flatten())


@functools.lru_cache(maxsize=256)
def compile_module(text: str) -> MachineCode | None:
    """Equal modules are compiled once. No pass is run, since the IR comes as it should be."""
    with _lock:
        if (llvm := _binding()) is None:
            return None
        start = time.perf_counter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=_features(llvm), opt=2, jit=True
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
        engine.finalize_object()
        code = MachineCode(engine)
    milliseconds = 1e3 * (time.perf_counter() - start)
    _log.debug("made machine code of %d lines in %.0f ms", text.count("\n"), milliseconds)
    return code
