"""What the examples share: timing a training step in eager and compiled."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def compare(eager: Callable[..., Tensor], compiled: Callable[..., Tensor], *args: Any) -> None:
    compare_on(eager, compiled, [args] * 15)


def compare_on(
    eager: Callable[..., Tensor], compiled: Callable[..., Tensor], batches: Sequence[Sequence[Any]]
) -> None:
    """Prints the median time of a loss and its backward. The two take turns, so noise hits both."""
    times: tuple[list[float], list[float]] = [], []
    for args in batches:
        for loss, seconds in zip((eager, compiled), times):
            start = time.perf_counter()
            loss(*args).backward()
            seconds.append(time.perf_counter() - start)
    slow, fast = (1e3 * statistics.median(seconds) for seconds in times)
    print(f"a step takes {slow:.2f} ms in eager and {fast:.2f} ms compiled: {slow / fast:.1f}x")
