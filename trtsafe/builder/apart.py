"""Builds a plan in a child process, so that a crash of TensorRT's builder cannot end the user's."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ..errors import BuildError
from ..runtime import driver, tensorrt
from . import planner
from .onnx.source import Source

_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"


def make_plan(
    source: Source, request: planner.Request, device: driver.Device | None, use_cache: bool, show_progress: bool | None
) -> bytes:
    """Does what `planner.make_plan` does. However the child fails, that is a `BuildError`."""
    if getattr(sys, "frozen", False):
        raise BuildError("A frozen application has no Python to start.")
    with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
        file = Path(folder, "request")
        try:
            file.write_bytes(pickle.dumps((source, request, device and device.index, use_cache, show_progress)))
            subprocess.run([sys.executable, "-c", _CHILD, file, *sys.path], stdin=subprocess.DEVNULL, check=True)
            return file.with_name("plan").read_bytes()
        except Exception as error:
            raise BuildError(f"{source.label} could not be built in another process: {error}") from error


def _serve(path: str) -> None:
    """Runs in the child: reads the request, and writes the plan beside it."""
    source, request, index, *options = pickle.loads(Path(path).read_bytes())
    try:
        tensorrt.load_plugins(request.settings.plugins)
        plan = planner.make_plan(source, request, None if index is None else driver.device(index), *options)
    except (BuildError, KeyboardInterrupt):
        sys.exit(1)
    Path(path).with_name("plan").write_bytes(plan)
