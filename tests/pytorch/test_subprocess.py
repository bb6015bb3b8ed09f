"""The builder's subprocess is a good neighbour, and nothing is concluded from what befalls it."""

import _thread
import errno
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import trtsafe
from trtsafe.builder.plan.refit import RefitRecord
from trtsafe.pytorch.compiled import signatures
from trtsafe.pytorch.compiled.building import memory, transfer

import psutil
import pytest
import torch
from gate import until
from support import in_subprocesses
from twins import Scaled, assert_agree, compiled, mlp, rows, served, settle, states, warmed_up

pytestmark = [pytest.mark.child, pytest.mark.usefixtures("no_speed_test")]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
PRELUDE = "import ctypes; from trtsafe.builder.plan import planner; from trtsafe.runtime import cache"


def reasons(fast):
    return [each["reason"] for each in trtsafe.report(fast).as_dict()["signatures"] if not each["module"]]


def raising(error):
    return f"(_ for _ in ()).throw({error})"


@pytest.mark.parametrize(
    ("failure", "reason"),
    [("ctypes.string_at(0)", "builder has crashed"), (raising("trtsafe.BuildError('No kernel.')"), "No kernel.")],
    ids=["a crash", "a refusal"],
)
def test_the_program_outlives_the_builder(monkeypatch, builds, failure, reason):
    code = f"{PRELUDE}; planner.make_plan = lambda *_, **__: {failure}"
    in_subprocesses(f"{code}; import support; support.in_subprocesses({code!r})", monkeypatch.setattr)
    model, x = mlp(), rows()
    fast = warmed_up(compiled(model), x)
    with served(fast, 0):
        assert_agree(fast(x), model(x), 0)
    assert (builds, states(fast), reasons(fast)) == ([], ["eager"], ["build_failed"])
    assert reason in str(trtsafe.report(fast))


class FollowsTorchsSetting(Scaled):
    def forward(self, x):
        return self.net(x) * getattr(torch.backends.cudnn, "gain", 1)


@pytest.mark.parametrize(
    ("obstacle", "why"),
    [
        ("a frozen program", "frozen or embedded"),
        ("another TensorRT", "another TensorRT"),
        ("a hook", "hook= cannot run"),
        ("a library's global", "another result in another process"),
    ],
)
def test_where_no_subprocess_can_build_a_call_waits_and_the_log_says_why(monkeypatch, builds, caplog, obstacle, why):
    if obstacle == "a frozen program":
        monkeypatch.setattr(sys, "executable", "PythonDemo.exe")
    if obstacle == "another TensorRT":
        in_subprocesses(f"{PRELUDE}; cache._software = lambda: 'another'", monkeypatch.setattr)
    monkeypatch.setattr(torch.backends.cudnn, "gain", 2 if obstacle == "a library's global" else 1, raising=False)
    model, x = FollowsTorchsSetting(), rows()
    fast = compiled(model, hook=(lambda *_: None) if obstacle == "a hook" else None, progress=None)
    for _ in range(3):
        fast(x)
    until(lambda: any("one of its calls waits" in message and why in message for message in caplog.messages))
    time.sleep(signatures.SECONDS_BETWEEN_GUARDS)
    settle(fast, model, x, calls=2)
    assert len(builds) == 1


def test_without_background_the_third_call_builds_and_shows_the_progress(capfd):
    model = mlp()
    settle(compiled(model, background=False, progress=None), model, rows(), calls=3)
    assert "Building Sequential" in capfd.readouterr().err


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_to_the_builder_is_no_crash(gate, monkeypatch, name):
    monkeypatch.setattr(signatures, "RETRY_SECONDS", 0)
    model, x = mlp(), rows()
    fast = compiled(model, precision="fp16")
    for _ in range(3):
        fast(x)
    os.kill(gate.reached(), getattr(signal, name))
    assert trtsafe.wait(fast, 60)
    assert (states(fast), reasons(fast)) == (["warming_up"], ["build_interrupted"])
    folder = Path(os.environ["TRTSAFE_CACHE"], "engines")
    assert {path.suffix for path in folder.iterdir()} <= {".lock", ".verdict", ".refit"}  # from before the builder
    assert all(RefitRecord.read(path.stem).plan for path in folder.glob("*.refit"))  # refits are still on
    gate.open()
    settle(warmed_up(fast, x), model, x, calls=1, tolerance=1e-2)


@pytest.mark.parametrize(
    "error", ["MemoryError()", "trtsafe.BuildError('CUDA out of memory')", f"OSError({errno.ENOSPC}, 'Full')"]
)
def test_a_lack_of_room_is_tried_again_later(monkeypatch, tmp_path, error):
    full = tmp_path / "full"
    fails = f"{raising(error)} if __import__('os').path.exists({str(full)!r}) else real(*given)"
    in_subprocesses(
        f"{PRELUDE}; real = planner.make_plan; planner.make_plan = lambda *given: {fails}", monkeypatch.setattr
    )
    model, x = mlp(), rows()
    full.touch()
    fast = warmed_up(compiled(model), x)
    full.unlink()
    assert (reasons(warmed_up(fast, x)), list(trtsafe.engines(fast))) == (["build_interrupted"], [])
    now = signatures.time.monotonic
    monkeypatch.setattr(signatures.time, "monotonic", lambda: now() + signatures.RETRY_SECONDS)
    settle(warmed_up(fast, x), model, x, calls=1)
    assert list(trtsafe.engines(fast)) == [""]


@posix
def test_a_disk_that_is_full_for_the_request(monkeypatch, builds):
    monkeypatch.setattr(signatures, "RETRY_SECONDS", 0)
    model, x, real = mlp(), rows(), transfer.write
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "write", lambda request, _: real(request, "/dev/full"))
        fast = warmed_up(compiled(model), x)
    assert reasons(fast) == ["build_interrupted"]
    settle(warmed_up(fast, x), model, x, calls=1)
    assert builds == []


def test_an_interrupt_of_compile_ends_the_builder_and_leaves_no_file(gate, monkeypatch, tmp_path_factory):
    folder, builders = tmp_path_factory.mktemp("temp"), []
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    threading.Thread(target=lambda: (builders.append(gate.reached()), _thread.interrupt_main())).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with pytest.raises(KeyboardInterrupt):
        compiled(mlp(), [rows()])
    signal.signal(signal.SIGINT, handler)
    until(lambda: not psutil.pid_exists(builders[0]) and not list(folder.glob("trtsafe*")))


def all_but(free):
    """Takes the GPU's memory, but for so many bytes."""
    return torch.empty(torch.cuda.mem_get_info()[0] - free, dtype=torch.uint8, device="cuda")


@pytest.mark.gpu
@pytest.mark.alone
def test_memory_that_torch_only_caches_is_no_obstacle(builds):
    model, x = mlp(), rows()
    fast = compiled(model)
    model(x), all_but(200 << 20)
    settle(warmed_up(fast, x), model, x, calls=1)
    assert builds == []


@pytest.mark.gpu
@pytest.mark.alone
def test_without_room_for_both_it_builds_in_the_program(builds, caplog):
    model, x = mlp(), rows()
    fast = compiled(model, progress=None)
    model(x), torch.cuda.empty_cache()
    taken = all_but(2 * memory._FIXED_NEED - (32 << 20))
    settle(warmed_up(fast, x), model, x, calls=1)
    assert (len(builds), "lacks the memory for a second copy" in caplog.text) == (1, True)
    del taken
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.alone
def test_the_builder_gives_way_when_the_program_needs_the_memory(gate):
    fast, x = compiled(mlp()), rows()
    for _ in range(3):
        fast(x)
    gate.reached()
    taken = all_but(1 << 30)
    assert (trtsafe.wait(fast, 10), reasons(fast)) == (True, ["build_interrupted"])
    del taken
    torch.cuda.empty_cache()
