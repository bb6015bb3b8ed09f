"""The builds that a compiled module starts by itself run in a child process."""

import sys

import trtsafe
from trtsafe.builder import apart, planner

import pytest
from support import record_builds
from twins import assert_agree, compiled, mlp, rows, served, settle

pytestmark = [pytest.mark.child, pytest.mark.usefixtures("any_engine_pays")]


@pytest.fixture
def built_here(monkeypatch):
    return record_builds(monkeypatch, planner)


def in_the_child(monkeypatch, code):
    prelude = "import ctypes, trtsafe; from trtsafe.builder import planner; from trtsafe.runtime import cache"
    monkeypatch.setattr(apart, "_CHILD", apart._CHILD.replace("; from", f"; {prelude}; {code}; from"))


def test_a_child_builds_while_the_parent_shows_the_progress(built_here, capfd):
    model = mlp()
    settle(compiled(model, progress=None), model, rows(), calls=3)
    assert (built_here, "Building Sequential" in capfd.readouterr().err) == ([], True)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("ctypes.string_at(0)", "builder has crashed on Sequential"),
        ("(_ for _ in ()).throw(trtsafe.BuildError('No kernel.'))", "No kernel."),
    ],
    ids=["a crash", "a refusal"],
)
def test_the_call_outlives_the_builder(monkeypatch, built_here, failure, reason):
    in_the_child(monkeypatch, f"planner.make_plan = lambda *_, **__: {failure}")
    model, x = mlp(), rows()
    fast = compiled(model)
    with served(fast, 0):
        for _ in range(5):
            assert_agree(fast(x), model(x), 0)
    assert (built_here, reason in str(trtsafe.report(fast))) == ([], True)


@pytest.mark.parametrize("obstacle", ["a frozen program", "another TensorRT", "a hook"])
def test_where_no_child_can_build_the_parent_does(monkeypatch, built_here, obstacle):
    if obstacle == "a frozen program":
        monkeypatch.setattr(sys, "executable", "app.exe")
    if obstacle == "another TensorRT":
        in_the_child(monkeypatch, "cache._software = lambda: 'another'")
    model = mlp()
    settle(compiled(model, hook=(lambda *_: None) if obstacle == "a hook" else None), model, rows(), calls=3)
    assert len(built_here) == 1
