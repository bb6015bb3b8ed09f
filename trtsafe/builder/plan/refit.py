"""Refits a cached plan with new weights, which takes seconds where a build takes minutes.

A refittable plan is slower. So a graph's first plan is an ordinary one, and only its second is refittable.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np

from ...errors import EngineError
from ...foreign import Array, Weights
from ...runtime import cache, driver, plans, tensorrt
from ..onnx.skeleton import weights
from ..onnx.source import Source
from ..transient import raise_if_transient


class RefitRecord(NamedTuple):
    """The cache's note of an earlier plan for a graph."""

    plan: str  # its name in the cache. Empty if TensorRT has failed to build this graph for refitting
    digests: dict[str, str] | None  # of its weights, by name. None if it cannot be refitted

    @classmethod
    def read(cls, key: str) -> RefitRecord | None:
        content = cache.read(f"{key}.refit")
        return cls(*json.loads(content)) if content else None

    @classmethod
    def write(cls, key: str, plan: str, refittable: Source | None) -> None:
        """Stores the note. `refittable` is the plan's graph, if it was built for refitting."""
        digests = refittable and {name: refittable.digest(tensor) for name, tensor in weights(refittable).items()}
        cache.write(f"{key}.refit", json.dumps([plan, digests]).encode())


def refitted(plan: bytes, digests: dict[str, str], graph: Source, device: driver.Device) -> bytes | None:
    """Refits a plan with the graph's weights. Returns None if TensorRT has folded a changed weight, or refuses them."""
    tensors = dict(zip(digests, weights(graph).values()))  # by their names in the plan
    with device, tensorrt.CapturedLog():
        runtime = tensorrt.create_runtime(allow_host_code=False)
        try:
            engine = plans.deserialize(runtime, plan, graph.label, device)
        except EngineError as error:
            raise_if_transient(error)
            return None
        if not engine.refittable:  # that plan failed its check, and an ordinary one took its place
            return None
        refitter = tensorrt.bindings().Refitter(engine, tensorrt.logger())
        offered = set(refitter.get_all_weights())
        if any(graph.digest(tensor) != digests[name] for name, tensor in tensors.items() if name not in offered):
            return None
        arrays = {name: np.ascontiguousarray(graph.array(tensors[name])) for name in offered & tensors.keys()}
        is_set = all(refitter.set_named_weights(name, _as_weights(array)) for name, array in arrays.items())
        if not (is_set and refitter.refit_cuda_engine()):
            return None
        return bytes(engine.serialize())


def _as_weights(array: Array) -> Weights:
    """Wraps an array as `Weights`.

    TensorRT knows no NumPy dtype for bf16, so such an array is passed by its address.
    """
    trt = tensorrt.bindings()
    if array.dtype.name == "bfloat16":
        return trt.Weights(trt.DataType.BF16, array.ctypes.data, array.size)
    return trt.Weights(array)
