"""Background builds in whole programs: how those are written, how they end, and how they start again."""

import os
import signal
import subprocess
import sys
import textwrap

import trtsafe

import psutil
import pytest
from gate import Gate, until
from support import ROOT, output_of, python, script
from twins import Scaled, compiled, rows, settle, warmed_up

pytestmark = [pytest.mark.child, pytest.mark.usefixtures("no_speed_test")]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")
START = """
import trtsafe, os, signal, sys, time, torch, on_the_cpu, support
from gate import Gate
from pytest import MonkeyPatch
from trtsafe.builder import candidate
from twins import *

on_the_cpu.install()
support.skip_speed_test()
builds = support.record_builds(MonkeyPatch(), candidate)
GAIN = 2.0

def activation(x):
    return x.tanh() * GAIN

class Model(Scaled):
    def forward(self, x):
        return activation(super().forward(x))

torch.manual_seed(0)
model, x = Model(), rows()
print("It starts.", flush=True)
"""
BUILDING = """
gate, fast = Gate(".").install(), compiled(model)
fast(x), fast(x), fast(x)
"""


@pytest.fixture(autouse=True)
def temp(monkeypatch, tmp_path):
    """The programs' folder for temporary files."""
    paths = [ROOT, ROOT / "tests", ROOT / "tests/pytorch", os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


def started(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", START + BUILDING + textwrap.dedent(code)]
    return subprocess.Popen(command, **pipes, start_new_session=True)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["a script without a guard", "a notebook"])
def test_a_class_that_is_defined_in_main(tmp_path, kind):
    code = START + "GAIN = 3.0\nsettle(warmed_up(compiled(model), x), model, x, calls=1)\nprint(builds)\n"
    if kind == "a notebook":
        pytest.importorskip("IPython")
        cell = "import sys; from IPython.core.interactiveshell import InteractiveShell as Shell; "
        process = python("-c", cell + "Shell.instance().run_cell(sys.stdin.read()).raise_error()", input=code)
    else:
        process = script(tmp_path, code)
    assert output_of(process).splitlines() == ["It starts.", "[]"]


def test_at_exit_an_unfinished_build_is_stopped_with_one_line(tmp_path, temp):
    process = script(tmp_path, START + BUILDING + "print(gate.reached())")
    assert has_ended(int(output_of(process).split()[-1]))
    (line,) = [line for line in process.stderr.splitlines() if "trtsafe" in line]
    assert "the program is ending, so the build for Model is stopped" in line
    assert list(temp.glob("trtsafe*")) == []


@posix
@pytest.mark.parametrize("code", ["input()", "os.fork() or time.sleep(300); input()"], ids=["alone", "after a fork"])
def test_the_builder_ends_with_a_parent_that_is_killed_and_leaves_no_file(temp, code):
    with started(code) as program:
        builder = Gate(".").reached()
        assert list(temp.glob("trtsafe*"))
        program.kill()
        until(lambda: has_ended(builder), 30)
        if "fork" in code:
            os.killpg(program.pid, signal.SIGKILL)
    assert list(temp.glob("trtsafe*")) == []


@posix
def test_ctrl_c_that_the_program_handles_does_not_reach_the_builder():
    code = """
        signal.signal(signal.SIGINT, lambda *_: gate.open())
        gate.reached(), os.killpg(0, signal.SIGINT), trtsafe.wait(fast)
        settle(fast, model, x, calls=1)
    """
    with started(code) as program:
        output = program.communicate(timeout=200)[0]
    assert program.returncode == 0, output


@posix
def test_a_fork_during_a_build(tmp_path):
    code = """
        gate.reached()
        if not (pid := os.fork()):
            assert trtsafe.wait(fast, 0) and states(fast) == ["warming_up"]
            if DEVICE == "cpu":  # CUDA does not outlive a fork
                torch.set_num_threads(1), gate.open()
                settle(warmed_up(fast, x), model, x, calls=1)
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        gate.open(), trtsafe.wait(fast)
        settle(fast, model, x, calls=1)
        print(builds)
    """
    assert output_of(script(tmp_path, START + BUILDING + textwrap.dedent(code))).splitlines()[-1] == "[]"


@posix
def test_a_fork_while_the_builder_is_being_started_does_not_hold_it_up(tmp_path):
    code = """
        import threading
        from trtsafe.builder.subprocesses import Subprocess

        pipes, make_pipe, has_all_pipes = [], os.pipe, threading.Event()

        def pipe():
            pipes.append(make_pipe())
            if len(pipes) == 3:  # Popen reads this one until every process has closed it
                has_all_pipes.set(), time.sleep(0.5)
            return pipes[-1]

        os.pipe, starter = pipe, threading.Thread(target=lambda: Subprocess(None).close())
        starter.start(), has_all_pipes.wait()
        if not (pid := os.fork()):
            time.sleep(300)
        starter.join(20)
        print("held up" if starter.is_alive() else "started")
        os.kill(pid, signal.SIGKILL)
    """
    assert output_of(script(tmp_path, START + textwrap.dedent(code))).splitlines()[-1] == "started"


def test_a_restart_needs_no_subprocess_unless_the_code_has_changed(tmp_path):
    code = """
        from trtsafe.builder import subprocesses
        GAIN = float(sys.argv[1])
        settle(warmed_up(compiled(model), x), model, x, calls=1)
        print(len(subprocesses._running))
    """
    runs = [script(tmp_path, START + textwrap.dedent(code), gain) for gain in (2, 2, 2.001)]
    assert [output_of(run).split()[-1] for run in runs] == ["1", "0", "1"]


@pytest.mark.parametrize("is_exact", [True, False], ids=["plain", "with a global tensor"])
def test_six_starts_with_other_first_requests_take_one_build(monkeypatch, builds, is_exact):
    model = Scaled() if is_exact else Shifted()
    monkeypatch.setattr(
        "trtsafe.builder.plan.in_subprocess.make_plan", lambda *given: trtsafe.builder.plan.planner.make_plan(*given)
    )
    for sizes in (range(20, 28), [5] * 3, [64, 1], [33], range(8, 0, -1), [17, 17, 40]):
        fast = compiled(model, background=False)
        for size in sizes:
            fast(rows(size, 64))
        settle(fast, model, rows(sizes[0], 64), calls=1)
    assert len(builds) == 1


SHIFT = rows(64)


class Shifted(Scaled):
    def forward(self, x):
        return self.net(x) + SHIFT


def test_a_restart_with_another_global_tensor_gets_another_engine(monkeypatch):
    model, x = Shifted(), rows()
    for shift in (SHIFT, SHIFT + 0.01):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        settle(warmed_up(compiled(model), x), model, x, calls=1)
