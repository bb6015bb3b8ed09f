import os
import subprocess
import sys

from support import ROOT, output_of


def test_the_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, ROOT]
    output_of(subprocess.run(pip, capture_output=True, text=True))
    (tmp_path / "app.py").write_text("import sys; print(sys.modules['trtsafe'].__file__)")
    run = [sys.executable, "-m", "trtsafe", "run", "-m", "app"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    shown = output_of(subprocess.run(run, cwd=tmp_path, env=env, capture_output=True, text=True))
    assert shown.strip() == str(tmp_path / "trtsafe/__init__.py")
    assert (tmp_path / "trtsafe/py.typed").exists()
    assert (tmp_path / "trtsafe/cli/startup/sitecustomize.py").exists()


def test_no_extra_installs_over_onnxruntime_gpu_and_each_system_gets_its_own_reader():
    text = (ROOT / "pyproject.toml").read_text().partition("[project.scripts]")[0]
    assert "onnxruntime" not in text
    assert all(f"; sys_platform == '{system}'" in text for system in ("linux", "win32"))
