"""`configure()`, the environment, `trtsafe.toml`, and `trtsafe pin`."""

import os

import pytest


def installs(lab, *names):
    for name in names:
        lab.zip_install(needs={}, folder=f"{name}/lib", on_path=False)


def test_configure_beats_the_environment_which_beats_the_file(lab):
    installs(lab, "path", "file", "variable", "call")
    lab.search_path.append("path/lib")
    assert lab.loads("import tensorrt")("nvinfer:8") == ["path/lib"]
    lab.write("trtsafe.toml", 'tensorrt = "file"')
    assert lab.loads("import tensorrt")("nvinfer:8") == ["file/lib"]
    lab.env["TRTSAFE_TENSORRT"] = f' "{lab.native("variable/lib")}" '
    assert lab.loads("import tensorrt")("nvinfer:8") == ["variable/lib"]
    assert lab.loads("trtsafe.configure(tensorrt='call/'); import tensorrt")("nvinfer:8") == ["call/lib"]


def test_a_link_and_a_home_folder(linux):
    installs(linux, "张 伟/TensorRT-8.6")
    (linux.root / "张 伟/current").symlink_to("TensorRT-8.6")
    linux.env.update(HOME=linux.native("张 伟"), TRTSAFE_TENSORRT="~/current")
    assert linux.loads("import tensorrt")("nvinfer:8") == ["张 伟/TensorRT-8.6/lib"]


def test_a_file_from_notepad(lab):
    installs(lab, "模型 é")
    text = f"# mine\r\ntensorrt = '{lab.native('模型 é')}'\r\n"
    (lab.root / "trtsafe.toml").write_bytes(text.encode("utf-8-sig"))
    assert lab.loads("import tensorrt")("nvinfer:8") == ["模型 é/lib"]
    (lab.root / "trtsafe.toml").write_bytes(text.encode("utf-16"))
    lab.explains("import tensorrt", "trtsafe.toml is not UTF-8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('tensort = "trt"', "Did you mean `tensorrt`?"),
        ('[versions]\ncudn = ">=8"', "Did you mean `cudnn`?"),
        ("tensorrt = 8", "must be text"),
        ('tensorrt = ""', "empty path"),
        ('tensorrt = "gone"', "does not exist"),
        ('tensorrt = "trtsafe.toml"', "is not a folder"),
        ('cudnn = "trt"', "holds no cuDNN"),
        ('tensorrt = "C:\\Users\\me"', "single quotes"),
        ('tensorrt = "C:\\tools\\nvidia"', "single quotes"),
        ('[versions]\ntensorrt = "8.6"', "no version specifier"),
        ('[versions]\ntensorrt = ""', "no version specifier"),
        ('[versions]\ntensorrt = ">=10"', 'asks for tensorrt ">=10", but tensorrt is 8.6.1'),
    ],
)
def test_a_faulty_file_is_an_error_although_path_would_work(linux, text, message):
    linux.zip_install(needs={})
    linux.write("trtsafe.toml", text)
    linux.explains("import tensorrt", message, "trtsafe.toml")


def test_a_pin_never_falls_back(lab):
    lab.zip_install()
    lab.cublas("site/torch/lib", 2)
    lab.torch({"cublasLt:11": ["cublasLt_inner2"]})
    lab.cublas("cuda12/bin", 1, major=12)
    lab.cublas("older/bin", 1)
    lab.zip_install("10.3.0", {}, "trt10/lib", on_path=False)
    lab.tensorrt_package("8.6.1", ["cublas:11"])
    for variable, folder, message in [
        ("TRTSAFE_CUDA", "cuda12", "holds cuBLAS 12. tensorrt needs cuBLAS 11"),
        ("TRTSAFE_CUDA", "older", "lacks cublasLt_inner2"),
        ("TRTSAFE_TENSORRT", "trt10", "holds TensorRT 10"),
    ]:
        lab.env = {variable: lab.native(folder)}
        lab.explains("import tensorrt", variable, message, doctor=False)
        assert lab.python("-c", "import trtsafe, torch").returncode == 0


def test_a_pin_beats_torchs_copy_unless_that_is_loaded(linux):
    linux.zip_install()
    linux.cublas("site/torch/lib", 1)
    linux.torch()
    linux.cublas("cuda/lib64", 2)
    code = "trtsafe.configure(cuda='cuda'); import tensorrt, torch"
    assert linux.loads(code)("cublas:11") == ["cuda/lib64"]
    linux.explains(code, "pins cuda", "is already loaded", first="import torch", doctor=False)
    linux.explains("import torch; trtsafe.configure(cuda='cuda')", "too late", doctor=False)


def test_versions_choose_among_copies(linux):
    linux.zip_install()
    for level in (1, 2):
        linux.cublas(f"cuda{level}", level)
        linux.search_path.append(f"cuda{level}")
    linux.write("trtsafe.toml", '[versions]\ncublas = ">=11.2"')
    assert linux.loads("import tensorrt")("cublas:11") == ["cuda2"]


def test_the_file_is_found_from_the_script_up_to_its_projects_root(linux):
    installs(linux, "outer", "inner", "path")
    linux.search_path.append("path/lib")
    linux.write("trtsafe.toml", 'tensorrt = "outer"')
    linux.write("project/pyproject.toml", "")
    assert linux.loads("import tensorrt", script="project/src/app.py")("nvinfer:8") == ["path/lib"]
    linux.write("project/trtsafe.toml", 'tensorrt = "../inner"')
    assert linux.loads("import tensorrt", script="project/src/app.py")("nvinfer:8") == ["inner/lib"]


def test_a_file_that_another_user_owns(linux):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    installs(linux, "trt")
    os.chown(linux.write("trtsafe.toml", 'tensorrt = "trt"'), 4321, 4321)
    linux.explains("import tensorrt", "belongs to another user")


def test_children_get_the_same_libraries(lab):
    installs(lab, "path", "pinned")
    lab.search_path.append("path/lib")
    code = """
        import multiprocessing, os, subprocess, sys
        def where():
            import tensorrt
            from trtsafe.loader import system
            return [path for path in system.loaded_files() if "nvinfer." in path]
        if __name__ != "__main__":
            print = lambda *_: None
        else:
            trtsafe.configure(tensorrt="pinned")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(where) == where() != []
            unaware = "import tensorrt, os; print(os.environ.get('LD_LIBRARY_PATH') or os.environ['PATH'])"
            search = subprocess.check_output([sys.executable, "-S", "-c", unaware], text=True)
            assert search.index("pinned") < search.index("path" + os.sep + "lib")
    """
    assert lab.loads(code, script="app.py")("nvinfer:8") == ["pinned/lib"]


def test_pin_keeps_what_the_user_wrote_and_doctor_then_sees_drift(lab):
    lab.zip_install()
    lab.cublas("cuda/bin", 1)
    lab.search_path.append("cuda/bin")
    mine = '# Ask before upgrading.\n\n[versions]\ntensorrt = ">=8,<9"  # plugins\n'
    file = lab.write("trtsafe.toml", mine)
    assert lab.trtsafe("pin").returncode == 0
    written = file.read_text()
    assert all(line in written for line in [*mine.splitlines(), 'tensorrt = "trt/lib"', 'cublas = "==11.1.0'])
    lab.search_path.clear()
    assert lab.loads("import tensorrt")("cublas:11") == ["cuda/bin"]
    assert (lab.trtsafe("pin").returncode, file.read_text()) == (0, written)

    for path in (lab.root / "cuda/bin").iterdir():
        path.unlink()
    lab.cublas("cuda/bin", 2)
    lab.explains("import tensorrt", "Drift", "cublas is 11.2.0")
    assert lab.trtsafe("pin").returncode == 0
    assert file.read_text() == written.replace("==11.1.0", "==11.2.0")


def test_pin_refuses_a_broken_install_or_a_range_that_does_not_hold(linux):
    linux.zip_install()
    assert "no working set" in linux.trtsafe("pin").stderr
    assert not (linux.root / "trtsafe.toml").exists()
    linux.zip_install(needs={})
    file = linux.write("trtsafe.toml", '[versions]\ntensorrt = ">=10"')
    assert "Edit that line" in linux.trtsafe("pin").stderr
    assert file.read_text() == '[versions]\ntensorrt = ">=10"'
