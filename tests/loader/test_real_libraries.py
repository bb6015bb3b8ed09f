"""The loader on NVIDIA's own libraries and on real torch."""

import os
import shutil
from pathlib import Path

import pytest
import rigs
from support import output_of, python

CHECK_TORCH = "; assert torch.ones(2).sum() == 2"


def link_or_copy(one, other):
    Path(other).unlink(missing_ok=True)  # it may be a link to the rig's own file
    try:
        os.link(one, other)
    except OSError:  # another file system
        shutil.copy(one, other)


def link_tree(source, target):
    shutil.copytree(source, target, copy_function=link_or_copy, dirs_exist_ok=True)


def real_cublas(version):
    return rigs.wheels(f"windows-cublas-{version}") / "nvidia/cublas" / ("bin" if version == "11.11" else "lib/x64")


@pytest.mark.parametrize(
    ("torchs", "toolkits", "order"), [("11.10", "11.11", "torch, tensorrt"), ("11.11", "11.10", "tensorrt, torch")]
)
def test_winerror_127_on_cublas64_11(windows, torchs, toolkits, order):
    link_tree(rigs.wheels("windows-torch"), windows.site)
    link_tree(real_cublas(torchs), windows.site / "torch/lib")
    link_tree(real_cublas(toolkits), windows.root / "cuda/bin")
    windows.search_path.append("cuda/bin")
    windows.zip_install(needs={"cublas:11": ["cublasCreate_v2"]})
    windows.fails_alone(f"import {order}", "WinError 127")
    loaded = windows.loads(f"import {order}{CHECK_TORCH}")
    assert loaded("cublas:11") == loaded("cublasLt:11") == ["site/torch/lib"]


def test_a_zip_that_is_pinned_but_not_on_path(windows):
    link_tree(rigs.wheels("windows-lean-libs") / "tensorrt_lean_libs", windows.root / "TensorRT 10/bin")
    (windows.root / "TensorRT 10/lib").mkdir()
    windows.extra_sites += [rigs.wheels("windows-lean-bindings"), rigs.wheels("windows-torch")]
    windows.fails_alone("import tensorrt_lean_bindings", "Could not find: nvinfer_lean_10.dll")
    windows.explains("import tensorrt_lean_bindings", "pip install tensorrt-lean-cu12-libs==10.16.1.11", doctor=False)
    windows.env["TRTSAFE_TENSORRT"] = windows.native("TensorRT 10/lib")
    code = f"import torch, sys; assert 'tensorrt_lean_bindings' in sys.modules{CHECK_TORCH}"
    assert windows.loads(code)("nvinfer_lean:10") == ["TensorRT 10/bin"]


def test_tensorrt_rtx_for_windows_builds_or_asks_for_a_driver(windows):
    site = rigs.wheels("windows-rtx")
    windows.extra_sites.append(site)
    if not rigs.ON_WINDOWS:
        windows.explains("import tensorrt_rtx_bindings", "nvcuda.dll", "Install the NVIDIA driver")
    driver = windows.native(windows.driver_without_a_gpu(site))
    code = "from trtsafe.cli.trial import main; main()"
    process = windows.python("-c", f"import trtsafe, ctypes; ctypes.CDLL({driver!r}); {code}")
    assert '"build an engine", "result": "ok"' in process.stdout, process.stdout + process.stderr


def test_square_brackets_defeat_the_real_libs_package(linux):
    linux.site = linux.root / "[venv]"
    link_tree(rigs.wheels("lean-11"), linux.site)
    linux.fails_alone("import tensorrt_lean_bindings", "libnvinfer_lean.so.11")
    assert linux.loads("import tensorrt_lean_bindings")("nvinfer_lean:11") == ["[venv]/tensorrt_lean_libs"]


def test_real_libraries_that_are_missing_or_older_than_the_bindings(linux):
    linux.extra_sites.append(rigs.wheels("lean-10.16-bindings"))
    linux.fails_alone("import tensorrt_lean_bindings", "libnvinfer_lean.so.10")
    linux.explains("import tensorrt_lean_bindings", "pip install tensorrt-lean-cu12-libs==10.16.1.11")
    linux.extra_sites.append(rigs.wheels("lean-10.15-libs"))
    linux.explains("import tensorrt_lean_bindings", "is version 10.15.1", "bindings are 10.16.1")
    link_tree(rigs.wheels("lean-10.16-libs") / "tensorrt_lean_libs", linux.root / "tar/lib")
    linux.search_path.append("tar/lib")
    assert linux.loads("import tensorrt_lean_bindings")("nvinfer_lean:10") == ["tar/lib"]


def test_real_tensorrt_8_with_only_cudnn_9(linux):
    from trtsafe.loader.binaries import read

    site = rigs.wheels("tensorrt-8.6")
    linux.extra_sites.append(site)
    for demand in read(str(site / "tensorrt/libnvinfer_plugin.so.8")).demands:
        if demand.names[0].startswith("libcublas") and not demand.guessed:
            linux.library("cuda", demand.names[0], demand.symbols)
    linux.cudnn("cuda", 1, 9)
    linux.search_path.append("cuda")
    linux.fails_alone("import tensorrt", "libcudnn.so.8")
    linux.explains("import tensorrt", "libcudnn.so.8", "libnvinfer_plugin.so.8", "cuDNN 9 in", "Install cuDNN 8")


def test_pyqt_before_torch(windows):
    """As with python.org's Python, the folder of python.exe has no C++ runtime. Here torch's has the newer one."""
    windows.home = windows.root / "python"
    link_tree(rigs.windows_home(), windows.home)
    link_tree(rigs.wheels("windows-torch"), windows.site)
    for path in windows.home.glob("msvcp140*.dll"):
        path.rename(windows.site / "torch/lib" / path.name)
    for path in list(windows.home.rglob("msvcp140*.dll")):
        path.unlink()
    windows.extra_sites.append(rigs.wheels("windows-pyqt5"))
    windows.env["WINEDLLOVERRIDES"] = "msvcp140,msvcp140_1,msvcp140_2=n"
    code = f"from PyQt5 import QtCore; assert QtCore.QDate(2024, 2, 29).isValid(); import torch{CHECK_TORCH}"
    windows.fails_alone(code, "c10.dll")  # WinError 1114 on Windows, and 998 under Wine
    assert windows.loads(code)("msvcp140.dll") == ["site/torch/lib"]


def with_rtx(linux):
    linux.extra_sites.append(rigs.wheels("rtx-oldest"))


@pytest.fixture
def conda_torch(linux):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    with_rtx(linux)
    return rigs.conda_torch()


@pytest.mark.parametrize("order", ["torch, tensorrt_rtx", "tensorrt_rtx, torch"])
def test_condas_torch_keeps_its_newer_libstdcxx(linux, conda_torch, order):
    """It takes a system whose own is older than conda-forge's, and a Python that is not conda's."""
    linux.extra_sites.append(conda_torch)
    linux.fails_alone("import tensorrt_rtx, torch", "libstdc++.so.6: version")
    first = "assert list(sys.modules).index('tensorrt_rtx') < list(sys.modules).index('torch._C')"
    linux.loads(f"import sys, {order}{CHECK_TORCH}; {first}")


def test_condas_link_to_libstdcxx_is_gone(linux, conda_torch):
    lib = linux.root / "conda/lib"
    shutil.copytree(conda_torch.parent.parent, lib, symlinks=True, copy_function=link_or_copy)
    linux.extra_sites.append(lib / conda_torch.parent.name / "site-packages")
    (lib / "libstdc++.so.6").unlink()
    linux.fails_alone("import torch", "libstdc++.so.6: version")
    linux.explains("import torch", f"The link {lib}/libstdc++.so.6 to libstdc++.so.6.0.", "is gone")


def test_onnxruntime_over_onnxruntime_gpu(linux):
    with_rtx(linux)
    link_tree(rigs.wheels("onnxruntime-gpu"), linux.site)
    providers = "import onnxruntime; assert 'CUDAExecutionProvider' in onnxruntime.get_available_providers()"
    assert (linux.python("-c", providers).returncode, "overwritten" in linux.trtsafe("doctor").stdout) == (0, False)
    link_tree(rigs.wheels("onnxruntime-cpu"), linux.site)
    linux.fails_alone(providers, "AssertionError")
    report = linux.trtsafe("doctor")
    assert (report.returncode, "onnxruntime 1.32.0 has overwritten onnxruntime-gpu" in report.stdout) == (1, True)
    assert "install --force-reinstall --no-deps onnxruntime-gpu==1.32.0" in report.stdout


def test_a_second_status_parses_none_of_the_libraries_that_torch_needs(tmp_path):
    code = "import trtsafe, sys; trtsafe.status(); print(not sys.modules.keys().isdisjoint(['elftools', 'pefile']))"
    runs = [python("-c", code, env={"TRTSAFE_CACHE": str(tmp_path)}) for _ in range(2)]
    assert [output_of(run).strip() for run in runs] == ["True", "False"]
