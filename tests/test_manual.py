"""Runs each example of the README and the manual as it is printed, after making what it takes for granted."""

import json
import re
import runpy
import shlex
import sys
import textwrap

import trtsafe
from trtsafe.runtime import tensorrt

import numpy as np
import pipelines
import pytest
import torch
from support import ROOT, output_of, python
from torch import nn

DEVICE = pipelines.DEVICE
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL), 1)
}
SAVED = """
    torch.onnx.export(model, (x,), "m.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
    engine = trtsafe.build("m.onnx", shapes={"x": ((1, 3, 224, 224), (1, 3, 224, 224), (32, 3, 224, 224))})
    engine.save("m.engine")
    batches = [x, 2 * x]
"""
# For each example: what comes before it, and what must hold after it.
WITHOUT_A_GPU = {
    "README.md 1": ("", "tensorrt.Logger"),
    "README.md 3": ("", "scores.shape == (1, 1000) and trtsafe.report(model).torch_calls"),
    "README.zh.md 1": ("", "tensorrt.Logger"),
    "README.zh.md 3": ("", "torch.equal(y, model(x))"),
    "building.md 1": (SAVED, "trtsafe.load('m.engine').profiles[0]['x'][1][0] == 8"),
    "building.md 2": (
        """
        min_shape, opt_shape, max_shape = (1, 4), (2, 4), (8, 4)
        small, large = (min_shape, opt_shape, opt_shape), (opt_shape, max_shape, max_shape)
        """,
        "len(trtsafe.build(Net(nn.Linear(4, 2)), [torch.randn(opt_shape)], shapes=shapes).profiles) == 2",
    ),
    "compiling.md 1": ("mask = 2 * x", "torch.equal(result, model(x, mask))"),
    "compiling.md 2": ("fast = trtsafe.compile(model)", "trtsafe.wait(fast, 0) and trtsafe.report(fast).torch_calls"),
    "compiling.md 4": ("", "trtsafe.engines(fast)[''].profiles[0]['x'][2][0] == 32"),
    "compiling.md 3": (
        "model = nn.Conv2d(3, 4, 3).to(x.device); fast = trtsafe.compile(model, [x])",
        "trtsafe.engines(fast)",
    ),
    "loading.md 1": ("", "trtsafe.status().ok"),
    "versions.md 1": ("", "'torch' in trtsafe.status().versions()"),
    "recipes.md 1": ("sentences = ['One.', 'And another.']", "embeddings.shape == (2, 384)"),
    "recipes.md 2": (
        """
        import diffusers, peft
        pipelines.save_lora(diffusers, peft, ".", 1, ["to_q"])
        pipe, path = pipelines.tiny_diffusion(diffusers), "1.safetensors"
        """,
        "pipe.get_active_adapters() == ['ink']",
    ),
    "recipes.md 4": (
        """
        import ultralytics
        from ultralytics import YOLO
        pipelines.untrained_yolo(ultralytics).save("yolo11n.pt")
        image = np.zeros((64, 96, 3), np.uint8)
        """,
        "trtsafe.report(yolo.predictor.model.model).torch_calls",
    ),
    "recipes.md 5": (
        """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor
        device, batches = x.device, [torch.randn(1 + size % 4, 3, 32, 32) for size in range(9)]
        """,
        "not asyncio.run(warm_up(batches)) and not health()['building'] and health()['torch_calls'] == 9",
    ),
    "recipes.md 6": (
        "model = nn.Conv2d(3, 4, 3).to(x.device)",
        "trtsafe.engines(fast)[''].profiles[0]['input'][2][0] == 32",
    ),
}
WITH_A_GPU = {
    "README.md 2": ("", "trtsafe.report(model_trt).engine_calls > 100"),
    "README.zh.md 2": ("", "trtsafe.report(model_trt).engine_calls > 100"),
    "benchmarks.md 1": ("", "trtsafe.report(fast).engine_calls > 100"),
    "building.md 3": (SAVED, "trtsafe.verify('m.engine', model, batches).worst < 1e-3"),
    "recipes.md 3": ("import transformers; sound = np.zeros(16000, np.float32)", "isinstance(text, str)"),
    "recipes.md 7": (
        """
        camera = list(np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8))
        net, first_frame, shown = model.cpu(), camera[0], []
        show = shown.append
        """,
        "len(shown) == 5",
    ),
    "recipes.md 9": (
        "import transformers; sentences = ['One.', 'And another.']",
        "batch['input_ids'].shape == (2, 32)",
    ),
    "recipes.md 8": (
        "trtsafe.build(model, [x]).save('classifier.engine'); bad_request = str",
        "handle(x[0].cpu().numpy()) == model(x).argmax().item() and 'shape' in handle(np.zeros(3, np.float32))",
    ),
    "running.md 1": (SAVED, "torch.allclose(y, model(2 * x), atol=1e-3)"),
    "running.md 2": (SAVED, "len(report.results) == 2"),
    "torch2trt.md 1": ("", "trtsafe.report(model_trt).engine_calls > 100"),
    "torch2trt.md 2": ("pytest.importorskip('torch2trt')", "torch.allclose(fast(x), model(x), atol=1e-3)"),
}


class Net(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x, mask=None):
        return self.layers(x if mask is None else x * mask)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the manual takes for granted, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt.bindings())  # the manual's name for any flavour
    torch.manual_seed(0)
    model = Net(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())).eval().to(DEVICE)
    modules = {"trtsafe": trtsafe, "torch": torch, "nn": nn, "np": np, "pipelines": pipelines, "pytest": pytest}
    return {**modules, "Net": Net, "model": model, "x": torch.randn(1, 3, 224, 224, device=DEVICE)}


def test_no_example_is_left_out():
    assert sorted(EXAMPLES) == sorted({**WITHOUT_A_GPU, **WITH_A_GPU})


@pytest.mark.parametrize(
    "example", [*WITHOUT_A_GPU, *(pytest.param(name, marks=pytest.mark.gpu) for name in WITH_A_GPU)]
)
def test_an_example(example, names):
    before, after = {**WITHOUT_A_GPU, **WITH_A_GPU}[example]
    exec(textwrap.dedent(before), names)
    exec(EXAMPLES[example], names)
    assert eval(after, names)


@pytest.mark.parametrize(
    ("command", "sign"),
    [
        ("build", "Wrote m.engine"),
        ("inspect", "x: float32"),
        ("run", "TRTModule"),
        pytest.param("bench", "times the throughput", marks=pytest.mark.gpu),
    ],
)
def test_a_command(command, sign, names, tmp_path):
    exec(textwrap.dedent(SAVED), names)
    np.save("x.npy", names["x"].cpu().numpy())
    for name in ("a.engine", "b.engine"):
        names["engine"].save(name)
    (tmp_path / "app.py").write_text("from torch2trt import TRTModule; print(TRTModule())")
    text = "".join(page.read_text("utf-8") for page in PAGES)
    (line,) = re.findall(f"^trtsafe {command} .*", text, re.MULTILINE)
    assert sign in output_of(python("-m", *shlex.split(line, comments=True), cwd=tmp_path))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / path if path else page).read_text("utf-8")
        headings = (re.sub(r"[^\w -]", "", heading) for heading in re.findall("^#+ (.*)", text, re.MULTILINE))
        assert anchor in ("", *(heading.lower().replace(" ", "-") for heading in headings)), path


def test_the_tables_are_those_of_the_recorded_figures():
    tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))
    figures = json.loads(tables["FIGURES"].read_text("utf-8"))
    for text in (page.read_text("utf-8") for page in tables["PAGES"]):
        assert tables["with_tables"](text, figures) == text
    figures["speed"]["results"].update(tables["results_in"]('A GPU\ntrtsafe:vit:1 {"us": 1234.5, "error": 0.1}\n'))
    assert "| ViT-S/16 | 1 | 0.1 | 1,234 |" in tables["table"]("speed", figures)
