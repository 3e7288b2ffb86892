"""Which loops are staged. A program means the same either way, and tests check that it does."""

import contextlib
from collections.abc import Iterator
from typing import Literal

SHORT_LOOP = 8  # Up to this many trips are unrolled, if they are known.

Loops = Literal["long", "every", "unknown", "none"]  # "unknown": only if the count of trips is.

_staged: Loops = "long"


@contextlib.contextmanager
def staging(loops: Loops) -> Iterator[None]:
    """For the functions that are recorded meanwhile, on any thread."""
    global _staged
    before, _staged = _staged, loops
    try:
        yield
    finally:
        _staged = before


def stages_loops() -> bool:
    return _staged != "none"


def is_short(trips: int) -> bool:
    """Whether a loop that is known to make so many trips is unrolled."""
    return _staged == "unknown" or trips <= (0 if _staged == "every" else SHORT_LOOP)
