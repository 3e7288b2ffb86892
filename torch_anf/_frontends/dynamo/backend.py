"""The entry point of torch.compile(backend="anf")."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from torch_anf import _compat
from torch_anf._capture.backward_graph import restore_grad_modes
from torch_anf._capture.compiler import Flat, Job, compile_program
from torch_anf._capture.fallback import (
    LOOP_MEMORY,
    Location,
    Reporter,
    Unsupported,
    caller_location,
)
from torch_anf._capture.interpreter import Runner
from torch_anf._capture.log import CompilationLog
from torch_anf._frontends.source.function import Variants, is_wrapper, make_wrapper
from torch_anf._frontends.source.outlining.outliner import Outliner

# They tune Inductor. Here all mean the same, so that changing a program's backend is enough.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _has_control_flow(module: fx.GraphModule) -> bool:
    """Control-flow operators and compiled functions need the front end that stages Python."""
    targets = [
        node.target
        for graph in module.modules()
        if isinstance(graph, fx.GraphModule)
        for node in graph.graph.nodes
    ]
    return any(_compat.is_control_operator(target) or is_wrapper(target) for target in targets)


class _Backend:
    __name__ = "anf"

    def __init__(self) -> None:
        # Shared by all graphs, so that a line that Dynamo compiles again does not warn again.
        self._warned: dict[tuple[str, Location], None] = {}

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        self._warned.clear()

    def __call__(
        self,
        gm: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str = "default",
    ) -> Flat:
        if mode not in _MODES:
            raise ValueError(f"torch.compile's mode must be one of {_MODES}, not {mode!r}")
        options = dict(options or {})
        reporter = Reporter(options.pop("strict", False), options.pop("loop_memory", LOOP_MEMORY))
        if not reporter.strict:
            reporter.warned = self._warned
        if options:
            raise TypeError(
                f"the anf backend has no option {min(options)!r}, only 'strict' and 'loop_memory'"
            )
        file, line, name = _compat.traced_function() or (*caller_location(), "graph")
        location = Location(file, line)
        job = Job(name, location, reporter, gm, CompilationLog(name, location))

        if _has_control_flow(gm):
            restore_grad_modes(gm)
            return make_wrapper(gm, Variants(name, job.location, reporter))

        def program(runner: Runner) -> Any:
            placeholders = gm.graph.find_nodes(op="placeholder")
            fakes = [
                runner.recorder.add_input(node.name, given, node.meta.get("example_value", given))
                for node, given in zip(placeholders, example_inputs, strict=True)
            ]
            results = runner.run(gm, *fakes)
            if not isinstance(results, list | tuple):
                raise Unsupported("a graph whose results are not a tuple")
            return results

        with job.log.recording(_compat.failed_guard()):
            restore_grad_modes(gm)
            try:
                return compile_program(job, program, _compat.traced_shapes(), trusts_functions=True)
            except Unsupported as refusal:
                reporter.report(str(refusal), refusal.location or job.location)
        # Its generated code is split round the calls that cannot be compiled.
        outliner = Outliner(reporter, Variants)
        _compat.generate_code(gm)
        return lambda *args: outliner.call(gm, args, {})


backend = _Backend()
