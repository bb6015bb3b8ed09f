"""What `help()` and a type checker tell a user."""

import inspect
import subprocess
import sys

import trtsafe
from trtsafe.builder.config import BuildOptions
from trtsafe.torch2trt import TRTModule, torch2trt

import pytest
from support import ROOT

FUNCTIONS = [it for it in map(trtsafe.__getattr__, trtsafe._HOMES) if inspect.isfunction(it)]


@pytest.mark.parametrize("public", [*FUNCTIONS, trtsafe.Engine.__call__, trtsafe.Engine.map, torch2trt, TRTModule])
def test_help_explains_every_argument(public):
    names = set(inspect.signature(public).parameters) - {"self"}
    assert {name for name in names if f"\n    {name}: " not in inspect.getdoc(public)} == set()


def test_compile_declares_the_options_of_build():
    keywords = [it for it in inspect.signature(trtsafe.build).parameters.values() if it.kind == it.KEYWORD_ONLY]
    assert list(BuildOptions.__annotations__) == [it.name for it in keywords]


PROGRAM = """
import pathlib, numpy, onnx, torch, trtsafe
model, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
fast: torch.nn.Linear = trtsafe.compile(model, [x], precision="fp16", shapes={"*": ((1,), (2,), (8,))})
engine = trtsafe.build(onnx.ModelProto(), numpy.ones(2), samples=[{"x": x}], device=torch.device("cuda", 0))
trtsafe.verify(trtsafe.engines(fast)[""], pathlib.Path("m.onnx"), iter([x]))
trtsafe.benchmark(engine, model, "other.engine")
trtsafe.compile(model, [x], precision="half")
trtsafe.compile("m.onnx")
trtsafe.build(model, 3)
"""


def test_a_type_checker_takes_real_objects_and_finds_mistakes(tmp_path):
    mypy = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    output = subprocess.run([*mypy, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in output.splitlines() if ": error" in line] == ["8", "9", "10"], output
