"""Measures how time, memory and compilation grow with trips, graph size and threads.

    python scaling.py              # everything
    python scaling.py memory       # or growth, or threads

Memory needs Linux and glibc.
"""

import argparse
import ctypes
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Imported here, so that no first step pays for it.
from systems import Step, anf, eager
from workloads import WORKLOADS, layers, lstm, mlp, pendulum

import torch_anf


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(*steps: Step) -> list[float]:
    """Median seconds. The steps take turns, so that noise hits all alike."""
    rounds = [[min(seconds(step) for _ in range(4)) for step in steps] for _ in range(15)]
    return [statistics.median(times) for times in zip(*rounds)]


def peak_bytes(step: Step) -> int:
    """What a warm step adds to the resident size, once all that is spare has been given back."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        )

    step()
    torch_anf._C.free_spare_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    results = step()  # noqa: F841  They count.
    return max(status("VmHWM"), status("VmRSS")) - before


def first_step(loss: Callable[..., Any], args: tuple[Any, ...]) -> float:
    return statistics.median(seconds(anf(loss, args)) for _ in range(3))


def growth() -> None:
    *swinging, drag, _ = WORKLOADS["pendulum"].make_args()
    # With all of the drag, the long run's gradients would be denormal, and time that instead.
    swinging.append((drag / 10).detach().requires_grad_())
    _, *cell = WORKLOADS["lstm"].make_args()
    for loss, sizes in (
        (pendulum, [(*swinging, trips) for trips in (1000, 10_000)]),
        (lstm, [(torch.randn(trips, 8, 32), *cell) for trips in (100, 1000)]),
    ):
        steps = [anf(loss, args) for args in sizes]
        memory = [peak_bytes(step) for step in steps]
        times, firsts = in_turns(*steps), [first_step(loss, args) for args in sizes]
        compiling = [first - warm for first, warm in zip(firsts, times)]
        time_x, memory_x, compile_x = (large / small for small, large in (times, memory, compiling))
        print(
            f"{loss.__name__}, 10x the trips: {time_x:.1f}x the time, {memory_x:.1f}x the memory,"
            f" {compile_x:.2f}x the compile time"
        )
    data = WORKLOADS["mlp"].make_args()[:2]
    small, large = (first_step(mlp, (*data, *layers(*[32] * depth, 10))) for depth in (20, 200))
    print(f"mlp, 10x the layers: {large / small:.1f}x the compile time")


def threads() -> None:
    def using(count: int, step: Step) -> Step:
        return lambda: (torch.set_num_threads(count), step())[1]

    for name, workload in WORKLOADS.items():
        step = anf(workload.loss, workload.make_args())
        one, two = in_turns(using(1, step), using(2, step))
        print(f"{name:10} two threads are {one / two:.2f}x as fast as one", flush=True)


def memory() -> None:
    for name, workload in WORKLOADS.items():
        args = workload.make_args()
        theirs, ours = (peak_bytes(system(workload.loss, args)) for system in (eager, anf))
        print(f"{name:10} peak {theirs / 1e6:7.2f} MB in eager, {ours / 1e6:7.2f} MB compiled")


def main() -> None:
    parts = {part.__name__: part for part in (growth, threads, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        torch.manual_seed(0)
        torch.set_num_threads(1)
        parts[name]()


if __name__ == "__main__":
    main()
