"""Without a GPU, runs each engine's graph on the CPU in its place. TensorRT still builds the plan.

The graphs go through a folder, so this also holds for engines from a builder's subprocess, and in a test's programs.
"""

import hashlib
import os
import pickle
from functools import lru_cache
from pathlib import Path

import trtsafe
from trtsafe.builder import subprocesses
from trtsafe.builder.attempt import Attempt
from trtsafe.builder.batches import to_host
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.pytorch.compiled import calls
from trtsafe.pytorch.compiled.building import request
from trtsafe.runtime.results import pack

import torch

FOLDER = "TRTSAFE_TEST_GRAPHS"  # the variable that names it
_compiled = Attempt.compiled


def install(patch=setattr):
    """Returns a list, which gets each graph that goes to TensorRT in this process."""
    sources = []

    def compiled(attempt, **options):
        plan = _compiled(attempt, **options)
        sources.append(attempt.graph())
        if not trtsafe.has_gpu():
            _path_of(plan).write_bytes(pickle.dumps(attempt.graph()))
        return plan

    patch(Attempt, "compiled", compiled)
    if not trtsafe.has_gpu():
        patch(trtsafe.Engine, "__call__", _call)
        patch(calls, "is_on_gpu", lambda *_: True)
        let_any_engine_pay(patch)
        in_subprocesses("import on_the_cpu; on_the_cpu.install()", patch)
    return sources


def let_any_engine_pay(patch=setattr):
    """For models so small that torch may well be faster."""
    patch(request, "pays", lambda *_: True)
    in_subprocesses(f"import {request.__name__} as request; request.pays = lambda *_: True", patch)


def in_subprocesses(code, patch=setattr):
    """Has each builder's subprocess run a line of code first."""
    before, _, serve = subprocesses._CHILD.rpartition("; from")
    patch(subprocesses, "_CHILD", f"{before}; import trtsafe; {code}; from{serve}")


def _path_of(plan):
    return Path(os.environ[FOLDER], hashlib.sha256(plan).hexdigest())


@lru_cache(maxsize=16)
def _graph_of(plan):
    return Evaluator(pickle.loads(_path_of(plan).read_bytes()))


def _as_tensor(array):
    return torch.tensor(array.astype("float32")).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)


def _call(engine, *tensors, _is_guarded=False):
    if isinstance(tensors[0], dict):
        tensors = [tensors[0][spec.name] for spec in engine.inputs]
    engine.signature.choose_profile([tuple(tensor.shape) for tensor in tensors], {})
    try:
        results = _graph_of(engine.plan)([to_host(torch.as_tensor(tensor)) for tensor in tensors])
    except Exception as error:
        raise trtsafe.InputError(f"The inputs' shapes do not fit each other or the model. {error}") from error
    results = list(map(_as_tensor, results)) if torch.is_tensor(tensors[0]) else results
    return pack([spec.name for spec in engine.outputs], results)
