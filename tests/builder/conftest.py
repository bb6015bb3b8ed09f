from trtsafe.builder.plan import planner
from trtsafe.runtime import tensorrt

import pytest
from support import record_builds


@pytest.fixture
def typed():
    """For tests of precision in the graph, which only TensorRT 11 and TensorRT-RTX use."""
    if tensorrt.has_precision_flags():
        pytest.skip("this TensorRT has precision flags")


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """An empty cache, and a list of the graphs that really go to TensorRT."""
    monkeypatch.setenv("TRTSAFE_CACHE", str(tmp_path / "cache"))
    return record_builds(monkeypatch, planner)
