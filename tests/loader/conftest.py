import shutil

import pytest
import rigs
from lab import Lab


def _lab(tmp_path, windows):
    if windows and rigs.missing_for_windows():
        pytest.skip(f"needs {', '.join(rigs.missing_for_windows())}")
    if not windows and (rigs.ON_WINDOWS or not shutil.which("gcc")):
        pytest.skip("needs Linux and gcc")
    return Lab(tmp_path.resolve() / "lab", windows)


@pytest.fixture(params=["linux", pytest.param("windows", marks=pytest.mark.wine)])
def lab(request, tmp_path):
    return _lab(tmp_path, request.param == "windows")


@pytest.fixture
def linux(tmp_path):
    return _lab(tmp_path, False)


@pytest.fixture(params=[pytest.param("windows", marks=pytest.mark.wine)])
def windows(tmp_path):
    return _lab(tmp_path, True)
