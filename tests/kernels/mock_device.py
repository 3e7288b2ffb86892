"""Runs a Python module with the mock of tests/cpp/mock_cuda.cpp as its CUDA device.

    python tests/kernels/mock_device.py pytest tests/kernels/on_mock_device.py
    python tests/kernels/mock_device.py --by-default parity strict programs

With --by-default, new tensors are made on the device. It needs a torch that has no CUDA of its own,
and a process of its own, since the mock must be loaded before torch and can't be unloaded.
"""

import ctypes
import hashlib
import importlib.metadata
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SOURCES = [ROOT / "tests/cpp/mock_cuda.cpp", ROOT / "tests/cpp/mock_cuda.h"]
DEVICE = "cuda:1"
DRIVER, NVRTC = "libcuda.so.1", "libnvrtc.so.13"


class Counts(NamedTuple):
    """As State in mock_cuda.h."""

    compiles: int
    launches: int
    operators: int
    waits: int
    atomics: int
    asserts: int


def counts():
    values = (ctypes.c_int * len(Counts._fields))()
    ctypes.CDLL(DRIVER).mock_cuda_counts(values)
    return Counts(*values)


def counted(action):
    """What the action gives, and what it has had the device do."""
    before, result = counts(), action()
    return result, Counts(*(now - then for now, then in zip(counts(), before)))


def sources():
    """All that the mock NVRTC has been given."""
    read = ctypes.CDLL(DRIVER).mock_cuda_source
    read.restype = ctypes.c_char_p
    return [read(i).decode() for i in range(counts().compiles)]


def library_folder():
    files = *SOURCES, Path(__file__)
    text = "".join([*map(Path.read_text, files), importlib.metadata.version("torch")])
    return ROOT / "build/mock_cuda" / hashlib.sha256(text.encode()).hexdigest()[:16]


def build():
    from torch.utils.cpp_extension import include_paths, library_paths

    folder = library_folder()
    folder.mkdir(parents=True, exist_ok=True)

    def link(name, *arguments):
        options = "-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name
        subprocess.run([os.environ.get("CXX", "c++"), *options, *arguments], check=True)

    includes = [f"-I{ROOT / 'csrc'}", *(f"-isystem{x}" for x in include_paths())]
    # Under conda these hold only links, and torch needs the C++ library beside the real files.
    folders = [x.resolve().parent for path in library_paths() for x in Path(path).glob("libc10.*")]
    paths = [f"{option}{x}" for x in folders for option in ("-L", "-Wl,-rpath,")]
    link(DRIVER, SOURCES[0], *includes, *paths, "-ltorch_cpu", "-lc10")
    link(NVRTC, "-Wl,--no-as-needed", folder / DRIVER)  # It only passes on the other's functions.


def install():
    """The extension then finds both libraries by their names, as it would find NVIDIA's."""
    folder = library_folder()
    if not (folder / NVRTC).exists():
        subprocess.run([sys.executable, __file__, "--build"], check=True)
    for name in (DRIVER, NVRTC):
        ctypes.CDLL(str(folder / name))

    import torch

    torch.cuda._lazy_init = lambda: None
    torch.cuda.default_generators = (torch.default_generator,) * 2  # The mock draws on the host.
    torch.autograd.set_multithreading_enabled(False)  # The mock is not made for threads.
    return torch


def main(arguments):
    if arguments == ["--build"]:
        return build()
    torch = install()
    if arguments[0] == "--by-default":
        torch.set_default_device(DEVICE)
        del arguments[0]
    sys.path += [str(ROOT / "tests/cases"), str(ROOT / "benchmarks")]
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
