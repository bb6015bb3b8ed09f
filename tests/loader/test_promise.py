"""A program that works without `import trtsafe` works with it. `test_composed` mixes these kinds at random."""

import json
import pickle
import subprocess
import sys

import trtsafe

import pytest
from support import SOURCE

TORCH = "site/torch/lib"


def same_output(lab, code, *options):
    plain, safe = (lab.python(*options, "-c", first + code) for first in ("", "import trtsafe\n"))
    assert plain.returncode == 0, plain.stderr
    assert (safe.returncode, safe.stdout) == (0, plain.stdout), safe.stderr
    return safe


def pip_tensorrt(lab):
    lab.tensorrt_libraries("site/tensorrt_libs", "10.3.0")
    lab.tensorrt_package("10.3.0", libs_wheel=[])


def test_another_package_has_loaded_one_file_of_cudnn(windows):
    pip_tensorrt(windows)
    windows.cudnn(TORCH, 1, 9)
    windows.torch({"cudnn:9": ["cudnnCreate"]})
    shim = windows.native(windows.library("site/other", "cudnn:9", ["cudnnCreate"]))
    code = f"import ctypes; ctypes.CDLL({shim!r}); import torch, sys; print('works')"
    assert same_output(windows, code).stderr.strip() == ""
    assert windows.loads(f"{code}; assert 'tensorrt' in sys.modules and trtsafe.status().ok")("cudnn_cnn:9") == [TORCH]


@pytest.mark.parametrize("file", ["tensorrt_libs/libextra.so", "tensorrt_bindings/tensorrt.so", "dla/libdla.so"])
def test_a_cut_off_file_outside_the_catalog(linux, file):
    pip_tensorrt(linux)
    linux.torch({})
    linux.library("site/dla", "dla", ["dla"])
    linux.library("site/tensorrt_libs", "extra", (), {"dla": ["dla"]}, flags=["-Wl,-rpath,$ORIGIN/../dla"])
    path = linux.site / file
    path.write_bytes(path.read_bytes()[:5000])
    linux.fails_alone("import faulthandler; faulthandler.enable(); import tensorrt", "Bus error")
    same_output(linux, "import torch; print('works')")
    linux.explains("import tensorrt", f"{path} cannot be loaded: it is cut off")


def test_a_file_that_we_cannot_read_but_the_system_can(linux):
    pip_tensorrt(linux)
    path = linux.site / "tensorrt_libs/libnvinfer.so.10"
    path.write_bytes(path.read_bytes()[:-100])
    same_output(linux, "import tensorrt; print(tensorrt.Builder() and 'works')")


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("mine", ["tensorrt.py", "tensorrt/__init__.py", "src/tensorrt/__init__.py", "src/tensorrt.py"])
def test_the_projects_own_tensorrt_module_runs_only_when_imported(linux, mine, installed):
    linux.torch({})
    if installed:
        pip_tensorrt(linux)
    linux.write(mine, "print('mine runs')\ndef export(): print('exports')")
    start = f"import sys; sys.path[:0] = ['third_party', {linux.native('src')!r}]\n"
    assert same_output(linux, start + "import torch").stdout == ""
    assert "exports" in same_output(linux, start + "import torch, tensorrt; tensorrt.export()").stdout
    if installed:
        linux.explains(start + "import tensorrt; tensorrt.Builder", "hides the real", doctor=False)


@pytest.mark.parametrize("with_tensorrt", [False, True])
def test_onnx_runtime_keeps_its_cudnn_beside_an_older_torch(lab, with_tensorrt):
    lab.cudnn(TORCH, 1)
    lab.torch({"cudnn:8": ["cudnnCreate"]})
    lab.cudnn("mine", 9, patch=7)
    lab.search_path.append("mine")
    lab.onnxruntime({"cudnn:8": ["cudnnCreate"]})
    if with_tensorrt:
        pip_tensorrt(lab)
    assert lab.loads("import onnxruntime")("cudnn:8") == []
    assert lab.loads("import onnxruntime; onnxruntime.session()")("cudnn:8") == ["mine"]


def test_tensorrt_alone_is_not_held_back_by_a_torch_that_it_never_meets(lab):
    lab.library(TORCH, "cublas:11", ["cublasOld"])
    lab.torch({"cublas:11": ["cublasOld"]})
    lab.cublas("cuda", 1)
    lab.search_path.append("cuda")
    lab.zip_install()
    same_output(lab, "import tensorrt; print('works')")
    assert lab.loads("import tensorrt")("cublas:11") == ["cuda"]


def test_a_relative_folder_on_the_search_path(linux):
    linux.zip_install(needs={}, folder="vendor", on_path=False)
    code = "import ctypes, tensorrt; print('works')"
    linux.fails_alone(code)
    linux.env["LD_LIBRARY_PATH"] = "./vendor"
    same_output(linux, code)


@pytest.mark.parametrize(
    ("missing", "caught"),
    [("site/tensorrt_bindings", "ModuleNotFoundError"), ("site/tensorrt_libs/*nvinfer*", "OSError")],
)
def test_the_handler_of_the_plain_failure_still_catches(lab, missing, caught):
    pip_tensorrt(lab)
    for path in lab.root.glob(missing):
        path.rename(lab.root / f"{path.name}.gone")
    code = f"try:\n    import tensorrt\nexcept {caught} as error:\n    print(getattr(error, 'name', ''))"
    same_output(lab, code)
    same_output(lab, code.replace(caught, "getattr(__import__('sys').modules.get('trtsafe'), 'LoadError', Exception)"))


@pytest.mark.parametrize("plain", [FileNotFoundError(2, "gone"), ModuleNotFoundError("gone", name="x"), TypeError()])
def test_a_load_error_crosses_processes(plain):
    error = pickle.loads(pickle.dumps(trtsafe.LoadError.like(plain, "why")))
    assert (str(error), isinstance(error, trtsafe.LoadError), isinstance(error, type(plain))) == ("why", True, True)
    assert isinstance(error, ImportError) != isinstance(plain, OSError)
    assert isinstance(trtsafe.LoadError("why"), ImportError)


def test_warnings_as_errors(linux):
    linux.torch({})
    linux.zip_install(needs={}, on_path=False)
    assert "TensorRT cannot be loaded" in same_output(linux, "import torch; print('works')", "-W", "error").stderr


@pytest.mark.parametrize(
    "trouble",
    [
        "import os, pwd; os.environ.pop('HOME', 0), os.environ.pop('TRTSAFE_CACHE'); pwd.getpwuid = {}.__getitem__",
        "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "import sys; sys.modules['elftools'] = None",
        "import sys; sys.modules['trtsafe.loader.choose'] = None",
        "import sys, pathlib; sys.path.append(pathlib.Path('elsewhere'))",
    ],
)
def test_trouble_in_the_loader_itself(linux, trouble):
    pip_tensorrt(linux)
    linux.torch({})
    linux.write("site/pycuda/__init__.py", "")
    linux.onnxruntime({})
    same_output(linux, f"{trouble}\nimport torch, pycuda, onnxruntime, tensorrt; print('works')")
    assert not (linux.root / "~").exists()


def test_torchs_own_failure_passes_unchanged(linux):
    pip_tensorrt(linux)
    linux.write("site/torch/__init__.py", "raise ImportError('no numpy')")
    same_output(linux, "try:\n    import torch\nexcept ImportError as error:\n    print(type(error), error)")


def test_listing_libraries_beside_a_thread_that_loads_them(linux):
    """The other thread takes the loader's lock and then wants the GIL, as an extension's constructor can."""
    code = "int PyGILState_Ensure(void); void PyGILState_Release(int);"
    code += "__attribute__((constructor)) void start(void) { PyGILState_Release(PyGILState_Ensure()); }"
    extension = linux.library("other", "extension", code=code)
    program = f"""
        import ctypes, sys, tensorrt, threading
        from trtsafe.loader import system
        sys.setswitchinterval(1e-6)
        def load():
            for _ in range(300):
                handle = ctypes.PyDLL({str(extension)!r})._handle
                ctypes.pythonapi.dlclose(ctypes.c_void_p(handle))
        thread = threading.Thread(target=load)
        thread.start()
        while thread.is_alive():
            system.loaded_files()
    """
    linux.zip_install(needs={})
    assert linux.loads(program)("nvinfer:8") == ["trt/lib"]


def test_children_do_not_get_torchs_folder(linux):
    linux.cublas(TORCH, 1)
    linux.torch()
    linux.zip_install()
    same_output(linux, "import torch, os; print(os.environ['LD_LIBRARY_PATH'])")


def test_a_frozen_application_stays_small_and_is_checked(linux):
    pytest.importorskip("PyInstaller")
    linux.zip_install("8.5.1", {}, folder="site/tensorrt", on_path=False)
    linux.tensorrt_package("8.6.1")
    linux.write("site/torch/__init__.py", "")
    code = "import trtsafe, importlib.util, json; trtsafe.load\n"
    code += "print(json.dumps([trtsafe.status().as_dict(), bool(importlib.util.find_spec('torch'))]))"
    linux.write("app.py", code + "\nimport tensorrt")
    binaries = [f"--add-binary={path}:tensorrt" for path in (linux.site / "tensorrt").glob("*.so*")]
    options = ["--log-level=ERROR", f"--paths={linux.site}", f"--paths={SOURCE}", "--exclude-module=onnx", *binaries]
    subprocess.run([sys.executable, "-m", "PyInstaller", *options, "app.py"], cwd=linux.root, check=True)
    env = {"TRTSAFE_CACHE": linux.native("cache")}
    process = subprocess.run([linux.root / "dist/app/app"], capture_output=True, text=True, env=env)
    status, has_torch = json.loads(process.stdout)
    assert (has_torch, status["packages"]["tensorrt"]["version"]) == (False, "8.6.1")
    assert "is version 8.5.1, but the Python bindings are 8.6.1" in process.stderr


@pytest.mark.parametrize(("qts", "has_torch"), [("14.99.1", True), ("14.26.1", False)])
def test_qt_keeps_its_cpp_runtime_if_that_is_the_newer_or_there_is_no_torch(windows, qts, has_torch):
    windows.library("site/torch/lib", "msvcp140.dll", version="14.42.1")
    if has_torch:
        windows.torch({}, "2.9.1")
    windows.library("site/PyQt5/Qt5/bin", "msvcp140.dll", version=qts)
    windows.write("site/PyQt5/__init__.py", "")
    assert windows.loads("import PyQt5")("msvcp140.dll") == []
