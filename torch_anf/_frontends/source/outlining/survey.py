"""Lists a program's fallbacks without running it, by recording on past each that is refused."""

import ast
import types

from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Refusal, Unsupported
from torch_anf._frontends.source import blame, linking
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.recording import call_root
from torch_anf._frontends.source.values import Raised
from torch_anf._frontends.source.variants import Root, VariantCache


def refusals_in(cache: VariantCache, root: Root) -> list[Refusal]:
    """It may miss some, since it passes over the statements that need a refused one's result."""
    found: list[Refusal] = []

    def program(m: Machine) -> None:
        def passes_over(error: Exception, function: types.FunctionType, node: ast.stmt) -> bool:
            is_unbound = isinstance(error, Raised) and isinstance(error.error, UnboundLocalError)
            if not (is_unbound or isinstance(error, Unsupported)):
                return False
            if not blame.is_tensor_code(function):
                return False
            if isinstance(error, Unsupported) and not isinstance(error, RecordingError):
                found.append(blame.refusal_for(error, m.recorder.location))
            return not isinstance(node, ast.Return)  # Its caller's statement needs the result.

        m.passes_over = passes_over
        call_root(m)

    cache.record_with(root, program, {}, linking.probe)
    return found
