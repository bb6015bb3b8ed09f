"""Every call and callback of ours, held against NVIDIA's real bindings of TensorRT 10 and 11."""

import ast
import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

import pytest
import rigs
from support import ROOT, SOURCE, output_of, python

VERSIONS = ("10.0.1", "10.16.1.11", "11.*")
CALLERS = ("runtime/tensorrt", "runtime/contexts", "runtime/plans", "runtime/signature", "runtime/unsized")
CALLERS += ("runtime/kernels", "torch2trt/convert")
CALLERS += tuple(
    f"builder/plan/{name}" for name in ["networks", "planner", "precision", "profiles", "progress", "refit"]
)
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")


@lru_cache(maxsize=None)
def importable(version):
    """The bindings, beside libraries that have the names they import and nothing behind them."""
    from elftools.elf.elffile import ELFFile

    folder = Path(tempfile.mkdtemp(prefix="bindings-"))
    atexit.register(shutil.rmtree, folder)
    shutil.copytree(rigs.wheels(f"bindings-{version.strip('.*')}"), folder, dirs_exist_ok=True)
    with next(folder.glob("tensorrt_bindings/tensorrt*.so")).open("rb") as file:
        image = ELFFile(file)
        needed = [tag.needed for tag in image.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        names = [it.name for it in image.get_section_by_name(".dynsym").iter_symbols() if it["st_shndx"] == "SHN_UNDEF"]
    ours = [
        name
        for name in names
        if "nvinfer" in name
        or name.startswith(
            (
                "createInfer",
                "createNv",
                "getInferLib",
                "getNv",
                "initLib",
                "getLogger",
                "getPluginRegistry",
                "getBuilderPlugin",
                "setInternal",
            )
        )
    ]
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in (*ours, "getCreators"))
    for library in (name for name in (*needed, "libnvplugin.so") if name.startswith("libnv")):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / library], input=source.encode(), check=True
        )
    link = ["gcc", "-shared", "-xc", os.devnull, "-xnone", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*link, folder / "libcublas.so.12", "-Wl,-soname,libcublas.so.12"], check=True)
    subprocess.run([*link, folder / "libnvwithcublas.so", folder / "libcublas.so.12"], check=True)
    return folder


def exercise(version, source=SOURCE):
    is_rtx = version.startswith("rtx")
    folder = importable(VERSIONS[0] if is_rtx else version)
    oldest = [rigs.wheels(version)] if version == "rtx-oldest" else []
    path = os.pathsep.join(map(str, (source, *oldest, folder, ROOT / "tests", ROOT / "tests/runtime")))
    env = {"PYTHONPATH": path, "LD_LIBRARY_PATH": str(folder), "TRTSAFE_DISABLE": "1", "TRTSAFE_CACHE_GIB": "0"}
    return python(
        Path(__file__).with_name("exercise.py"),
        env={
            **env,
            "BINDINGS": "tensorrt_rtx_bindings" if is_rtx else "tensorrt_bindings",
            "PLUGIN": str(folder / "libnvplugin.so"),
        },
    )


def test_every_call_and_callback_fits_each_version():
    pytest.importorskip("tensorrt_rtx")
    reports = [json.loads(output_of(exercise(version))) for version in (*VERSIONS, "rtx", "rtx-oldest")]
    assert [len(report["callbacks"]) for report in reports] == [7, 7, 5, 4, 4]
    trees = (ast.parse(Path(SOURCE, "trtsafe", f"{name}.py").read_text()) for name in CALLERS)
    used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    offered, touched = ({name for report in reports for name in report[key]} for key in ("offered", "touched"))
    ours = {"workspace_size", "get_preview_feature", "set_preview_feature"}  # the last two only before TensorRT 10
    assert {name for name in (used & offered) - touched if "_" in name.strip("_")} <= ours, "not exercised"


@pytest.mark.parametrize(
    ("file", "right", "wrong", "sign"),
    [
        ("runtime/tensorrt.py", "def get_num_errors", "def num_errors", "pure virtual"),
        (
            "runtime/tensorrt.py",
            'if old_plan and hasattr(engine, "create_',
            'if old_plan or hasattr(engine, "create_',
            "has no attribute",
        ),
        (
            "runtime/contexts.py",
            "set_input_shape(spec.name, shape)",
            "set_input_shape(shape, spec.name)",
            "fits no signature",
        ),
    ],
)
def test_a_planted_fault_is_found(tmp_path, file, right, wrong, sign):
    path = Path(shutil.copytree(Path(SOURCE, "trtsafe"), tmp_path / "trtsafe"), file)
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    assert sign in exercise(VERSIONS[-1], tmp_path).stderr
