"""Plan files and pickles, as far as they go without a GPU."""

import base64
import pickle
import zlib

import trtsafe
from trtsafe.runtime import signature

import numpy as np
import pytest
from support import ROOT, onnx_model, output_of, python


@pytest.fixture(scope="module")
def engine():
    return trtsafe.build(onnx_model("g (float[4] x) => (float[4] y) { y = Neg(x) }"))


def test_a_file_that_is_no_whole_plan(engine, tmp_path):
    for content, message in [
        (b"", "empty"),
        (engine.plan[:-1], f"cut off: it has {len(engine.plan) - 1} bytes"),
        (engine.plan[:10], "cut off"),
        (b"\x08\x08\x12", "looks like ONNX"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b'\xff\0\0\0{"names"', "within its metadata"),
    ]:
        (tmp_path / "bad.engine").write_bytes(content)
        with pytest.raises(trtsafe.EngineError, match=rf"bad\.engine .*{message}"):
            trtsafe.load(tmp_path / "bad.engine")
    with pytest.raises(trtsafe.EngineError, match="cannot be read"):
        trtsafe.load(tmp_path)


def test_a_pickle_keeps_the_plan_and_its_metadata(engine):
    loaded = trtsafe.load(b'\x08\0\0\0{"a": 1}' + engine.plan)
    copied = pickle.loads(pickle.dumps(loaded))
    assert (copied.plan, copied.metadata) == (engine.plan, {"a": 1})


def test_the_first_format_of_a_plans_name():
    described = b'[[["x","int64",[-1],"int32",false]],[["y","bool",[],"bool",false]],[{"x":[[1],[2],[3]]}],true]'
    found = signature.embedded_in(b"\0mine trtsafe1:" + base64.b64encode(zlib.compress(described)) + b" \0")
    assert found == (
        (("x", "int64", (-1,), "int32", False, None),),
        (("y", "bool", (), "bool", False, None),),
        ({"x": ((1,), (2,), (3,))},),
        True,
        None,
    )


def test_saving_follows_a_link_and_a_failure_leaves_nothing_behind(engine, tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "link").symlink_to("old")
    (tmp_path / "folder").mkdir()
    engine.save(tmp_path / "link")
    assert (tmp_path / "old").read_bytes() == engine.plan
    with pytest.raises(trtsafe.EngineError, match="folder cannot be written"):
        engine.save(tmp_path / "folder")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "link", "old"]


def test_running_without_a_gpu_says_so(engine, tmp_path):
    engine.save(tmp_path / "e")
    code = "import trtsafe; trtsafe.load('e')([1.0] * 4)"
    assert "needs an NVIDIA GPU" in python("-c", code, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "-1"}).stderr


def test_the_quickstart(tmp_path):
    shown = output_of(python(ROOT / "examples/quickstart.py", cwd=tmp_path))
    assert "Running it needs an NVIDIA GPU" in shown or "Throughput" in shown
    assert trtsafe.load(tmp_path / "quickstart.engine").outputs[0].shape == (8, 10)


def test_ray_actors_each_get_an_engine_and_results_keep_their_order(engine, monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.syspath_prepend(ROOT / "examples")
    import ray_batch_inference as example

    class WithoutGpu(example.Worker):
        def infer(self, batch):
            return batch, self.engine.plan, ray.get_runtime_context().get_actor_id()

    ray.cloudpickle.register_pickle_by_value(example)
    options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with ray.init("local", num_cpus=2, **options):
        results = list(example.infer_all(engine, np.arange(9), actors=2, gpus_each=0, worker=WithoutGpu))
    batches, plans, actors = zip(*results)
    assert (list(batches), set(plans), len(set(actors))) == (list(range(9)), {engine.plan}, 2)
