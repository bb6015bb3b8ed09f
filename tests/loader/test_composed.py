"""Random installs, damage and programs, each run without and with trtsafe. It may never do worse."""

import json
import os
import random
import shutil

import pytest
import rigs
from lab import Lab

CASES = int(os.environ.get("TRTSAFE_TEST_CASES", "60"))
CUDA = {"cublas:11": ["cublasCreate"], "cudnn:8": ["cudnnCreate"]}
STEPS = ["import torch", "import tensorrt", "import pycuda.driver", "import onnxruntime; onnxruntime.session()"]
PROGRAM = """
import json, sys
for step in {steps!r}:
    try:
        exec(step)
        caught_by = None
    except Exception as error:
        caught_by = [kind.__name__ for kind in type(error).__mro__]
    print(json.dumps([caught_by, "MINE" in sys.modules]), flush=True)
from trtsafe.loader import system
print(json.dumps(system.loaded_files()))
"""


def cuda(lab, folder, level):
    lab.cublas(folder, level)
    lab.cudnn(folder, level + 9)


def support(lab, folder, level):
    """On Linux, a library such as libstdc++, of which each package finds its own copy. Returns the need for it."""
    if lab.windows:
        return {}
    lab.library(folder, "support:1", [f"support{number}" for number in range(level + 1)])
    return {"support:1": [f"support{level}"]}


def torch(lab, level):
    cuda(lab, "site/torch/lib", level)
    lab.torch({**CUDA, "cublasLt:11": [f"cublasLt_inner{level}"], **support(lab, "site/torch/lib", level)})


def zip_tensorrt(lab):
    lab.zip_install(needs=CUDA)
    lab.tensorrt_libraries("trt/lib", needs={**CUDA, **support(lab, "trt/lib", 1)})


def pip_tensorrt(lab):
    lab.tensorrt_libraries("site/tensorrt_libs", needs={**CUDA, **support(lab, "site/tensorrt_libs", 3)})
    lab.library("site/tensorrt_libs", "extra")
    lab.tensorrt_package(libs_wheel=["cudnn"])


def pycuda(lab):
    extension = lab.library("site/pycuda", "_driver.pyd" if lab.windows else "_driver.so", (), CUDA).name
    lab.write("site/pycuda/__init__.py", "")
    lab.write("site/pycuda/driver.py", f"import ctypes; ctypes.CDLL(__file__[:-9] + {extension!r}, winmode=8).uses()")


# One of each row, or none.
PARTS = [
    {"torch 1": lambda lab: torch(lab, 1), "torch 2": lambda lab: torch(lab, 2)},
    {"zip": zip_tensorrt, "pip": pip_tensorrt},
    {"toolkit 1": lambda lab: cuda(lab, "cuda/bin", 1), "toolkit 2": lambda lab: cuda(lab, "cuda/bin", 2)},
    {"wheels": lambda lab: cuda(lab, f"site/nvidia/cudnn/{lab.wheel_folder}", 2)},
    {"pycuda": pycuda},
    {"onnxruntime": lambda lab: lab.onnxruntime({**CUDA, "nvinfer:8": ["createInferBuilder"]})},
]
DAMAGE = {
    "none": lambda path: None,
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "without its end": lambda path: path.write_bytes(path.read_bytes()[:-50]),
    "text": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n" * 9),
}


@pytest.fixture(scope="module", params=["linux", pytest.param("windows", marks=pytest.mark.wine)])
def store(request, tmp_path_factory):
    """Each part, compiled once."""
    windows, folder = request.param == "windows", tmp_path_factory.mktemp("parts")
    if rigs.missing_for_windows() if windows else rigs.ON_WINDOWS or not shutil.which("gcc"):
        pytest.skip(f"needs a compiler and a Python for {request.param}")
    for name, make in (item for row in PARTS for item in row.items()):
        make(Lab(folder / name, windows))
    return folder, windows


def compose(lab, folder, rng):
    parts = [rng.choice(list(row)) for row in PARTS if rng.random() < 0.8]
    for part in parts:
        shutil.copytree(folder / part, lab.root, True, shutil.ignore_patterns(".work"), dirs_exist_ok=True)
    lab.search_path = [place for place in rng.sample(["trt/lib", "cuda/bin"], 2) if rng.random() < 0.8]
    lab.env = {name: lab.native(root) for name, root in (("TENSORRT_ROOT", "trt"), ("CUDA_PATH", "cuda"))}
    lab.env = dict(rng.sample(sorted(lab.env.items()), rng.randrange(3)))
    binaries = sorted(path for path in lab.root.rglob("*") if {".so", ".dll", ".pyd"} & set(path.suffixes))
    victim, damage = rng.choice(binaries or [lab.write("nothing", "")]), rng.choice(["none", *DAMAGE])
    DAMAGE[damage](victim)
    mine = rng.choice([None] * 6 + ["tensorrt.py", "tensorrt/__init__.py"])
    if mine:
        lab.write(mine, "import sys; sys.modules['MINE'] = sys")
    return f"{parts}, {lab.search_path}, {list(lab.env)}, {victim.relative_to(lab.root)} {damage}, mine: {mine}"


def test_trtsafe_makes_nothing_worse(store, tmp_path):
    folder, windows = store
    repaired = 0
    for seed in range(CASES // 6 if windows else CASES):
        rng, lab = random.Random(seed), Lab(tmp_path.resolve() / str(seed), windows)
        setting = compose(lab, folder, rng)
        steps = rng.sample(STEPS, rng.randint(1, 3))
        options, code = rng.choice([(), ("-W", "error")]), PROGRAM.format(steps=steps)
        runs = [lab.python(*options, "-c", first + code) for first in ("", "import trtsafe")]
        plain, safe = ([json.loads(line) for line in run.stdout.splitlines()] for run in runs)
        story = f"seed {seed}: {setting}\n{steps}\nwithout: {runs[0].stdout}\nwith: {runs[1].stdout}{runs[1].stderr}"
        assert "without library selection" not in runs[1].stderr, story
        if runs[0].returncode == 127:  # Wine went on where Windows would have raised
            continue
        assert len(safe) >= len(plain), story
        for (failure, ran_mine), (ours, we_ran_mine) in zip(plain[: len(steps)], safe):
            assert ours is None or (failure and failure[0] in ours), story
            assert ran_mine == we_ran_mine, story
            repaired += bool(failure) and not ours
        worked = len(plain) > len(steps) and not any(failure for failure, _ in plain[:-1])
        would_break_torch = "'torch 2'" in setting and "'toolkit 1'" in setting
        if worked and set(steps) <= set(STEPS[2:]) and " none," in setting and not would_break_torch:
            assert set(plain[-1]) <= set(safe[-1]), story
    assert repaired, "the cases never needed trtsafe"
