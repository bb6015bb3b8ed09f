"""Lays out installs from small compiled libraries, and runs programs in them, on Linux or on Windows."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import rigs
from support import SOURCE

SHOW_LOADED = """
from trtsafe.loader import system
import json
print(json.dumps(system.loaded_files()))
"""

# These load their libraries in the way that the real packages do.
_TENSORRT = """
import ctypes, os, sys
{libs}
if sys.platform == "win32" and not _libs_wheel_imported:
    for name in {from_path!r}:
        found = list(filter(os.path.isfile, (os.path.join(it, name) for it in os.environ["PATH"].split(";"))))
        if not found:
            raise FileNotFoundError("Could not find: " + name)
        ctypes.CDLL(found[0])
_core = ctypes.CDLL(os.path.join(os.path.dirname(__file__), {extension!r}))
__version__ = "{version}"

class Builder:
    def __init__(self):
        if not _core.start_builder():
            raise TypeError("factory function returned nullptr")
"""
_LIBS = """
import ctypes, glob, os, sys
here = os.path.dirname(__file__)
for wheel in [{wheels}]:
    for path in sorted(glob.glob(os.path.join(here, wheel, "*.[sd][ol]*"))):
        try:
            ctypes.CDLL(path)
        except OSError:
            pass
"""
_TORCH = """
import ctypes, glob, os, sys
lib = os.path.join(os.path.dirname(__file__), "lib")
if sys.platform == "win32":
    os.add_dll_directory(lib)
    for path in sorted(glob.glob(os.path.join(lib, "*.dll"))):
        ctypes.CDLL(path)
name = "torch_cuda.dll" if sys.platform == "win32" else "libtorch_cuda.so"
ctypes.CDLL(os.path.join(lib, name), ctypes.RTLD_GLOBAL).uses()  # Wine misses a symbol only when it is called
"""
_ONNX_RUNTIME = """
import ctypes, os
__version__ = '1.20.0'
def session():
    ctypes.CDLL(os.path.join(os.path.dirname(__file__), "capi", {name!r}), winmode=8).uses()
"""


class Lab:
    """Libraries are named as `cublasLt:11`, which becomes cublasLt64_11.dll or libcublasLt.so.11."""

    def __init__(self, root, windows):
        self.root, self.windows = root, windows
        self.site = root / "site"
        self.site.mkdir(parents=True)
        self.extra_sites = []
        self.search_path = []
        self.env = {}
        self.home = None  # of another Python for Windows
        self.beside = [] if windows else ["-Wl,-rpath,$ORIGIN"]

    def file_name(self, name):
        stem, _, major = name.partition(":")
        if "." in stem:
            return stem
        if not self.windows:
            return f"lib{stem}.so{major and '.' + major}"
        if stem.startswith("nv"):
            return f"{stem}_{major}.dll" if int(major) >= 10 else f"{stem}.dll"
        return f"{stem}{major and '64_' + major}.dll"

    def native(self, path):
        path = self.root / path
        return rigs.windows_path(path) if self.windows else str(path)

    def write(self, path, text):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), "utf-8")
        return path

    def library(self, folder, name, exports=(), imports=(), code="", flags=(), version=None, shared=True):
        """`imports` maps libraries to the symbols that are taken from them."""
        imports = {self.file_name(key): symbols for key, symbols in dict(imports).items()}
        target, work = self.root / folder / self.file_name(name), self.root / ".work"
        target.parent.mkdir(parents=True, exist_ok=True)
        used = [symbol for symbols in imports.values() for symbol in symbols]
        source = "".join(f"int {symbol}(void);\n" for symbol in used)
        source += f"int uses(void) {{ return 0{''.join(f' + {symbol}()' for symbol in used)}; }}\n"
        source += "".join(f"int {symbol}(void) {{ return 0; }}\n" for symbol in exports) + code
        inputs = [self.write(".work/main.c", source)]
        for file, symbols in imports.items():
            if self.windows:
                listing = self.write(".work/stub.def", f'LIBRARY "{file}"\nEXPORTS\n' + "\n".join(symbols))
                inputs.append(work / f"{file}.a")
                _run(rigs.mingw("dlltool"), "-d", listing, "-l", inputs[-1], cwd=work)
            else:
                stub = self.write(".work/stub.c", "".join(f"int {symbol}(void) {{ return 0; }}" for symbol in symbols))
                inputs.append(work / file)
                _run("gcc", "-shared", "-fPIC", stub, f"-Wl,-soname,{file}", "-o", inputs[-1])
        if self.windows and version:
            script = self.write(
                ".work/version.rc", f"1 VERSIONINFO\nFILEVERSION {version.replace('.', ',')}\nBEGIN\nEND\n"
            )
            inputs.append(work / "version.o")
            _run(rigs.mingw("windres"), script, "-o", inputs[-1])
        compiler = [rigs.mingw("gcc")]
        if not self.windows:
            compiler = ["gcc", "-fPIC", f"-Wl,--no-as-needed,--enable-new-dtags,-soname,{target.name}"]
        real = (
            target.with_name(f"{target.name.rpartition('.')[0]}.{version}") if version and not self.windows else target
        )
        _run(*compiler, *(["-shared"] if shared else []), *inputs, *flags, "-o", real)
        if real != target:
            target.symlink_to(real.name)
        return target

    def cublas(self, folder, level, major=11, extra=()):
        """Each level adds a symbol to cuBLASLt that cuBLAS imports, as 11.11 did to 11.10."""
        inner = [f"cublasLt_inner{number}" for number in range(level + 1)]
        version = f"{major}.{level}.0"
        self.library(folder, f"cublasLt:{major}", inner, version=version)
        imports = {f"cublasLt:{major}": inner}
        self.library(folder, f"cublas:{major}", ["cublasCreate", *extra], imports, flags=self.beside, version=version)

    def cudnn(self, folder, level, major=8, code="", patch=0):
        inner = [f"cudnn_inner{number}" for number in range(level + 1)]
        version = f"{major}.{level}.{patch}"
        self.library(folder, f"cudnn:{major}", ["cudnnCreate"], version=version)
        self.library(folder, f"cudnn_base:{major}", inner)
        self.library(folder, f"cudnn_cnn:{major}", (), {f"cudnn_base:{major}": inner}, code, self.beside, version)

    def tensorrt_libraries(self, folder, version="8.6.1", needs=(), resource=True, runpath=True):
        major = version.split(".")[0]
        if self.windows:
            name = f"nvinfer_builder_resource{'_' + major if int(major) >= 10 else ''}.dll"
            opens = f'#include <windows.h>\nint createInferBuilder(void) {{ return !!LoadLibraryA("{name}"); }}'
        else:
            name = f"libnvinfer_builder_resource.so.{version}"
            opens = f'#include <dlfcn.h>\nint createInferBuilder(void) {{ return !!dlopen("{name}", RTLD_NOW); }}'
        flags = self.beside if runpath else []
        self.library(folder, f"nvinfer:{major}", [f"tensorrt_version_{version.replace('.', '_')}"], (), opens, flags)
        imports = {f"nvinfer:{major}": ["createInferBuilder"], **dict(needs)}
        self.library(folder, f"nvinfer_plugin:{major}", ["initLibNvInferPlugins"], imports, flags=flags)
        if resource:
            flags = [] if self.windows else ["-Wl,-soname,do_not_link_against_nvinfer_builder_resource"]
            self.library(folder if resource is True else resource, name, flags=flags)

    def tensorrt_package(self, version="8.6.1", from_path=(), libs_wheel=None, also_imports=()):
        """`libs_wheel` lists the `nvidia` wheels that pip's `tensorrt_libs` loads before its own files."""
        major, extension = version.split(".")[0], "tensorrt.pyd" if self.windows else "tensorrt.so"
        imports = {f"nvinfer:{major}": ["createInferBuilder"], f"nvinfer_plugin:{major}": ["initLibNvInferPlugins"]}
        imports[f"nvinfer:{major}"] += also_imports
        package = "site/tensorrt" if libs_wheel is None else "site/tensorrt_bindings"
        self.library(package, extension, (), imports, "int start_builder(void) { return createInferBuilder(); }")
        names = [self.file_name(name) for name in (f"nvinfer:{major}", *from_path, f"nvinfer_plugin:{major}")]
        libs = "_libs_wheel_imported = " + ("False" if libs_wheel is None else "__import__('tensorrt_libs')")
        self.write(
            f"{package}/__init__.py", _TENSORRT.format(libs=libs, from_path=names, extension=extension, version=version)
        )
        if libs_wheel is not None:
            wheels = "".join(f'os.path.join("..", "nvidia", "{name}", "{self.wheel_folder}"), ' for name in libs_wheel)
            self.write("site/tensorrt_libs/__init__.py", _LIBS.format(wheels=wheels + '"."'))
            self.write("site/tensorrt/__init__.py", "from tensorrt_bindings import Builder, __version__")

    @property
    def wheel_folder(self):
        return "bin" if self.windows else "lib"

    def zip_install(self, version="8.6.1", needs=None, folder="trt/lib", on_path=True, **options):
        needs = {"cublas:11": ["cublasCreate"]} if needs is None else needs
        self.tensorrt_libraries(folder, version, needs, **options)
        self.tensorrt_package(version, [*needs, *(["cublasLt:11"] if "cublas:11" in needs else [])])
        self.search_path += [folder] if on_path else []

    def torch(self, needs=None, version="2.0.1+cu118"):
        """Put its own libraries in `site/torch/lib`."""
        needs = {"cublas:11": ["cublasCreate"]} if needs is None else needs
        self.library("site/torch/lib", "torch_cuda", (), needs, flags=self.beside)
        self.write("site/torch/__init__.py", _TORCH)
        self.write("site/torch/version.py", f"__version__ = '{version}'")

    def driver_without_a_gpu(self, rtx_site):
        """For Windows: it has all that TensorRT-RTX imports, and each function says that there is no device."""
        import pefile

        image = pefile.PE(rtx_site / "tensorrt_rtx_libs/tensorrt_rtx_1_7.dll", fast_load=True)
        image.parse_data_directories([1])
        imports = next(entry.imports for entry in image.DIRECTORY_ENTRY_IMPORT if entry.dll == b"nvcuda.dll")
        names = {"cuInit", "cuGetErrorString", *(symbol.name.decode() for symbol in imports)}
        return self.library("driver", "nvcuda.dll", code="".join(f"int {name}() {{ return 100; }}" for name in names))

    def onnxruntime(self, needs, body=""):
        """`onnxruntime.session()` opens the TensorRT provider, as a real session does."""
        name = "onnxruntime_providers_tensorrt.dll" if self.windows else "libonnxruntime_providers_tensorrt.so"
        self.library("site/onnxruntime/capi", name, (), needs)
        self.write("site/onnxruntime/__init__.py", _ONNX_RUNTIME.format(name=name) + body)

    def python(self, *arguments, cwd=""):
        """Sees only this install, trtsafe and what trtsafe needs."""
        env = {name: value for name, value in os.environ.items() if name.upper() in _KEPT_VARIABLES}
        env.update({"TRTSAFE_CACHE": self.native("cache"), "PYTHONPYCACHEPREFIX": self.native(rigs.HOME / "bytecode")})
        support = rigs.wheels("windows-support") if self.windows else self._support()
        sites = map(self.native, (self.site, *self.extra_sites, support, SOURCE))
        env = {**env, "PYTHONPATH": (";" if self.windows else ":").join(sites), **self.env}
        search = [entry if entry in ("", ".") else self.native(entry) for entry in self.search_path]
        if self.windows:
            return rigs.windows_python(arguments, env, self.root / cwd, search, self.home)
        env.update({"LD_LIBRARY_PATH": ":".join(search)} if search else {})
        # A virtual environment's Python would bring its own packages along.
        command = [os.path.realpath(sys.executable), *([] if "run" in arguments else ["-S"]), *arguments]
        return subprocess.run(command, env=env, cwd=self.root / cwd, capture_output=True, text=True, timeout=120)

    def _support(self):
        folder = self.root / ".support"
        if not folder.exists():
            folder.mkdir()
            for name in ("elftools", "packaging", "tomli", "tomlkit", "numpy", "filelock", "cloudpickle"):
                spec = importlib.util.find_spec(name)
                for path in Path(spec.origin).parent.parent.glob(f"*{name}*") if spec else ():
                    (folder / path.name).symlink_to(path)
            for path in Path(importlib.util.find_spec("numpy").origin).parent.parent.glob("*__mypyc*"):
                (folder / path.name).symlink_to(path)
        return folder

    def trtsafe(self, *arguments, **options):
        return self.python("-m", "trtsafe", *arguments, **options)

    def fails_alone(self, code, *signs):
        """Every repair starts here: the same install, without trtsafe."""
        process = self.python("-c", code)
        assert process.returncode != 0, "there is nothing to repair"
        assert any(sign in process.stderr for sign in signs or ["Traceback"]), f"failed otherwise: {process.stderr}"

    def loads(self, code, first="", script=None):
        """Runs the code under trtsafe, silently. Returns each CUDA library's folders, relative and in load order."""
        code = f"{first}\nimport trtsafe\n{textwrap.dedent(code)}\n{SHOW_LOADED}"
        process = self.python(*([self.native(self.write(script, code))] if script else ["-c", code]))
        assert (process.returncode, process.stderr.strip()) == (0, ""), process.stderr
        folders = {}
        for path in json.loads(process.stdout.splitlines()[-1]):
            folder, _, name = path.replace(self.native(""), "").replace("\\", "/").strip("/").rpartition("/")
            folders.setdefault(name.lower(), []).append(folder)
        return lambda name: folders.get(self.file_name(name).lower(), [])

    def explains(self, code, *parts, first="", doctor=True):
        """The program gets a LoadError with all these parts, and `doctor` finds the same."""
        process = self.python("-c", f"{first}\nimport trtsafe\n{code}")
        assert process.returncode == 1, process.stderr
        texts = [process.stderr.rpartition("trtsafe.errors.LoadError")[2]]
        assert "LoadError" in process.stderr, process.stderr
        if doctor:
            report = self.trtsafe("doctor")
            assert report.returncode == 1, report.stdout + report.stderr
            texts.append(report.stdout)
        for text in texts:
            assert all(part.lower() in text.lower() for part in parts), text
        return texts[0]


_KEPT_VARIABLES = ("HOME", "PATH", "SYSTEMROOT", "TEMP", "TMP", "USERPROFILE")


def _run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)
