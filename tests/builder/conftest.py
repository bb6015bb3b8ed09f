from trtsafe.builder import planner
from trtsafe.runtime import tensorrt

import pytest


@pytest.fixture
def typed():
    """For tests of precision in the graph, which only TensorRT 11 and TensorRT-RTX use."""
    if tensorrt.has_precision_flags():
        pytest.skip("this TensorRT has precision flags")


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """An empty cache, and a list of the graphs that really go to TensorRT."""
    monkeypatch.setenv("TRTSAFE_CACHE", str(tmp_path / "cache"))
    sources, real = [], planner.make_plan

    def watched(source, *rest):
        sources.append(source)
        return real(source, *rest)

    monkeypatch.setattr(planner, "make_plan", watched)
    return sources
