"""Facts about NVIDIA's libraries, as data."""

from __future__ import annotations

import sys
from functools import lru_cache

from .named_tuple import NamedTuple

WINDOWS = sys.platform == "win32"


class Family(NamedTuple):
    """One of NVIDIA's products, of any version."""

    title: str
    pin: str  # the pin that governs it
    stems: str  # its file names, without prefix, version or suffix
    symbols: tuple[str, ...] = ()  # how its exported names begin
    wheel: str = ""
    together: bool = False  # its files open each other by name, so all of them load


_TENSORRT_SYMBOLS = ("createInfer", "createNvOnnx", "getInferLib", "getNvOnnx", "initLibNvInfer", "getPluginRegistry")
FAMILIES = {
    "tensorrt": Family("TensorRT", "tensorrt", "nvinfer nvinfer_plugin nvonnxparser nvparsers", _TENSORRT_SYMBOLS),
    "tensorrt_rtx": Family("TensorRT-RTX", "tensorrt", "tensorrt_rtx tensorrt_onnxparser_rtx", _TENSORRT_SYMBOLS),
    "tensorrt_lean": Family("TensorRT lean", "tensorrt", "nvinfer_lean", _TENSORRT_SYMBOLS),
    "tensorrt_dispatch": Family("TensorRT dispatch", "tensorrt", "nvinfer_dispatch", _TENSORRT_SYMBOLS),
    "myelin": Family("TensorRT 7's Myelin", "tensorrt", "myelin"),
    "cudnn": Family("cuDNN", "cudnn", "cudnn", ("cudnn",), "nvidia-cudnn", together=True),
    "cublas": Family("cuBLAS", "cuda", "cublas cublaslt", ("cublas",), "nvidia-cublas", together=True),
    "cuda": Family("CUDA runtime", "cuda", "cudart", (), "nvidia-cuda-runtime"),
    "nvrtc": Family("NVRTC", "cuda", "nvrtc", ("nvrtc",), "nvidia-cuda-nvrtc"),
    "nvjitlink": Family("nvJitLink", "cuda", "nvjitlink", ("__nvJitLink", "nvJitLink"), "nvidia-nvjitlink"),
    "curand": Family("cuRAND", "cuda", "curand", ("curand",), "nvidia-curand"),
    "cufft": Family("cuFFT", "cuda", "cufft", ("cufft",), "nvidia-cufft"),
    "cusparse": Family("cuSPARSE", "cuda", "cusparse", (), "nvidia-cusparse"),
    "cusolver": Family("cuSOLVER", "cuda", "cusolver", ("cusolver",), "nvidia-cusolver"),
    "zlib": Family("zlib", "", "zlibwapi"),
}
# A cheap first test for the thousands of other files in a system folder.
NAME_STARTS = tuple(("" if WINDOWS else "lib") + start for start in ("cu", "nv", "tensorrt", "myelin", "zlibw"))

ZLIB = "zlibwapi.dll"  # cuDNN 8 opens it by name at the first convolution
ZLIB_BUILT_IN_SINCE = (8, 9, 4)  # these still hold its name
BUILDER_RESOURCE = "nvinfer_builder_resource"  # TensorRT opens it by name in `Builder()`
BUILDER_RESOURCE_SINCE = (8, 2)
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA major version
DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"

_FAMILY_OF = {stem: name for name, family in FAMILIES.items() for stem in family.stems.split()}


class Group(NamedTuple):
    """The files of one family and ABI version. They come from one folder; cuBLAS 11 and 12 live side by side."""

    family: str
    tag: str

    def __str__(self) -> str:
        return f"{FAMILIES[self.family].title} {self.tag}".strip()


def normal(name: str) -> str:
    """Returns a file name as the system's loader compares it."""
    return name.lower() if WINDOWS else name


@lru_cache(maxsize=4096)
def group_of(name: str) -> Group | None:
    """Tells a file's group by its name, without regular expressions: compiling them would slow every import."""
    if WINDOWS:  # cublasLt64_11.dll, nvrtc64_120_0.dll, nvinfer.dll
        base, _, suffix = name.lower().partition(".")
        stem = base.rstrip("0123456789_")
        width, _, tag = base[len(stem) :].partition("_")
        fits = suffix == "dll" and width in ("", "64")
    else:  # libcublasLt.so.11, libcudart.so.11.0
        base, _, tag = name.lower().partition(".so.")
        stem, (major, _, minor) = base[3:], tag.partition(".")
        fits = base[:3] == "lib" and major.isdigit() and minor in "0123456789" and len(minor) < 2
    is_cudnn_part = stem.startswith("cudnn_") and stem.replace("_", "").isalpha()
    family = "cudnn" if is_cudnn_part else _FAMILY_OF.get(stem)
    return Group(family, tag) if family and fits else None


def numbers(version: str | None) -> tuple[int, ...]:
    """Reads `10.16.1.post1` as (10, 16, 1), and an unknown version as ()."""
    text = version or ""
    return tuple(int(part) for part in text[: len(text) - len(text.lstrip("0123456789."))].split(".") if part)
