"""torch's private names are in one module, which refuses to load without any of them."""

import ast
import re

import trtsafe
from trtsafe import torch_private
from trtsafe.pytorch.export.value_tracker import ValueTracker

import pytest
import torch
from models import Function
from support import ROOT
from twins import in_range, rows

OWN = ROOT / "trtsafe/torch_private.py"
REQUIRED = re.findall(r'_require\(torch, "_C\.(\w+)"\)', OWN.read_text("utf-8"))


@pytest.mark.parametrize("name", REQUIRED)
def test_a_name_that_is_gone_raises(monkeypatch, name):
    monkeypatch.delattr(torch._C, name)
    with pytest.raises(trtsafe.LoadError, match=f"needs torch's private _C.{name}"):
        exec(OWN.read_text("utf-8"), {"__package__": "trtsafe"})


def private_names_in(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        names = [node.attr] if isinstance(node, ast.Attribute) else []
        names += [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("torch"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        yield from (name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name))


def test_no_other_module_uses_one():
    samples = (torch, torch._C, torch.Tensor, torch.nn.Module(), torch.jit, torch.onnx, torch.ops.aten.relu.default)
    torchs = {name for sample in samples for name in dir(sample)}
    torchs = {name for name in torchs if not hasattr(torch.ops.aten, name)}  # an operator's is only compared
    torchs -= {"_assert", "_check"}  # as are these, with a frame's function
    checked = set(" ".join(torch_private.ATTRIBUTES.values()).split())
    sources = [
        path for path in ROOT.glob("trtsafe/**/*.py") if path != OWN and "import torch" in path.read_text("utf-8")
    ]
    text = "".join(path.read_text("utf-8") for path in sources)
    ours = set(re.findall(r"(?:def |self\.|^)(_\w+)", text, re.MULTILINE))
    found = {(path.name, name) for path in sources for name in private_names_in(path) if name in torchs}
    assert {(file, name) for file, name in found if name not in checked | ours} == set()


def test_a_check_for_frozen_values_that_fails_inside_approves_nothing(monkeypatch):
    def gone(*_):
        if torch.jit.is_tracing():
            raise AttributeError("It is gone.")

    monkeypatch.setattr(ValueTracker, "_after_operator", gone)
    with pytest.raises(trtsafe.BuildError, match=r"cannot be checked for values.*It is gone"):
        trtsafe.build(Function(in_range), [rows()])
