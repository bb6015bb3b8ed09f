from trtsafe.builder import candidate, subprocesses
from trtsafe.pytorch.compiled.building import queue

import on_the_cpu
import pytest
from gate import Gate
from support import record_builds, skip_speed_test


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path, tmp_path_factory):
    """The graphs that go to TensorRT in this process. Without a GPU, each then runs in its engine's place."""
    monkeypatch.setenv("TRTSAFE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(on_the_cpu.FOLDER, str(tmp_path_factory.mktemp("graphs")))
    monkeypatch.setattr(queue, "_queue", queue._Queue())  # a subprocess keeps the environment that it began with
    on_the_cpu.install(monkeypatch.setattr)
    yield record_builds(monkeypatch, candidate)
    queue._stop()
    assert not subprocesses._running


@pytest.fixture
def no_speed_test(monkeypatch):
    skip_speed_test(monkeypatch.setattr)


@pytest.fixture
def gate(monkeypatch, tmp_path):
    return Gate(tmp_path).install(monkeypatch.setattr)
