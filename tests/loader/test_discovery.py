"""Where libraries are found, where they are not, and the cache of what was read."""

import os

import pytest

WINDOWS_PLACES = [
    ("CUDA_PATH", "x", "x/bin"),
    ("CUDA_PATH_V13_0", "x", "x/bin/x64"),
    ("CUDNN_PATH", "x", "x/bin/12.6"),
    ("PROGRAMFILES", "x", "x/NVIDIA GPU Computing Toolkit/CUDA/v11.8/bin"),
    ("PROGRAMFILES", "x", "x/NVIDIA/CUDNN/v9.5/bin/12.9/x64"),
    ("CONDA_PREFIX", "x", "x/Library/bin"),
    (None, None, "site/nvidia/cublas/lib/x64"),
    (None, None, "site/nvidia/cu13/bin/x86_64"),
]
LINUX_PLACES = [
    ("CUDA_HOME", "x", "x/lib64"),
    ("CUDA_HOME", "x", "x/targets/aarch64-linux/lib"),
    ("CUDA_HOME", "x", "x/lib/x86_64-linux-gnu"),
    ("CONDA_PREFIX", "x", "x/lib"),
    ("PATH", "cuda-11.8/bin", "cuda-11.8/lib64"),
    (None, None, "site/nvidia/cublas/lib"),
]


def test_each_way_of_installing(lab):
    lab.zip_install()
    lab.cublas("library", 1)
    lab.fails_alone("import tensorrt")
    current = lab.root / "library"
    for variable, root, folder in WINDOWS_PLACES if lab.windows else LINUX_PLACES:
        (lab.root / "x/conda-meta").mkdir(parents=True, exist_ok=True)
        (lab.root / folder).parent.mkdir(parents=True, exist_ok=True)
        current = current.rename(lab.root / folder)
        # Wine sets some variables itself, so the program does.
        first = f"import os; os.environ[{variable!r}] = {lab.native(root)!r}" if variable else ""
        assert lab.loads("import tensorrt", first)("cublas:11") == [folder]
        current = current.rename(lab.root / "library")
        for top in ("x", "site/nvidia"):
            for path in sorted((lab.root / top).rglob("*"), reverse=True):
                path.rmdir()


def test_a_frozen_application(lab):
    lab.zip_install(folder="bundle", on_path=False)
    lab.cublas("bundle", 1)
    lab.fails_alone("import tensorrt")
    first = f"import sys; sys.frozen, sys._MEIPASS = True, {lab.native('bundle')!r}"
    assert lab.loads("import tensorrt", first)("cublas:11") == ["bundle"]


def test_the_zip_that_pip_took_the_wheel_from(lab):
    lab.zip_install(needs={}, folder="My TensorRT/lib", on_path=False)
    url = "file://" + ("/" if lab.windows else "") + lab.native("My%20TensorRT/python/tensorrt.whl").replace("\\", "/")
    lab.write("site/tensorrt-8.6.1.dist-info/direct_url.json", f'{{"url": "{url}"}}')
    lab.fails_alone("import tensorrt")
    assert lab.loads("import tensorrt")("nvinfer:8") == ["My TensorRT/lib"]


def test_a_whole_install_beats_files_copied_into_the_toolkit(lab):
    lab.zip_install(needs={}, folder="cuda/bin", resource=False)
    lab.zip_install(needs={}, on_path=False)
    lab.env["TENSORRT_ROOT"] = lab.native("trt")
    lab.fails_alone("import tensorrt; tensorrt.Builder()", "nullptr")
    assert lab.loads("import tensorrt; tensorrt.Builder()")("nvinfer:8") == ["trt/lib"]


@pytest.mark.parametrize("entry", ["", "."])
def test_nothing_loads_from_the_working_folder(lab, entry):
    lab.zip_install()
    lab.cublas("", 1)
    lab.cublas(f"nvidia/cublas/{lab.wheel_folder}", 1)
    lab.search_path.insert(0, entry)
    lab.explains("import tensorrt", lab.file_name("cublas:11"), "was not found")
    lab.cublas("cuda", 1)
    lab.search_path.append("cuda")
    assert lab.loads("import tensorrt")("cublas:11") == ["cuda"]


def test_the_cache_notices_a_changed_file_and_survives_damage(linux):
    linux.zip_install()
    linux.cublas("cuda", 1)
    linux.search_path.append("cuda")
    assert linux.loads("import tensorrt, sys; assert 'elftools' in sys.modules")("cublas:11")
    assert linux.loads("import tensorrt, sys; assert 'elftools' not in sys.modules")("cublas:11")
    for entry in (linux.root / "cache/libraries").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"cublasCreate", b"cublasCreatf", 1)[:-1] + b"]")
    assert linux.loads("import tensorrt")("cublas:11")

    path = linux.root / "cuda/libcublas.so.11"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"cublasCreate", b"cublasCreatf"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    linux.explains("import tensorrt", "lacks cublasCreate", doctor=False)


def test_a_cache_that_cannot_be_written(linux):
    linux.zip_install(needs={})
    linux.env["TRTSAFE_CACHE"] = str(linux.write("a file", "") / "below")
    assert linux.loads("import tensorrt")("nvinfer:8")


def test_exports_beyond_pefiles_default_cap(windows):
    windows.cublas("cuda", 1, extra=[f"cublasZ{number:05}" for number in range(8300)])
    windows.search_path.append("cuda")
    windows.zip_install(needs={"cublas:11": ["cublasZ08299"]})
    assert windows.loads("import tensorrt")("cublas:11")
