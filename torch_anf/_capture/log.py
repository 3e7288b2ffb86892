"""Says why each recording and plan was made, and warns of a function that never stops compiling."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator

from torch_anf._capture.fallback import Location

RECOMPILATIONS_TO_WARN = 16

_log = logging.getLogger("torch_anf")


class CompilationLog:
    """For one function. TORCH_LOGS=+torch_anf shows its records."""

    def __init__(self, name: str, location: Location) -> None:
        self._name = name
        self._location = location
        self._recompilations = 0

    @contextlib.contextmanager
    def recording(self, change: str, location: Location | None = None) -> Iterator[None]:
        """`change` says why no earlier recording would do. It is empty for the first."""
        start = time.perf_counter()
        yield
        self._note("compiled", self._name, change, location, time.perf_counter() - start)

    def plan(self, name: str, change: str, seconds: float) -> None:
        self._note("planned", name, change, None, seconds)

    def _note(
        self, verb: str, name: str, change: str, location: Location | None, seconds: float
    ) -> None:
        cause = "{}:{}: {}".format(*(location or self._location), change or "first call")
        message = "%s %s (%s) in %.0f ms"
        _log.info(message, verb, name, cause, 1e3 * seconds, extra={"seconds": seconds})
        self._recompilations += bool(change)
        if change and self._recompilations == RECOMPILATIONS_TO_WARN:
            warnings.warn_explicit(
                f"torch_anf has compiled {self._name} again {RECOMPILATIONS_TO_WARN} times, "
                f"most lately for {cause}. TORCH_LOGS=+torch_anf gives every cause.",
                RuntimeWarning,
                *self._location,
            )
