"""What a saved compiled module holds, and what it does once it is loaded."""

import copy
import io
import pickle
import pickletools

import trtsafe
from trtsafe import stored
from trtsafe.pytorch.compiled.building import request
from trtsafe.pytorch.state import guards

import pytest
import torch
from support import output_of, script
from torch import nn
from twins import DEVICE, Scaled, assert_agree, compiled, mlp, reloaded, rows, served, settle

pytestmark = pytest.mark.usefixtures("no_speed_test")


class Described(Scaled):
    def forward(self, x, meta=None):
        return {"y": self.net(x)}


def saved(module):
    file = io.BytesIO()
    torch.save(module, file)
    return file.getvalue()


def our_names_in(content):
    names = (argument for code, argument, _ in pickletools.genops(content) if code.name == "GLOBAL")
    return {name for name in names if name.startswith("trtsafe")}


@pytest.mark.parametrize("options", [{}, {"parts": "net.0"}, {"fallback": False}, {"parts": "net", "fallback": False}])
def test_these_are_the_only_names_of_ours_in_a_pickle(options):
    model, x = Described(), rows()
    fast = compiled(model, [x], shapes={"*": ((1,), (4,), (8,))}, **options)
    settle(fast, model, x, calls=1)
    assert our_names_in(pickle.dumps(fast, 2)) == {"trtsafe.stored restore", "trtsafe Engine"}


def test_a_later_format_is_refused(monkeypatch):
    fast = compiled(mlp(), [rows()])
    with monkeypatch.context() as patch:
        patch.setattr(stored, "FORMAT", 99)
        content = saved(fast)
    with pytest.raises(trtsafe.TrtsafeError, match=r"format 99.*[Uu]pgrade"):
        torch.load(io.BytesIO(content), weights_only=False)


def test_it_holds_no_text_of_a_call_and_no_counts():
    model, x, usual = Described(), rows(), {"filename": "scan-0042.dcm"}
    fast = compiled(model)
    settle(fast, model, x, usual)
    before = saved(fast)
    for number in range(5):
        fast(x, usual), fast(x, {"filename": f"scan-{number}.dcm"})
    assert (b"scan-" in before, len(saved(fast))) == (False, len(before))
    loaded = reloaded(reloaded(fast))
    assert trtsafe.report(loaded).engine_calls == 0
    settle(loaded, model, x, usual, calls=1)
    with served(loaded, 0):
        for _ in range(2):
            loaded(x, {"filename": "another.dcm"})


def test_it_holds_the_engines_of_its_present_state_alone(monkeypatch):
    model, x = Scaled(), rows()
    fast = compiled(model, cache=False)
    for scale in (1.0, 2.0):
        fast.scale = model.scale = scale
        settle(fast, model, x)
    monkeypatch.setattr(request, "run", None)
    for twin in (reloaded(fast), copy.deepcopy(fast)):
        assert (len(trtsafe.engines(fast)), len(trtsafe.engines(twin))) == (2, 1)
        settle(twin, model, x, calls=1)
        twin.net[0].weight.data.zero_()
        assert not torch.allclose(twin(x), fast(x))


def test_a_change_right_after_loading_is_not_taken_for_the_saved_state():
    model, x = Scaled(), rows()
    loaded = reloaded(compiled(model, [x]))
    loaded.scale = model.scale = 1.001
    for _ in range(2):
        assert_agree(loaded(x), model(x), 1e-6)


def test_its_engine_serves_under_other_bytecode(monkeypatch):
    model, x = Scaled(), rows()
    model.activation = torch.nn.functional.relu
    content = saved(compiled(model, [x]))
    monkeypatch.setattr(guards, "code_mark", lambda code: "another Python's")
    monkeypatch.setattr(request, "run", None)
    settle(torch.load(io.BytesIO(content), weights_only=False), model, x, calls=1)


def test_a_class_that_is_edited_between_saving_and_loading_shows(monkeypatch):
    model, x = Scaled(), rows()
    fast = compiled(model, [x])
    monkeypatch.setattr(Scaled, "forward", lambda self, x: self.net(x).softmax(-1))
    loaded = reloaded(fast)
    for _ in range(3):
        assert_agree(loaded(x), model(x))


def test_within_another_module():
    model, x = nn.Sequential(mlp(), mlp()).to(DEVICE).requires_grad_(False), rows()
    holder = nn.Sequential(model[0], compiled(model[1], [x]))
    settle(reloaded(holder), model, x, calls=1)


def test_another_process_knows_the_saved_state(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=9, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    torch.save(compiled(transformers.BertModel(config), [torch.ones(2, 8, device=DEVICE).long()]), tmp_path / "fast.pt")
    program = f"""
        import trtsafe, torch
        fast = torch.load("fast.pt", weights_only=False)
        for _ in range(2):
            fast(torch.ones(2, 8, device={DEVICE!r}).long())
        print(trtsafe.report(fast))
    """
    expected = "1 calls ran on engines" if trtsafe.has_gpu() else "Its engine has failed"  # for want of a GPU
    assert expected in output_of(script(tmp_path, program, cwd=tmp_path))
