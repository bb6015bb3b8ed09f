"""What `import trtsafe` and planning cost, each in a new process: the median of several, in milliseconds.

It uses the test suite's rigs, so the Windows rows need Wine, mingw-w64 and micromamba, or Windows itself.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests/loader")]

import rigs  # noqa: E402
from lab import Lab  # noqa: E402
from test_real_libraries import link_tree, real_cublas  # noqa: E402

# torch imports these whatever we do, so they add nothing to a program that uses it.
SHARED = "import contextlib, ctypes, json, re, typing, warnings, pathlib, tempfile"
PROGRAM = """
import os, sys, time
{before}
def peak():
    if sys.platform == "linux":
        return int([line for line in open("/proc/self/status") if "VmHWM" in line][0].split()[1]) / 1024
    import ctypes
    counters = (ctypes.c_size_t * 9)(72)
    ctypes.windll.kernel32.K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, 72)
    return counters[1] / 2**20
memory, start = peak(), time.perf_counter()
import trtsafe
imported = time.perf_counter()
plan = trtsafe.status()
planned = time.perf_counter()
assert plan.ok, plan
print([(imported - start) * 1e3, (planned - imported) * 1e3, peak() - memory])
"""


def row(title, run, cache, before=SHARED, cold=False):
    samples = []
    for _ in range(6 if cold else 12):
        if cold:
            shutil.rmtree(cache, ignore_errors=True)
        process = run(PROGRAM.format(before=before))
        assert process.returncode == 0, process.stderr
        samples.append(json.loads(process.stdout))
    medians = (round(statistics.median(column), 1) for column in zip(*samples[1:]))
    print(title, json.dumps(dict(zip(("import", "choice", "MiB"), medians))), flush=True)


def this_environment(folder):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(folder), "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}
    for name in ("PYTHONDONTWRITEBYTECODE", "TRTSAFE_CACHE"):
        env.pop(name, None)

    def run(code):
        return subprocess.run([sys.executable, "-c", code], env=env, cwd=folder, capture_output=True, text=True)

    row("Linux, cold", run, folder / "trtsafe", cold=True)
    row("Linux, warm", run, None)
    row("Linux, warm, nothing imported before", run, None, before="")
    for count in (125, 250, 500):
        env["LD_LIBRARY_PATH"] = ":".join(map(str, filler(folder, count)))
        row(f"Linux, warm, {count} folders on LD_LIBRARY_PATH", run, None)


def windows(folder):
    lab = Lab(folder / "lab", windows=True)
    link_tree(rigs.wheels("windows-torch"), lab.site)
    link_tree(real_cublas("11.11"), lab.site / "torch/lib")
    link_tree(real_cublas("11.10"), lab.root / "cuda/bin")
    lab.search_path.append("cuda/bin")
    lab.zip_install(needs={"cublas:11": ["cublasCreate_v2"]})

    def run(code):
        return lab.python("-c", code)

    row("Windows, cold", run, lab.root / "cache", cold=True)
    row("Windows, warm", run, None)
    for count in (125, 250, 500):
        lab.search_path[2:] = filler(folder, count)
        row(f"Windows, warm, {count} folders on PATH", run, None)


def filler(folder, count):
    places = [folder / str(number) for number in range(count)]
    for place in places:
        place.mkdir(exist_ok=True)
        for number in range(20):
            (place / f"other{number}.dll").touch()
    return places


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.platform == "linux":
            this_environment(Path(scratch))
        if not rigs.missing_for_windows():
            windows(Path(scratch))
