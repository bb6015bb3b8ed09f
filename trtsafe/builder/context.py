"""The state of one build, which all its candidates share."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import chain
from typing import Collection, Iterable, Sequence

from ..errors import BuildError, EngineError
from ..foreign import Arrays
from ..runtime import cache, driver
from ..runtime.engine import device_index
from ..runtime.signature import Profile, TensorSpec
from .check.reference import ReferenceModel
from .check.rule import Rule
from .config import BuildConfig
from .inputs import calibration
from .onnx import autocast, fusions, overflow, rewrite
from .onnx.skeleton import skeleton
from .onnx.source import Source
from .plan import networks, precision
from .plan.in_subprocess import require_no_callers_code
from .subprocesses import is_a_subprocess
from .tuning import steps as tuning


class BuildContext:
    """A graph with its config, ready for TensorRT. The constructor validates the config, and rewrites the graph.

    Attributes:
        folder: For temporary files.
        gpu: None where TensorRT-RTX builds without one.
        specs: The inputs. A shape tensor is `on_host`.
        batches: The calibration data.
        wanted: The nodes that stay in fp32 in every candidate: the user's, the rewrites' and autocast's.
        can_be_tuned: Whether TensorRT may get a tuned copy of the graph.
        is_lowered: Whether the engine has fp16 where the model has a wider range.
        key: The cache key of this graph with its weights and config, or None if it is not to be cached.
    """

    def __init__(
        self,
        config: BuildConfig,
        source: Source,
        profiles: Sequence[Profile],
        reference_model: ReferenceModel,
        folder: str,
    ) -> None:
        self.config, self.source = config, source
        self.profiles, self.reference_model, self.folder = profiles, reference_model, folder
        try:
            self.gpu = driver.device(device_index(config.device or 0)) if driver.has_gpu() else None
        except EngineError as error:
            raise BuildError(str(error)) from error
        if is_a_subprocess():
            require_no_callers_code(source, self.config)
        precision.check(source, config, self.gpu)
        self.specs = [spec._replace(on_host=_has_range_of_values(spec, profiles)) for spec in source.inputs]
        self.examples = {spec.name: array for spec, array in zip(self.specs, next(iter(reference_model.batches), ()))}
        self.batches = self._calibration_batches()
        self.rule = Rule(precision.loosest(source, self.config), config.tolerance)
        rewrite.rewrite(source)
        needs_its_layers = self.config.keep_fp32 or self.config.precision == "int8"
        if not needs_its_layers:
            fusions.rearrange(source, folder)
        may_be_tuned = not (needs_its_layers or config.has_users_hook)
        self.can_be_tuned = may_be_tuned and tuning.applies_to(source, config.precision)
        is_narrow = self.config.precision in ("fp16", "bf16") or source.is_half()
        self.wanted = source.select(self.config.keep_fp32) | (autocast.nodes_in_fp32(source) if is_narrow else set())
        self.is_lowered = precision.lowers_to_fp16(source, self.config)
        if self.is_lowered and config.has_overflow_output:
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
        """Returns a cache key for a graph, its config and its fp32 nodes, without its weights and node names."""
        return self._key([skeleton(graph), repr((graph.positions_of(kept), self.config.part)).encode()])

    def _can_be_cached(self) -> bool:
        """Whether everything that affects the plan can be hashed.

        A hook cannot, nor can a plugin that someone else loaded.
        """
        config = self.config
        if not self.config.cache or config.has_users_hook:
            return False
        cache.limit()  # a wrong setting must show now, not after the build
        return bool(config.plugins) or not self.source.has_custom_operators()

    def _key(self, graph: Iterable[bytes], files: Iterable[str] = ()) -> str:
        """Hashes a graph's bytes with the options, the ranges and the calibration data."""
        # An input without a range takes its example's shape, or its values if it may be a shape tensor.
        stand_ins = [
            (tuple(example.shape), example.tolist() if example.ndim < 2 and "int" in spec.dtype else None)
            for spec, example in zip(self.specs, self.examples.values())
            if not all(spec.name in profile for profile in self.profiles)
        ]
        options = repr((self.config, self.profiles, stand_ins)).encode()
        arrays = (array.tobytes() for batch in self.batches for array in batch)
        return cache.key(self.gpu, chain([options], graph, arrays), (*files, *self.config.plugins))

    def _calibration_batches(self) -> list[Arrays]:
        """Collects the calibration data, at the first profile's opt shapes."""
        if self.config.calibration is None:
            return []
        wanted, profile = [], self.profiles[0]
        for spec in self.specs:
            shape = tuple(self.examples[spec.name].shape) if spec.name in self.examples else spec.shape
            wanted.append(profile[spec.name][1] if spec.name in profile and -1 in spec.shape else shape)
            if -1 in wanted[-1]:
                raise BuildError(
                    f"Input {spec.name!r} of {self.source.label} is dynamic, and shapes= gives it no range."
                )
        return calibration.collect(self.config.calibration, self.specs, wanted)


def _has_range_of_values(spec: TensorSpec, profiles: Sequence[Profile]) -> bool:
    is_small = spec.dtype in ("int32", "int64") and len(spec.shape) < 2 and -1 not in spec.shape
    return is_small and any(bound != spec.shape for profile in profiles for bound in profile.get(spec.name, ()))
