"""A build leaves the caller's module, examples, process and files alone."""

import copy
import os
import pickle
import signal
import stat
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import trtsafe

import models
import numpy as np
import onnx
import pytest
import torch
from models import Function
from support import onnx_model, python
from torch import nn

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
NEGATE = "g (float[4] x) => (float[4] y) { y = Neg(x) }"


class LazyTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(16))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.table, self.ready = torch.arange(16.0).sin(), True
        return x + self.table


class GrowingCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cos", torch.ones(2, 1))
        self.length = 2

    def forward(self, x):
        if x.shape[0] > self.length:
            self.length, self.cos = x.shape[0], torch.arange(x.shape[0]).float().cos()[:, None]
        return x * self.cos[: x.shape[0]]


class Merging(nn.Linear):
    """As loralib's layers: `eval` adds the adapter to the weight."""

    def __init__(self):
        super().__init__(16, 16)
        self.adapter, self.merged = nn.Parameter(torch.randn(16, 16)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.adapter if mode else self.adapter
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


@pytest.mark.parametrize("kind", [LazyTable, GrowingCache, Merging])
@pytest.mark.parametrize("options", [{}, {"keep_fp32": "no such layer"}], ids=["builds", "fails"])
def test_a_module_that_changes_itself(kind, options):
    model = kind()
    before = pickle.dumps({name: repr(value) for name, value in vars(model).items()})
    with pytest.raises(trtsafe.BuildError) if options else nullcontext():
        assert trtsafe.build(model, [X], **options).check
    assert pickle.dumps({name: repr(value) for name, value in vars(model).items()}) == before


def test_a_module_with_closures_locks_and_computed_weights():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.lock, self.seen = nn.utils.weight_norm(nn.Linear(16, 16)), threading.Lock(), {}
            self.norm, seen = nn.BatchNorm1d(16), self.seen
            self.layer.register_forward_hook(lambda module, given, result: seen.update(inner=result))
            self.step = lambda x: self.norm(self.layer(x))

        def forward(self, x):
            return self.step(x) + self.seen["inner"]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = Awkward()
    before = copy.deepcopy(model.state_dict())
    assert trtsafe.build(model, [X]).check.worst < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.seen == {}


def process_state():
    attention = getattr(torch.backends, "mha", None)
    return (
        list(warnings.filters),
        warnings.showwarning,
        attention and attention.get_fastpath_enabled(),
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


def test_builds_in_several_threads():
    good, bad = models.mlp(), Function(lambda x: x if x.sum() > 0 else -x)
    noisy, x = Function(lambda x: x + torch.randn_like(x)), torch.ones(1, 256)
    trtsafe.build(good, [x])  # what it imports may set filters

    def outcome(model):
        try:
            return bool(trtsafe.build(model, [x], cache=False).check)
        except trtsafe.BuildError as error:
            return (
                "to a Python value"
                if "to a Python value" in str(error)
                else "random"
                if "random" in str(error)
                else error
            )

    before = process_state()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(outcome, [good, bad, noisy] * 3)) == [True, "to a Python value", "random"] * 3
    assert process_state() == before


def test_the_users_own_symbolic_stays_registered(tmp_path):
    model = Function(lambda x: x.narrow(0, 1, 2))
    options = {"dynamo": False} if torch.__version__ >= "2.6" else {}
    torch.onnx.register_custom_op_symbolic("aten::narrow", lambda graph, x, *_: graph.op("Sign", x), 17)
    try:
        assert trtsafe.build(model, [X]).check
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, (X,), str(tmp_path / "m.onnx"), opset_version=17, **options)
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::narrow", 17)
    assert "Sign" in [node.op_type for node in onnx.load(str(tmp_path / "m.onnx")).graph.node]


def test_eviction_spares_files_that_it_did_not_write(compiles, tmp_path, monkeypatch):
    folder = tmp_path / "cache/engines"
    folder.mkdir(parents=True)
    mine = [folder / name for name in ("detector.plan", "a" * 64 + ".plan", "notes.tmp")]
    for path in mine:
        path.write_bytes(bytes(1 << 20))
        os.utime(path, (1e9, 1e9))
    monkeypatch.setenv("TRTSAFE_CACHE_GIB", str(2**-10))
    trtsafe.build(onnx_model(NEGATE))
    assert all(path.exists() for path in mine)
    assert len(list(folder.glob("*.plan"))) == 3


def test_the_command_does_not_write_over_the_models_weights(tmp_path):
    model = onnx_model("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=np.eye(64, dtype=np.float32))
    onnx.save(model, str(tmp_path / "m.onnx"), save_as_external_data=True, location="m.data")
    assert "a file that it needs" in python("-m", "trtsafe", "build", "m.onnx", "-o", "m.data", cwd=tmp_path).stderr
    assert (tmp_path / "m.data").read_bytes() == np.eye(64, dtype=np.float32).tobytes()


@pytest.mark.skipif(os.name == "nt", reason="needs a named pipe and SIGKILL")
def test_saving_to_a_pipe_and_being_killed_while_saving(tmp_path):
    engine, pipe = trtsafe.build(onnx_model(NEGATE)), tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as threads:
        received = threads.submit(pipe.read_bytes)
        engine.save(pipe)
    assert (received.result(), stat.S_ISFIFO(pipe.stat().st_mode)) == (engine.plan, True)

    engine.save(tmp_path / "e")
    code = "import trtsafe, os; os.fsync = lambda _: os.kill(os.getpid(), 9); trtsafe.load('e').save('e')"
    assert python("-c", code, cwd=tmp_path).returncode == -signal.SIGKILL
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e", "pipe"]


def test_saving_keeps_ultralytics_metadata(tmp_path):
    plan = trtsafe.build(onnx_model(NEGATE)).plan
    trtsafe.load(b'\x08\0\0\0{"a": 1}' + plan).save(tmp_path / "e")
    assert (tmp_path / "e").read_bytes() == b'\x08\0\0\0{"a": 1}' + plan
