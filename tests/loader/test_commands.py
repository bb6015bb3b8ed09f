"""`trtsafe doctor` and `trtsafe run`."""

import json
import signal

import pytest

ARGUMENTS = ["a b", "$HOME", "%PATH%", 'say "hi"', "", "--help", "--", "模型", "x;y&z"]


def test_doctor_with_nothing_installed(lab):
    process = lab.trtsafe("doctor")
    assert process.returncode == 1
    assert "TensorRT is not installed" in process.stdout
    assert "Traceback" not in process.stdout + process.stderr


def test_doctors_snapshot(lab):
    lab.zip_install("8.2.5")
    lab.cublas("site/torch/lib", 1)
    lab.torch()
    lab.cublas("cuda", 2)
    lab.search_path.append("cuda")
    lab.write("site/tensorrt/__init__.py", (lab.site / "tensorrt/__init__.py").read_text() + "IExecutionContext = 0")
    lab.env["MY_TOKEN"] = "secret"
    process = lab.trtsafe("doctor", "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["ok"], report["problems"]) == (0, True, [])
    assert (report["versions"]["tensorrt"], report["versions"]["torch"]) == ("8.2.5", "2.0.1+cu118")
    assert ("cuBLAS 11", "torch's own") in [(entry["library"], entry["why"]) for entry in report["chosen"]]
    assert [entry["file"] for entry in report["passed_over"]] == [lab.native(f"cuda/{lab.file_name('cublas:11')}")]
    assert [step["result"] for step in report["trial"]][1:4] == ["ok", "ok", "skipped"]
    assert "secret" not in process.stdout
    assert lab.trtsafe("doctor", "--require-gpu").returncode == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [("import os; os.abort()", "died with status"), ("import time; time.sleep(99)", "no answer within 3")],
)
def test_doctor_outlives_a_crash_or_a_hang(linux, body, message):
    linux.write("site/tensorrt/__init__.py", body)
    process = linux.trtsafe("doctor", "--timeout", "3")
    assert process.returncode == 1
    assert f"failed    import TensorRT: {'the process ' * ('died' in message)}{message}" in process.stdout


@pytest.mark.parametrize("target", [["project/app.py"], ["-m", "app"]])
def test_run_passes_arguments_and_status_to_an_unchanged_program(lab, target):
    lab.zip_install(needs={}, on_path=False)
    code = "import json, sys, tensorrt; print(json.dumps([__name__, *sys.argv[1:]])); sys.exit(7)"
    lab.write("project/app.py", code), lab.write("app.py", code)
    lab.write("project/trtsafe.toml" if len(target) == 1 else "trtsafe.toml", f"tensorrt = '{lab.native('trt')}'")
    assert lab.python(*target).returncode == 1
    process = lab.trtsafe("run", *target, *ARGUMENTS)
    assert process.returncode == 7, process.stderr
    assert json.loads(process.stdout) == ["__main__", *ARGUMENTS]


def test_run_starts_a_native_program_from_the_pinned_install(lab):
    lab.tensorrt_libraries("trt/lib", needs={"cublas:11": ["cublasNew"]})
    lab.cublas("old", 1)
    lab.cublas("cuda/lib", 2, extra=["cublasNew"])
    main = "#include <stdio.h>\nint main(int n, char **words) { puts(words[1]); return 40 + createInferBuilder(); }"
    imports = {"nvinfer:8": ["createInferBuilder"], "nvinfer_plugin:8": ["initLibNvInferPlugins"]}
    program = lab.library("trt/bin", "trtexec.exe", (), imports, main, shared=False)
    lab.search_path.append("old")
    lab.env.update(TRTSAFE_TENSORRT=lab.native("trt"), CUDA_PATH=lab.native("cuda"))
    lab.fails_alone(f"import subprocess; assert subprocess.call([{lab.native(program)!r}, 'x']) == 41")
    process = lab.trtsafe("run", "trtexec.exe", "a $b")
    assert (process.returncode, process.stdout.strip()) == (41, "a $b"), process.stderr


def test_run_passes_signals_and_keeps_sitecustomize(linux):
    linux.write("site/sitecustomize.py", "print('theirs', flush=True)")
    linux.write("app.py", "import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    process = linux.trtsafe("run", "app.py")
    assert (process.returncode, process.stdout.count("theirs")) == (-signal.SIGTERM, 2)
    assert linux.trtsafe("run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert linux.trtsafe("run", "no-such-program").returncode == 127
