"""A compiled callable: it runs whole where it can, and otherwise in outlined runs of statements."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Location, Reporter, Unsupported
from torch_anf._frontends.source import exporting
from torch_anf._frontends.source.linking import NeedsTransform, Refused, TransformableHost
from torch_anf._frontends.source.outlining.outliner import Outliner
from torch_anf._frontends.source.recording import call_root
from torch_anf._frontends.source.under_transform import TransformedVariants
from torch_anf._frontends.source.variants import MISS, Root, VariantCache

MAX_VARIANTS = 64
MAX_REFUSALS = 4  # After this many variants, none of which compiled, no more are recorded.


class Variants(VariantCache):
    """What has been compiled for one callable. A call's root is (function, args, kwargs)."""

    host_class = TransformableHost

    def __init__(self, name: str, location: Location, reporter: Reporter) -> None:
        super().__init__(name, location, reporter, Variants)
        self._outliner = Outliner(reporter, Variants)
        self.transformed = TransformedVariants(name, location, reporter, Variants)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        root = function, args, kwargs
        try:
            if (result := self.run_known(root)) is not MISS:
                return result
            if _compat.is_traced():
                if _compat.is_exporting_python():
                    return exporting.call(self.name, self.location, self.reporter, root)
                # The tracer needs the program itself. Ours has lost each detach and custom rule.
                return function(*args, **kwargs)
            if _compat.is_dynamo_example((args, kwargs)):
                return self._example_result(root)
            return self._compile_and_run(root)
        except NeedsTransform:
            is_local = None
        except Refused as refused:
            is_local = refused.location is not None
        return self.transformed.call(root) if is_local is None else self.fall_back(root, is_local)

    def fall_back(self, root: Root, is_local: bool) -> Any:
        """`is_local` says that some of the code is to blame, so the rest may still be compiled."""
        function, args, kwargs = root
        return self._outliner.call(*root) if is_local else function(*args, **kwargs)

    def _compile_and_run(self, root: Root) -> Any:
        if _compat.is_under_transform():
            raise NeedsTransform
        if len(self.recent) >= MAX_REFUSALS and all(variant.refusal for variant in self.recent):
            raise Refused(self.location)
        cause, location = self.cause(root)
        if len(self.recent) >= MAX_VARIANTS:
            self.reporter.report(f"{self.name} again, after {MAX_VARIANTS} times", self.location)
            raise Refused(self.location)
        with self.log.recording(cause, location):
            variant = self.link(recording := self.record(root, call_root))
        if not (variant.refusal and recording.is_doubtful):
            del recording  # It holds the fakes of the whole program.
            return self.run_new(variant, root)
        try:
            result = root[0](*root[1], **root[2])
        except Exception as error:
            error.add_note("raised at {}:{}".format(*variant.refusal.location))
            raise
        self.add(variant)
        self.reporter.report(*variant.refusal)
        return result

    def _example_result(self, root: Root) -> Any:
        """Dynamo is asking what the results look like, so as to keep this call in its graph."""

        def unknown(*_: Any) -> Any:
            raise Unsupported("a value that only a run can give")

        examples = _compat.tree_map(_compat.real_example, root[1:])
        recording = self.record_with((root[0], *examples), call_root, {}, unknown)
        m, values = recording.m, [] if recording.refusal else recording.finished[1].values
        is_known = all(x is not None and all(type(n) is int for n in x.shape) for x in values)
        has_objects = len(m.wanted_slots) > sum(map(len, m.candidates))
        if not values or not is_known or has_objects or m.effects or m.recorder.written:
            _compat.break_graph()
        return recording.finished[1].make(list(map(_like, values)), [None] * len(m.wanted_slots))[0]


def _like(fake: Tensor) -> Tensor:
    made = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return made.requires_grad_().clone() if fake.requires_grad else made


def is_wrapper(function: Any) -> bool:
    return getattr(function, "__globals__", None) is globals()


def make_wrapper(function: Callable[..., Any], variants: Variants) -> Callable[..., Any]:
    def compiled(*args: Any, **kwargs: Any) -> Any:
        for variant in variants.recent:
            if (
                variant.is_plain
                and type(fetched := variant.reader.read((function, args, kwargs))) is tuple
            ):
                try:
                    return variant.function(*fetched)[0]  # type: ignore[misc]
                except NeedsTransform:
                    break
                except Exception as error:
                    if not variant.leaves_to_python(error):
                        raise
                    variant.report(error, variants.reporter)
                    is_local = isinstance(error, Refused) and error.location is not None
                return variants.fall_back((function, args, kwargs), is_local)
            break
        return variants.call(function, args, kwargs)

    functools.update_wrapper(compiled, function, updated=())
    _compat.keep_whole_in_dynamo(compiled)
    return compiled
