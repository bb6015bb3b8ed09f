"""The failures that people report, on small compiled libraries: each is repaired or explained."""

import pytest

MISSING_SYMBOL = ("WinError 127", "undefined symbol")
NOT_FOUND = ("Could not find", "cannot open shared object")
TORCH, TOOLKIT = "site/torch/lib", "cuda/bin"


def two_cublas(lab, torchs, toolkits, needs=("cublasCreate",), extra=()):
    lab.cublas(TORCH, torchs)
    lab.cublas(TOOLKIT, toolkits, extra=extra)
    lab.torch()
    lab.zip_install(needs={"cublas:11": needs})
    lab.search_path.append(TOOLKIT)


@pytest.mark.parametrize(("torchs", "toolkits", "broken"), [(1, 2, "torch, tensorrt"), (2, 1, "tensorrt, torch")])
def test_two_versions_of_cublas(windows, torchs, toolkits, broken):
    two_cublas(windows, torchs, toolkits)
    windows.fails_alone(f"import {broken}", *MISSING_SYMBOL)
    for order in ("torch, tensorrt", "tensorrt, torch"):
        assert windows.loads(f"import {order}")("cublas:11") == [TORCH]


def test_ld_library_path_gives_torch_an_older_cublas(linux):
    two_cublas(linux, 2, 1)
    linux.torch({"cublas:11": ["cublasCreate"], "cublasLt:11": ["cublasLt_inner2"]})
    linux.fails_alone("import torch", *MISSING_SYMBOL)
    assert linux.loads("import torch, tensorrt")("cublasLt:11") == [TORCH]


def test_trtsafe_after_torch_when_the_loaded_copies_suffice(windows):
    two_cublas(windows, 1, 2)
    windows.fails_alone("import torch, tensorrt", *MISSING_SYMBOL)
    assert windows.loads("import tensorrt", first="import torch")("cublas:11") == [TORCH]


def test_a_symbol_that_only_the_toolkit_has(lab):
    two_cublas(lab, 1, 2, ["cublasNew"], ["cublasNew"])
    if not lab.windows:
        lab.search_path.remove(TOOLKIT)
        lab.env["CUDA_HOME"] = lab.native("cuda")
    lab.fails_alone("import torch, tensorrt", *MISSING_SYMBOL)
    assert lab.loads("import torch, tensorrt")("cublas:11")[0] == TOOLKIT
    lab.explains("import tensorrt", "cublasNew", "already loaded", "first line", first="import torch", doctor=False)


@pytest.mark.parametrize("symbol", ["cublasNew", "any_other_name"])
def test_a_symbol_is_followed_whatever_its_name(linux, symbol):
    two_cublas(linux, 1, 2, [symbol], [symbol])
    linux.search_path.insert(0, TORCH)
    linux.fails_alone("import torch, tensorrt", symbol)
    assert linux.loads("import torch, tensorrt")("cublas:11") == [TOOLKIT]


def test_a_symbol_that_no_copy_has(lab):
    two_cublas(lab, 1, 2, ["cublasNewest"])
    lab.fails_alone("import tensorrt", *MISSING_SYMBOL)
    lab.explains("import tensorrt", "cublasNewest", "nvinfer_plugin", lab.native(TORCH), lab.native(TOOLKIT), "newer")
    process = lab.python("-c", "import trtsafe, torch; print('torch works')")
    assert (process.stdout.strip(), process.stderr.count("RuntimeWarning: trtsafe")) == ("torch works", 1)


def test_a_choice_that_no_order_of_path_expresses(windows):
    """cuBLAS must come from the toolkit and cuDNN from torch, and both folders hold both."""
    two_cublas(windows, 1, 2, extra=["cublasNew"])
    windows.cudnn(TORCH, 2)
    windows.cudnn(TOOLKIT, 1)
    windows.zip_install(needs={"cublas:11": ["cublasNew"], "cudnn:8": ["cudnnCreate"]})
    windows.fails_alone("import torch, tensorrt", *MISSING_SYMBOL)
    loaded = windows.loads("import torch, tensorrt")
    assert (loaded("cublas:11")[0], loaded("cudnn_base:8")[0]) == (TOOLKIT, TORCH)


@pytest.mark.parametrize(("torchs", "pips", "broken"), [(1, 2, "torch, tensorrt"), (2, 1, "tensorrt, torch")])
def test_tensorrt_9s_pip_cudnn_beside_torchs(windows, torchs, pips, broken):
    windows.cudnn(TORCH, torchs)
    windows.torch({"cudnn:8": ["cudnnCreate"]})
    windows.cudnn("site/nvidia/cudnn/bin", pips)
    windows.tensorrt_libraries("site/tensorrt_libs", "9.0.1", {"cudnn:8": ["cudnnCreate"]})
    windows.tensorrt_package("9.0.1", libs_wheel=["cudnn"])
    windows.fails_alone(f"import {broken}", *MISSING_SYMBOL)
    # pip's copy is never loaded, so no dialog can appear.
    assert windows.loads(f"import {broken}; tensorrt.Builder()")("cudnn_cnn:8") == [TORCH]


def test_a_system_cudnn_that_another_package_loads(lab):
    lab.cudnn(TORCH, 1, 9)
    lab.library(TORCH, "cudnn_base:9", ["cudnn_inner0", "cudnn_inner1", "cudnn_dropped"])
    lab.torch({"cudnn:9": ["cudnnCreate"], "cudnn_base:9": ["cudnn_dropped"]})
    lab.cudnn("system", 5, 9)
    lab.search_path.append("system")
    lab.zip_install("10.3.0", {})
    opens = f"import ctypes; ctypes.CDLL({lab.file_name('cudnn_base:9')!r}, winmode=0)"
    lab.onnxruntime({"nvinfer:10": ["createInferBuilder"], "cudnn:9": ["cudnnCreate"]}, opens)
    lab.fails_alone("import onnxruntime, torch", *MISSING_SYMBOL)
    assert lab.loads("import onnxruntime, torch")("cudnn_base:9") == [TORCH]
    lab.explains("import torch", "cudnn_dropped", lab.native("system"), "first line", first=opens, doctor=False)


def test_no_toolkit_and_the_libraries_only_in_torch(lab):
    lab.cublas(TORCH, 1)
    lab.cudnn(TORCH, 1)
    lab.torch()
    lab.zip_install(needs={"cublas:11": ["cublasCreate"], "cudnn:8": ["cudnnCreate"]})
    lab.fails_alone("import tensorrt", *NOT_FOUND)
    assert lab.loads("import tensorrt")("cudnn_cnn:8") == [TORCH]


def test_tensorrt_for_another_cuda_major(lab):
    lab.cublas(TOOLKIT, 1, major=12)
    lab.search_path.append(TOOLKIT)
    lab.zip_install()
    lab.fails_alone("import tensorrt", *NOT_FOUND)
    lab.explains("import tensorrt", lab.file_name("cublas:11"), "cuBLAS 12 in", "pip install nvidia-cublas-cu11")


@pytest.mark.parametrize(("version", "installed"), [("7.2.3", 7), ("8.6.1", 9)])
def test_the_wrong_cudnn_major(lab, version, installed):
    lab.cudnn(TOOLKIT, 1, installed)
    lab.search_path.append(TOOLKIT)
    lab.zip_install(version, {"cudnn:8": ["cudnnCreate"]})
    lab.fails_alone("import tensorrt", *NOT_FOUND)
    lab.explains("import tensorrt", f"cuDNN {installed} in", "Install cuDNN 8")


def test_tensorrt_7_loads_but_is_too_old_to_run_on(linux):
    linux.zip_install("7.2.3", {})
    assert linux.loads("import tensorrt")("nvinfer:7") == ["trt/lib"]
    linux.explains(
        "trtsafe.build('m.onnx')",
        "8.5 or later",
        "7.2.3",
        doctor=False,
    )


def test_the_builder_resource_is_missing(lab):
    lab.zip_install(needs={}, resource=False)
    lab.fails_alone("import tensorrt; tensorrt.Builder()", "nullptr")
    assert lab.loads("import tensorrt")("nvinfer:8"), "running engines needs no builder"
    lab.explains("import tensorrt; tensorrt.Builder()", "nvinfer_builder_resource", lab.native("trt/lib"), "Reinstall")


def test_the_builder_resource_is_unreachable(windows):
    """Some DLLs were copied into the toolkit, and the install itself is known only by a variable."""
    windows.zip_install(needs={}, folder=TOOLKIT, resource="trt/lib")
    windows.env["TENSORRT_ROOT"] = windows.native("trt")
    windows.fails_alone("import tensorrt; tensorrt.Builder()", "nullptr")
    assert windows.loads("import tensorrt; tensorrt.Builder()")("nvinfer_builder_resource.dll") == ["trt/lib"]


def test_a_tar_installs_builder_resource_needs_trtsafe_run(linux):
    linux.zip_install(needs={}, on_path=False, runpath=False)
    linux.env["TRTSAFE_TENSORRT"] = linux.native("trt")
    linux.explains("import tensorrt; tensorrt.Builder()", "SONAME", "trtsafe run")
    linux.write("app.py", "import tensorrt; tensorrt.Builder(); print('built')")
    assert linux.python("app.py").returncode == 1
    assert linux.trtsafe("run", "app.py").stdout == "built\n"


def test_cudnn_8_needs_zlibwapi(windows):
    convolve = '#include <windows.h>\nint convolve(void) { return !!LoadLibraryA("zlibwapi.dll"); }'
    windows.cudnn(TOOLKIT, 9, code=convolve, patch=4)
    windows.search_path.append(TOOLKIT)
    windows.zip_install(needs={"cudnn:8": ["cudnnCreate"]})
    assert windows.loads("import tensorrt")("cudnn:8"), "from 8.9.4 on, only the name is left"
    windows.cudnn(TOOLKIT, 1, code=convolve)
    code = f"import tensorrt, ctypes; assert ctypes.CDLL({windows.native('cuda/bin/cudnn_cnn64_8.dll')!r}).convolve()"
    windows.explains(code, "zlibwapi.dll", "cudnn_cnn64_8.dll", "8.9.4")
    windows.library(TORCH, "zlibwapi")
    windows.torch({})
    windows.fails_alone(code, "AssertionError")
    assert windows.loads(code)("zlibwapi") == [TORCH]


def test_square_brackets_in_the_path(lab):
    lab.tensorrt_libraries("site/tensorrt_libs", "10.3.0")
    lab.tensorrt_package("10.3.0", libs_wheel=[])
    lab.site = lab.site.rename(lab.root / "AI [new] 模型")
    lab.fails_alone("import tensorrt", *NOT_FOUND)
    assert lab.loads("import tensorrt; tensorrt.Builder()")("nvinfer:10") == ["AI [new] 模型/tensorrt_libs"]


def test_another_package_brings_an_older_tensorrt(lab):
    lab.tensorrt_libraries("site/tensorrt_libs", "10.8.0")
    lab.tensorrt_package("10.8.0", libs_wheel=[])
    lab.tensorrt_libraries("site/other", "10.1.0")
    older = lab.native(f"site/other/{lab.file_name('nvinfer:10')}")
    lab.write("site/other/__init__.py", f"import ctypes; ctypes.CDLL({older!r})")
    lab.search_path.append("site/other")
    serving = f"import ctypes; ctypes.CDLL({lab.file_name('nvinfer:10')!r}, winmode=0).tensorrt_version_10_8_0"
    lab.fails_alone(f"import other, tensorrt; {serving}", "tensorrt_version_10_8_0")
    assert lab.loads(f"import tensorrt, other; {serving}")("nvinfer:10")[0] == "site/tensorrt_libs"
    lab.explains("import other, tensorrt", older, "10.1.0", "10.8.0", "already loaded", doctor=False)


def test_the_libraries_are_older_than_the_bindings(lab):
    lab.zip_install("8.5.1", {})
    lab.tensorrt_package("8.6.1", also_imports=["createInferSomethingNew"])
    lab.fails_alone("import tensorrt", *MISSING_SYMBOL)
    lab.explains("import tensorrt", "is version 8.5.1", "bindings are 8.6.1")


def test_the_bindings_package_is_missing(lab):
    lab.write("site/tensorrt/__init__.py", "from tensorrt_bindings import *")
    lab.write("site/tensorrt_cu12-10.3.0.dist-info/METADATA", "")
    lab.fails_alone("import tensorrt", "ModuleNotFoundError")
    lab.explains("import tensorrt", "pip install tensorrt-cu12-bindings==10.3.0")


@pytest.mark.parametrize("driver", [12080, 13000])
def test_the_cuda_13_build_on_an_older_driver(lab, driver):
    lab.tensorrt_libraries("site/tensorrt_libs", "10.13.2")
    lab.tensorrt_package("10.13.2", libs_wheel=[])
    lab.write("site/tensorrt_cu13_libs-10.13.2.dist-info/METADATA", "")
    code = f"int cuDriverGetVersion(int *version) {{ *version = {driver}; return 0; }}"
    path = lab.library("driver", "nvcuda.dll" if lab.windows else "cuda:1", code=code)
    first = f"import ctypes; ctypes.CDLL({lab.native(path)!r})"
    lab.search_path.append("driver")
    if driver < 13000:
        parts = ("driver 580", "CUDA 12.8 at most", "pip install tensorrt-cu12")
        lab.explains("import tensorrt", *parts, first=first, doctor=not lab.windows)
    else:
        assert lab.loads("import tensorrt", first=first)("nvinfer:10")


@pytest.mark.parametrize("cuda_path", [None, "gone"])
def test_pycuda_cannot_find_curand(windows, cuda_path):
    windows.library("cuda/bin", "curand:10", ["curandCreate"])
    windows.library("site/pycuda", "_driver.pyd", (), {"curand:10": ["curandCreate"]})
    windows.write("site/pycuda/__init__.py", "")
    driver = """
        import ctypes, os
        if "CUDA_PATH" in os.environ:
            os.add_dll_directory(os.path.join(os.environ["CUDA_PATH"], "bin"))
        ctypes.CDLL(os.path.join(os.path.dirname(__file__), "_driver.pyd"))
    """
    windows.write("site/pycuda/driver.py", driver)
    windows.env = {
        "CUDA_PATH_V11_8": windows.native("cuda"),
        **({"CUDA_PATH": windows.native(cuda_path)} if cuda_path else {}),
    }
    windows.fails_alone("import pycuda.driver", "FileNotFoundError")
    assert windows.loads("import pycuda.driver")("curand:10") == ["cuda/bin"]


def test_an_old_msvcp140_with_torch_2_9(windows):
    windows.zip_install("10.3.0", {})
    windows.library(TORCH, "msvcp140.dll", version="14.29.30139")
    windows.torch({}, "2.9.1")
    assert windows.loads("import torch")("torch_cuda"), "a prediction stops nothing"
    windows.write("site/torch/__init__.py", "raise OSError(None, 'initialization routine failed', None, 1114)")
    windows.explains(
        "import torch",
        "msvcp140.dll is version 14.29",
        "14.40",
        first=f"import ctypes; ctypes.CDLL({windows.native(TORCH + '/msvcp140.dll')!r})",
    )
    windows.torch({}, "2.8.0")
    assert windows.loads("import torch")("torch_cuda")


def test_the_users_own_tensorrt_py(lab):
    lab.zip_install(needs={})
    lab.write("tensorrt.py", "")
    lab.fails_alone("import tensorrt; tensorrt.Builder", "AttributeError")
    lab.explains("import tensorrt", "tensorrt.py hides", lab.native("site/tensorrt"), "Rename")


@pytest.mark.parametrize("defect", ["32-bit", "empty", "cut off"])
def test_an_unusable_file_is_passed_over(lab, defect):
    lab.cublas("bad", 1)
    lab.cublas(TOOLKIT, 1)
    lab.search_path += ["bad", TOOLKIT]
    lab.zip_install()
    path = lab.root / "bad" / lab.file_name("cublasLt:11")
    data = bytearray(path.read_bytes())
    if defect != "32-bit":
        del data[0 if defect == "empty" else 700 :]
    elif lab.windows:
        start = data.index(b"PE\0\0") + 4
        data[start : start + 2] = b"\x4c\x01"
    else:
        data[4] = 1
    path.write_bytes(data)
    if lab.windows or defect != "32-bit":  # Linux passes over those by itself
        lab.fails_alone(
            "import faulthandler; faulthandler.enable(); import tensorrt", "OSError", "FileNotFound", "Bus error"
        )
    assert lab.loads("import tensorrt")("cublasLt:11") == [TOOLKIT]
    assert f"cannot be loaded: it is {defect}" in lab.python("-c", "import trtsafe; print(trtsafe.status())").stdout
