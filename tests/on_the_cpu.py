"""Without a GPU, runs each engine's graph on the CPU in its place. TensorRT still builds the plan."""

import hashlib
import os
import pickle
from functools import lru_cache
from pathlib import Path

import trtsafe
from trtsafe.builder.inputs.batches import to_host
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.runtime import emulation
from trtsafe.runtime.results import pack

import torch

FOLDER = "TRTSAFE_TEST_GRAPHS"  # the variable that names it


class OnTheCpu:
    """An `emulation.Emulator`. Its graphs lie in a folder, which subprocesses and a test's programs share."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def add(self, plan, graph):
        _path_of(self._folder, plan).write_bytes(pickle.dumps(graph))

    def run(self, engine, inputs):
        engine.signature.choose_profile([tuple(tensor.shape) for tensor in inputs], {})
        try:
            results = _graph_of(self._folder, engine.plan)([to_host(torch.as_tensor(tensor)) for tensor in inputs])
        except Exception as error:
            raise trtsafe.InputError(f"The inputs' shapes do not fit each other or the model. {error}") from error
        results = list(map(_as_tensor, results)) if torch.is_tensor(inputs[0]) else results
        return pack([spec.name for spec in engine.outputs], results)


def install(patch=setattr):
    if not trtsafe.has_gpu():
        patch(emulation, "emulator", OnTheCpu(os.environ[FOLDER]))


def _path_of(folder, plan):
    return folder / hashlib.sha256(plan).hexdigest()


@lru_cache(maxsize=16)
def _graph_of(folder, plan):
    return Evaluator(pickle.loads(_path_of(folder, plan).read_bytes()))


def _as_tensor(array):
    return torch.tensor(array.astype("float32")).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)
