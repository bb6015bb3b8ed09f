"""Show which libraries load and why, then try them on a tiny engine."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from typing import Any

from .. import __version__
from ..loader.activation import status
from ..loader.checks import driver_cuda_version
from ..loader.folders import identity
from ..loader.report import render

MARK = "trtsafe-trial "
STEPS = ("find a GPU", "import TensorRT", "import torch", "build an engine", "run it", "check the result")
_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CONDA_PREFIX", "CUDA_HOME", "CUDA_VISIBLE_DEVICES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a snapshot for bug reports")
    parser.add_argument("--require-gpu", action="store_true", help="fail unless the engine ran on a GPU")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for the trial (default: 120)")


def main(options: argparse.Namespace) -> int:
    found = status().as_dict()
    cuda = ".".join(map(str, driver_cuda_version() or ())) or None
    if not options.json:
        print(f"trtsafe {__version__}, Python {platform.python_version()}, {platform.platform()}")
        print(f"Driver    {f'runs CUDA up to {cuda}' if cuda else 'none found'}\n{render(found)}\n", flush=True)
    trial = _trial(options.timeout)
    # What the trial really loaded overrides the prediction.
    chosen = {identity(file) for entry in found["chosen"] for file in entry["files"]}
    loaded = list(dict.fromkeys(file for step in trial for file in step.pop("loaded", ())))
    results = {step["step"]: step["result"] for step in trial}
    ok = found["ok"] and not found["problems"] and "failed" not in results.values()
    ok = ok and (results[STEPS[-1]] == "ok" or not options.require_gpu)
    if options.json:
        variables = (name for name in os.environ if name in _VARIABLES or name.startswith(("TRTSAFE_", "CUDA_PATH")))
        snapshot = {
            "trtsafe": __version__,
            "python": {"version": platform.python_version(), "executable": sys.executable},
            "system": platform.platform(),
            "driver_cuda": cuda,
            "environment": {name: os.environ[name] for name in sorted(variables)},
        }
        print(json.dumps({**snapshot, **found, "loaded": loaded, "trial": trial, "ok": ok}, indent=2))
    else:
        for file in (file for file in loaded if identity(file) not in chosen):
            print(f"Loaded    {file}, though not chosen")
        known = [problem["cause"] for problem in found["problems"]]
        for step in trial:
            detail = "see the problem above" if any(cause in step["detail"] for cause in known) else step["detail"]
            print(f"{step['result']:<9} {step['step']}{f': {detail}' if detail else ''}")
    return 0 if ok else 1


def _trial(timeout: float) -> list[dict[str, Any]]:
    """Runs the trial in a child process, because a wrong library crashes or hangs the one that loads it."""
    # The child gets our own path, so that it sees exactly the packages that the status describes.
    code = "import sys; sys.path[:] = sys.argv[1:]; from trtsafe.cli.trial import main; main()"
    with tempfile.TemporaryFile() as log:  # not a pipe, which a stuck grandchild would hold open
        try:
            command = [sys.executable, "-c", code, *sys.path]
            ending = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=timeout)
            death = f"the process died with status {ending.returncode}" if ending.returncode else None
        except subprocess.TimeoutExpired:
            death = f"no answer within {timeout:g} s"
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    steps = [json.loads(line[len(MARK) :]) for line in lines if line.startswith(MARK)]
    if death or len(steps) < len(STEPS):
        output = [line for line in lines if line.strip() and not line.startswith(MARK)][-5:]
        detail = "\n  ".join([death or "the process ended early", *output])
        steps.append({"step": (*STEPS, "exit")[len(steps)], "result": "failed", "detail": detail})
    return steps + [{"step": step, "result": "skipped", "detail": "not reached"} for step in STEPS[len(steps) :]]
