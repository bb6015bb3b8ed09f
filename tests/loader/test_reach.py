"""ONNX Runtime's provider, portable Pythons, and messages that name the file at fault."""

import json
import shutil
from pathlib import Path

import pytest
import rigs
from support import SOURCE
from test_real_libraries import link_tree

PROVIDER = {"nvinfer:10": ["createInferBuilder"], "cudnn:9": ["cudnnCreate"]}
SESSION = "import onnxruntime; onnxruntime.session()"


@pytest.mark.parametrize("beside", ["nothing", "torch", "bindings"])
def test_the_tensorrt_provider_finds_pips_libraries(lab, beside):
    cudnn = f"site/nvidia/cudnn/{lab.wheel_folder}"
    lab.cudnn(cudnn, 1, 9)
    lab.tensorrt_libraries("site/tensorrt_libs", "10.3.0")
    lab.onnxruntime(PROVIDER)
    if beside == "torch":
        lab.torch({})
    if beside == "bindings":
        lab.tensorrt_package("10.3.0", libs_wheel=[])
    lab.fails_alone(SESSION)
    loaded = lab.loads(f"{SESSION}; import sys; assert not {{'torch', 'tensorrt'}} & set(sys.modules)")
    assert (loaded("nvinfer_plugin:10"), loaded("cudnn:9")) == (["site/tensorrt_libs"], [cudnn])


def test_the_provider_honours_pins_and_says_what_it_lacks(lab):
    lab.onnxruntime(PROVIDER)
    lab.tensorrt_libraries("on path", "10.3.0")
    lab.tensorrt_libraries("pinned/lib", "10.8.0")
    lab.search_path += ["on path", "cudnn"]
    lab.write("trtsafe.toml", 'tensorrt = "pinned"')
    process = lab.python("-c", "import trtsafe, onnxruntime")
    assert process.returncode == 0
    assert f"{lab.file_name('cudnn:9')}, which" in process.stderr
    lab.cudnn("cudnn", 1, 9)
    assert lab.loads(SESSION)("nvinfer:10") == ["pinned/lib"]
    report = lab.trtsafe("doctor")
    assert (report.returncode, "TensorRT 10.8.0" in report.stdout) == (0, True), report.stdout


def test_a_dependency_outside_the_catalog_is_named(lab):
    dla = lab.library("trt/lib", "dla", ["dla"])
    lab.zip_install(needs={})
    lab.tensorrt_libraries("trt/lib", needs={"dla": ["dla"]})
    if not lab.windows:
        dla.write_bytes(b"")
        lab.explains("import tensorrt", f"{dla} cannot be loaded: it is empty")
    dla.unlink()
    lab.fails_alone("import tensorrt")
    assert "trtsafe doctor" not in lab.explains("import tensorrt", f"needs {dla.name}, which was not found")


def test_an_empty_library_is_named_and_not_its_neighbour(linux):
    linux.zip_install(needs={})
    imports = {"nvinfer_plugin:8": ["initLibNvInferPlugins"], "nvinfer:8": ["createInferBuilder"]}
    linux.library("site/tensorrt", "tensorrt.so", (), imports)
    linux.library("trt/lib", "nvinfer_plugin:8", ["initLibNvInferPlugins"])
    linux.write("trt/lib/libnvinfer.so.8", "")
    assert "lacks" not in linux.explains("import tensorrt", "libnvinfer.so.8 (on LD_LIBRARY_PATH) cannot be loaded")


@pytest.mark.parametrize(("files", "records"), [(13, [12, 13]), (12, [12, 13]), (13, [])])
def test_the_file_tells_its_cuda_whatever_pip_records(linux, files, records):
    linux.tensorrt_libraries("site/tensorrt_libs", "10.13.2")
    code = f'const char *nvrtc(void) {{ return "libnvrtc.so.{files}"; }}'
    linux.library("site/tensorrt_libs", "nvinfer:10", ["createInferBuilder"], code=code)
    linux.tensorrt_package("10.13.2", libs_wheel=[])
    for major in records:
        linux.write(f"site/tensorrt_cu{major}_libs-10.13.2.dist-info/METADATA", "")
    linux.library("driver", "cuda:1", code="int cuDriverGetVersion(int *version) { *version = 12080; return 0; }")
    linux.search_path.append("driver")
    if files == 13:
        linux.explains("import tensorrt", "libnvinfer.so.10 is the CUDA 13 build")
    else:
        assert linux.loads("import tensorrt")("nvinfer:10")


@pytest.mark.parametrize("level", [1, 2])
def test_without_tensorrt_doctor_shows_the_cublas_that_torch_gets(linux, level):
    linux.cublas("site/torch/lib", 2)
    linux.torch({"cublas:11": ["cublasCreate"], "cublasLt:11": ["cublasLt_inner2"]})
    linux.cublas("cuda", level)
    linux.search_path.append("cuda")
    if level == 1:
        linux.fails_alone("import torch", "undefined symbol")
    expected = "site/torch/lib" if level == 1 else "cuda"
    assert linux.loads("import torch")("cublasLt:11") == [expected]
    report = json.loads(linux.trtsafe("doctor", "--json").stdout)
    assert [entry["folder"] for entry in report["chosen"]] == [linux.native(expected)]
    assert sorted(report["loaded"]) == sorted(report["chosen"][0]["files"])


def test_doctor_names_what_loads_unchosen(linux):
    linux.zip_install(needs={})
    stray = linux.library("elsewhere", "curand:10")
    linux.write("site/torch/__init__.py", f"import ctypes; ctypes.CDLL({str(stray)!r})")
    assert f"Loaded    {stray}, though not chosen" in linux.trtsafe("doctor").stdout


@pytest.mark.skipif(rigs.ON_WINDOWS, reason="it copies the Python that Wine runs")
def test_a_portable_python(windows, monkeypatch):
    home = windows.root / "My App/python_embeded"
    link_tree(rigs.windows_home(), home)
    shutil.rmtree(home / "conda-meta")
    sites = map(windows.native, (windows.site, rigs.wheels("windows-support"), SOURCE))
    (home / "python311._pth").write_text("\n".join(["Lib", "DLLs", *sites]))
    monkeypatch.setattr(rigs, "windows_home", lambda: home)
    windows.zip_install(needs={}, on_path=False)
    windows.write("app.py", "import sys, tensorrt; print('trtsafe' in sys.modules, *sys.argv[1:])")
    windows.explains("import tensorrt", f'"{windows.native(home / "python.exe")}" -m pip install', doctor=False)
    windows.env["TENSORRT_ROOT"] = windows.native("trt")
    assert windows.python("app.py").returncode == 1
    assert windows.trtsafe("run", "app.py", "a b").stdout == "True a b\n"


def test_a_pin_file_that_0_1_0_wrote(linux):
    linux.zip_install(on_path=False)
    linux.cublas("cuda/bin", 1)
    shutil.copy(Path(__file__).parent.parent / "stored/trtsafe.toml", linux.root)
    assert linux.loads("import tensorrt")("cublas:11") == ["cuda/bin"]
