"""What `import trtsafe` does, and does not do, to imports."""

import pytest
from support import output_of, python


def announce(lab, *names):
    for name in names:
        lab.write(f"site/{name}/__init__.py", f"print({name!r})")


def shown(lab, code):
    process = lab.python("-W", "error", "-c", code)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def test_it_imports_nothing_else(linux):
    code = "import os, sys; before = set(sys.modules); import trtsafe; print(*sorted(set(sys.modules) - before))"
    assert shown(linux, code) == ["__future__", "trtsafe", "trtsafe.errors", "trtsafe.hook"]


@pytest.mark.parametrize("flavour", ["tensorrt", "tensorrt_rtx", "tensorrt_lean", "tensorrt_dispatch"])
def test_any_flavour_comes_before_torch(linux, flavour):
    announce(linux, "torch", flavour)
    linux.write("site/torch/nn.py", "")
    assert shown(linux, "import trtsafe, torch.nn") == [flavour, "torch"]


def test_the_flavour_that_the_program_imported_is_the_only_one(linux):
    announce(linux, "torch", "tensorrt", "tensorrt_lean")
    assert shown(linux, "import trtsafe, tensorrt_lean, torch") == ["tensorrt_lean", "torch"]


def test_without_tensorrt_torch_is_untouched(linux):
    announce(linux, "torch")
    linux.write("trtsafe.toml", "broken")
    assert shown(linux, "import trtsafe, os; before = dict(os.environ); import torch; assert before == os.environ") == [
        "torch"
    ]


def test_a_tensorrt_that_fails_by_itself_costs_torch_one_warning(linux):
    announce(linux, "torch")
    linux.write("site/tensorrt/__init__.py", "raise RuntimeError('broken')")
    process = linux.python("-c", "import trtsafe, torch, tensorrt")
    assert (process.stdout, process.stderr.count("RuntimeWarning: trtsafe")) == ("torch\n", 1)
    assert "LoadError: tensorrt failed to import: broken" in process.stderr


def test_it_can_be_disabled(linux):
    announce(linux, "torch", "tensorrt")
    linux.env["TRTSAFE_DISABLE"] = "1"
    assert shown(linux, "import trtsafe, torch") == ["torch"]


def test_probing_and_status_load_nothing(linux):
    announce(linux, "torch", "tensorrt")
    code = "import trtsafe, importlib.util; print(bool(importlib.util.find_spec('torch')), trtsafe.status().flavour)"
    assert shown(linux, code) == ["True", "tensorrt"]


def test_the_real_loader_is_left_on_the_module(linux):
    announce(linux, "torch", "tensorrt")
    code = "import trtsafe, torch, pkgutil\n"
    code += "print(type(torch.__spec__.loader).__name__, len(pkgutil.get_data('torch', '__init__.py')))"
    assert shown(linux, code)[2:] == ["SourceFileLoader", "14"]


def test_a_tensorrt_that_imports_torch_runs_its_body_once(linux):
    announce(linux, "torch")
    linux.write("site/tensorrt/__init__.py", "import torch")
    assert shown(linux, "import trtsafe, torch, tensorrt; assert tensorrt.torch is torch") == ["torch"]


def test_an_editable_install_is_found(linux):
    announce(linux, "torch")
    path = linux.write("elsewhere/tensorrt/__init__.py", "print('editable')")
    code = f"""
import trtsafe, sys, importlib.util
class Finder:
    def find_spec(name, path, target=None):
        return importlib.util.spec_from_file_location(name, {str(path)!r}) if name == "tensorrt" else None
sys.meta_path.append(Finder)
import torch
"""
    assert shown(linux, code) == ["editable", "torch"]


def test_threads_that_import_at_once(linux):
    linux.zip_install(needs={})
    linux.torch({})
    code = """
        from concurrent.futures import ThreadPoolExecutor
        list(ThreadPoolExecutor(8).map(__import__, ["torch", "tensorrt"] * 4))
    """
    assert linux.loads(code)("nvinfer:8") == ["trt/lib"]


def test_activate_serves_ctypes(linux):
    linux.zip_install(needs={}, on_path=False)
    code = "trtsafe.configure(tensorrt='trt'); trtsafe.activate(); import ctypes; ctypes.CDLL('libnvinfer.so.8')"
    assert linux.loads(code)("nvinfer:8") == ["trt/lib"]


def test_the_installed_tensorrt_and_torch():
    pytest.importorskip("torch")
    code = "import trtsafe, torch, sys; plan = trtsafe.status(); print(plan.ok, plan.flavour in sys.modules)"
    assert output_of(python("-c", code)) == "True True\n"
