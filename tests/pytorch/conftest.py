import trtsafe
from trtsafe.builder.attempt import Attempt
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.pytorch.compiled import calls, substitutes
from trtsafe.runtime.results import pack

import pytest
import torch

_graphs = {}  # by plan


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path):
    """The graphs that go to TensorRT. Without a GPU, each then runs on the CPU in its engine's place."""
    monkeypatch.setenv("TRTSAFE_CACHE", str(tmp_path / "cache"))
    sources, real = [], Attempt.compiled

    def remembering(attempt, **options):
        plan, source = real(attempt, **options), attempt.graph()
        sources.append(source)
        _graphs[plan] = None if trtsafe.has_gpu() else Evaluator(source)
        return plan

    def call(engine, *tensors):
        if isinstance(tensors[0], dict):
            tensors = [tensors[0][spec.name] for spec in engine.inputs]
        engine.signature.choose_profile([tuple(tensor.shape) for tensor in tensors], {})
        try:
            results = _graphs[engine.plan]([torch.as_tensor(tensor).detach().numpy() for tensor in tensors])
        except Exception as error:
            raise trtsafe.InputError(f"The inputs' shapes do not fit each other or the model. {error}") from error
        results = list(map(torch.tensor, results)) if torch.is_tensor(tensors[0]) else results
        return pack([spec.name for spec in engine.outputs], results)

    monkeypatch.setattr(Attempt, "compiled", remembering)
    if not trtsafe.has_gpu():
        monkeypatch.setattr(trtsafe.Engine, "__call__", call)
        monkeypatch.setattr(calls, "is_on_gpu", lambda *_: True)
        monkeypatch.setattr(substitutes, "pays", lambda *_: True)
    yield sources
    _graphs.clear()


@pytest.fixture
def any_engine_pays(monkeypatch):
    """For models so small that torch may well be faster."""
    monkeypatch.setattr(substitutes, "pays", lambda *_: True)
