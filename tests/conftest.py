import os
import sys

import trtsafe
from trtsafe.builder.plan import in_subprocess, planner

import pytest
from hypothesis import settings

NO_GPU = "needs a GPU"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for anything but a missing GPU")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """With a GPU, all run in one process, as some tests need it to themselves."""
    if trtsafe.has_gpu():
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return min(os.cpu_count(), 8)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not trtsafe.has_gpu():
            item.add_marker(pytest.mark.skip(reason=NO_GPU))
        if item.get_closest_marker("gpu_if_any") and trtsafe.has_gpu():
            item.add_marker("gpu")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and NO_GPU not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TRTSAFE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_audits(monkeypatch):
    """They come by the clock, so counts of calls would depend on the machine's speed."""
    if "torch" in sys.modules:
        monkeypatch.setattr("trtsafe.pytorch.compiled.audits.LEAST_SECONDS", 1e9)


@pytest.fixture(autouse=True)
def no_child_builds(request, monkeypatch):
    """Starting TensorRT anew for each of hundreds of small models would take minutes."""
    if not request.node.get_closest_marker("child"):
        monkeypatch.setattr(in_subprocess, "make_plan", lambda *given: planner.make_plan(*given))
        if "torch" in sys.modules:
            monkeypatch.setitem(trtsafe.compile.__kwdefaults__, "background", False)
