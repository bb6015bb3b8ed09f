"""Files that 0.1.0 wrote with TensorRT-RTX, for `x * 2.0` and `x[:, 0]`. They must open in every later release."""

import io
import pickle
import tarfile

import trtsafe
from trtsafe.torch2trt import TRTModule

import pytest
import torch
from support import ROOT


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr("trtsafe.runtime.driver.has_gpu", lambda: False)  # their plans are for other cards
    with tarfile.open(ROOT / "tests/stored/0.1.0.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_an_engine_and_its_pickle(stored):
    saved, pickled = trtsafe.load(stored["scale.engine"]), pickle.loads(stored["engine.pickle"])
    assert (pickled.plan, pickled.metadata, bool(pickled.check)) == (saved.plan, {"a": 1}, False)
    assert list(map(str, saved.inputs + saved.outputs)) == [
        "x: float32 (-1, 4)",
        "y: float32 (-1, 4)",
        "first: float32 (-1,)",
    ]
    assert saved.profiles == ({"x": ((1, 4), (2, 4), (8, 4))},)


def test_a_checkpoint_and_a_pickled_module(stored, monkeypatch):
    state, loaded, pickled = (
        torch.load(io.BytesIO(stored["checkpoint.pth"])),
        TRTModule(),
        pickle.loads(stored["module.pickle"]),
    )
    loaded.load_state_dict(state)
    assert loaded.state_dict() == state
    monkeypatch.setattr(trtsafe.Engine, "__call__", lambda _, x: trtsafe.runtime.results.pack("ab", [x[:, 0], x * 2]))
    for module in (loaded, pickled):
        torch.testing.assert_close(
            module(torch.ones(1, 4), 2.0), {"first": torch.ones(1), "y": torch.full((1, 4), 2.0)}
        )
    with pytest.raises(trtsafe.InputError, match=r"has 2\.0 built in"):
        pickled(torch.ones(1, 4), 3.0)
