"""The facts of one build, which all attempts at its plan share."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import chain
from typing import Collection, Iterable, Sequence

from ..errors import BuildError, EngineError
from ..foreign import Arrays
from ..runtime import cache, driver
from ..runtime.engine import device_index
from ..runtime.signature import Profile, TensorSpec
from . import calibration, networks, precision
from .apart import require_no_callers_code
from .check.rule import Rule
from .job import Job, Original
from .onnx import autocast, fusions, overflow, rewrite
from .onnx.skeleton import skeleton
from .onnx.source import Source
from .subprocesses import is_a_subprocess
from .tuning import steps as tuning


class Blueprint:
    """A graph with its options, ready for TensorRT. Making one refuses options that do not suit it, and rewrites it.

    Attributes:
        folder: For temporary files.
        gpu: None where TensorRT-RTX builds without one.
        specs: The inputs. A shape tensor is `on_host`.
        batches: The calibration data.
        wanted: The nodes that stay in fp32 in any attempt: the user's, those that a rewrite asks for, and autocast's.
        can_be_tuned: Whether TensorRT may get a tuned copy of the graph.
        key: Names this graph, with its weights and options, in the cache. None if it is not to be cached.
    """

    def __init__(self, job: Job, source: Source, profiles: Sequence[Profile], original: Original, folder: str) -> None:
        self.job, self.settings, self.source = job, job.settings, source
        self.profiles, self.original, self.folder = profiles, original, folder
        try:
            self.gpu = driver.device(device_index(job.device or 0)) if driver.has_gpu() else None
        except EngineError as error:
            raise BuildError(str(error)) from error
        if is_a_subprocess():
            require_no_callers_code(source, self.settings)
        precision.check(source, self.settings, job.calibration is not None, self.gpu)
        self.specs = [spec._replace(on_host=_has_range_of_values(spec, profiles)) for spec in source.inputs]
        self.examples = {spec.name: array for spec, array in zip(self.specs, next(iter(original.batches), ()))}
        self.batches = self._calibration_batches()
        self.rule = Rule(precision.loosest(source, self.settings), job.tolerance)
        rewrite.rewrite(source)
        needs_its_layers = self.settings.keep_fp32 or self.settings.precision == "int8"
        if not needs_its_layers:
            fusions.rearrange(source, folder)
        self.can_be_tuned = not (needs_its_layers or self.settings.has_users_hook) and tuning.applies_to(source)
        is_narrow = self.settings.precision in ("fp16", "bf16") or source.is_half()
        self.wanted = source.select(self.settings.keep_fp32) | (autocast.nodes_in_fp32(source) if is_narrow else set())
        job.is_lowered = precision.lowers_to_fp16(source, self.settings)
        if job.is_lowered and job.shows_overflow:
            overflow.add_output(source)
        self.wanted |= source.needs_fp32
        self._is_readable = False
        self.key = self._key([source.data], source.external_files) if self._can_be_cached() else None

    def require_readable(self) -> None:
        """Raises now if TensorRT cannot parse the graph. Call it before work on the CPU, which can take minutes."""
        if self._is_readable:
            return
        with self.gpu or nullcontext():
            try:
                networks.parse(networks.create_builder(), self.source)
            except BuildError:
                if not self.can_be_tuned:
                    raise
                networks.parse(networks.create_builder(), tuning.tuned(self.source, self.wanted))
        self._is_readable = True

    def key_for_any_weights(self, graph: Source, kept: Collection[str]) -> str:
        """Names a graph with its options and its nodes in fp32, whatever its weights and the names within it."""
        return self._key([skeleton(graph), repr((graph.places_of(kept), self.job.part)).encode()])

    def _can_be_cached(self) -> bool:
        """Whether all that shapes the plan can be hashed. A hook cannot, nor a plugin that we did not load."""
        settings = self.settings
        if not self.job.cache or settings.has_users_hook:
            return False
        cache.limit()  # a wrong setting must show now, not after the build
        return bool(settings.plugins) or not self.source.has_custom_operators()

    def _key(self, graph: Iterable[bytes], files: Iterable[str] = ()) -> str:
        """Hashes a graph's bytes with the options, the ranges and the calibration data."""
        # An example stands in for a missing range: its shape, or for what may be a shape tensor its values.
        stand_ins = [
            (tuple(example.shape), example.tolist() if example.ndim < 2 and "int" in spec.dtype else None)
            for spec, example in zip(self.specs, self.examples.values())
            if not all(spec.name in profile for profile in self.profiles)
        ]
        options = repr((self.settings, self.profiles, stand_ins)).encode()
        arrays = (array.tobytes() for batch in self.batches for array in batch)
        return cache.key(self.gpu, chain([options], graph, arrays), (*files, *self.settings.plugins))

    def _calibration_batches(self) -> list[Arrays]:
        """Collects the calibration data, at the first profile's usual shapes."""
        if self.job.calibration is None:
            return []
        wanted, profile = [], self.profiles[0]
        for spec in self.specs:
            shape = tuple(self.examples[spec.name].shape) if spec.name in self.examples else spec.shape
            wanted.append(profile[spec.name][1] if spec.name in profile and -1 in spec.shape else shape)
            if -1 in wanted[-1]:
                raise BuildError(
                    f"Input {spec.name!r} of {self.source.label} is dynamic, and shapes= gives it no range."
                )
        return calibration.collect(self.job.calibration, self.specs, wanted)


def _has_range_of_values(spec: TensorSpec, profiles: Sequence[Profile]) -> bool:
    is_small = spec.dtype in ("int32", "int64") and len(spec.shape) < 2 and -1 not in spec.shape
    return is_small and any(bound != spec.shape for profile in profiles for bound in profile.get(spec.name, ()))
