"""Libraries outside the catalog that both TensorRT and torch need, on Linux."""

import pytest

FIND = "print([line.split()[-1] for line in open('/proc/self/maps') if {name!r} in line][0])"


def runtime(lab, folder, name, symbols, versioned):
    """Each symbol gets a version of its own, as each GCC adds one."""
    script = lab.write(".work/versions", "".join(f"V_{symbol} {{ global: {symbol}; }};" for symbol in symbols))
    return lab.library(folder, name, symbols, flags=[f"-Wl,--version-script={script}"] if versioned else [])


def install(lab, name, torchs, tensorrts, versioned=True):
    """Each package needs the last symbol of its own copy. TensorRT's lies where the system's would."""
    lab.tensorrt_package()
    for folder, symbols in (("site/torch/lib", torchs), ("trt/lib", tensorrts)):
        runtime(lab, folder, name, symbols, versioned)
    lab.cublas("site/torch/lib", 1)
    lab.torch({"cublas:11": ["cublasCreate"], name: torchs[-1:]})
    lab.tensorrt_libraries("trt/lib", needs={name: tensorrts[-1:]})
    lab.env["TENSORRT_ROOT"] = lab.native("trt")


def serving(lab, code, name):
    process = lab.python("-c", f"import trtsafe; {code}; {FIND.format(name=lab.file_name(name))}")
    assert process.returncode == 0, process.stderr
    return process.stdout.strip().replace(f"{lab.root}/", "").rpartition("/")[0], process.stderr


@pytest.mark.parametrize("order", ["torch, tensorrt", "tensorrt, torch"])
@pytest.mark.parametrize(
    ("name", "versioned"), [("stdc++:6", True), ("gcc_s:1", True), ("gomp:1", True), ("z:9", False)]
)
def test_torchs_newer_copy_is_not_shadowed(linux, name, versioned, order):
    install(linux, name, ["old", "new"], ["old"], versioned)
    preload = f"import ctypes; ctypes.CDLL({linux.native('trt/lib/libnvinfer_plugin.so.8')!r})"
    linux.fails_alone(f"{preload}; import torch", "undefined symbol: new")
    assert serving(linux, f"import {order}", name) == ("site/torch/lib", "")


@pytest.mark.parametrize("versioned", [True, False])
def test_tensorrts_newer_copy_serves_both(linux, versioned):
    install(linux, "gomp:1", ["old"], ["old", "new"], versioned)
    assert serving(linux, "import torch, tensorrt", "gomp:1") == ("trt/lib", "")


def test_where_neither_copy_suits_both_each_program_keeps_the_one_that_it_needs(linux):
    install(linux, "gomp:1", ["old", "one"], ["old", "other"])
    assert serving(linux, "import tensorrt", "gomp:1") == ("trt/lib", "")
    folder, warning = serving(linux, "import torch", "gomp:1")
    assert (folder, "torch goes on without it" in warning) == ("site/torch/lib", True)


NEWER_GLIBC = "import os; os.confstr = lambda _: 'glibc 2.41'"


def test_a_builder_resource_with_an_executable_stack_is_named_from_glibc_2_41_on(linux):
    linux.zip_install(needs={})
    status = "import trtsafe; print(trtsafe.status())"
    assert "executable" not in linux.python("-c", f"{NEWER_GLIBC}; {status}").stdout
    linux.library("trt/lib", "libnvinfer_builder_resource.so.8.6.1", flags=["-Wl,-z,execstack"])
    assert "GLIBC_TUNABLES=glibc.rtld.execstack=2" in linux.python("-c", f"{NEWER_GLIBC}; {status}").stdout
    assert "executable" not in linux.python("-c", f"{NEWER_GLIBC.replace('41', '40')}; {status}").stdout
