"""Builds a plan in a child process, so that TensorRT's builder can neither crash the user's nor keep memory in it."""

from __future__ import annotations

import logging
import pickle
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from ..errors import BuildError
from ..runtime import cache, driver, tensorrt
from ..storage import write_atomically
from . import networks, planner, progress
from .onnx.source import Source

_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"


class Unavailable(BuildError):
    """No child can take this build."""


def make_plan(
    source: Source, request: planner.Request, device: driver.Device | None, use_cache: bool, show_progress: bool | None
) -> bytes:
    """Does what `planner.make_plan` does. A crash of the builder is a `BuildError`."""
    settings = request.settings
    has_registered_plugins = source.has_custom_operators() and not settings.plugins
    has_python = Path(sys.executable or "").name.lower().startswith("python")  # unlike a frozen or embedding program
    if settings.has_users_hook or has_registered_plugins or not has_python:
        raise Unavailable()
    with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder, progress.bar(source.label, show_progress):
        order, answer = Path(folder, "order"), Path(folder, "answer")
        try:
            order.write_bytes(
                pickle.dumps((source, request, device and device.index, use_cache, cache.key(device, [])))
            )
            command = [sys.executable, "-c", _CHILD, folder, *sys.path]
            child = subprocess.run(command, input="", capture_output=True, errors="replace")
        except OSError as error:
            raise Unavailable() from error
        logging.getLogger("trtsafe").debug("The builder of %s says: %s", source.label, child.stderr)
        if order.exists():
            raise Unavailable()
        if not answer.exists():
            ending = f"with the status {child.returncode}. {child.stderr[-300:]}"
            raise BuildError(f"{tensorrt.title()}'s builder has crashed on {source.label}, {ending}".rstrip())
        plan = pickle.loads(answer.read_bytes())
    if isinstance(plan, BuildError):
        raise plan
    return plan


def _serve(folder: str) -> None:
    """Runs in the child. It takes the order only if it has the parent's TensorRT, and can use the same GPU."""
    order = Path(folder, "order")
    source, request, index, use_cache, machine = pickle.loads(order.read_bytes())
    device = None if index is None else driver.device(index)
    if cache.key(device, []) != machine:
        return
    tensorrt.load_plugins(request.settings.plugins)
    with device or nullcontext():
        networks.create_builder()
    order.unlink()
    answer: bytes | BuildError
    try:
        answer = planner.make_plan(source, request, device, use_cache, show_progress=False)
    except BuildError as error:
        answer = error
    write_atomically(str(Path(folder, "answer")), pickle.dumps(answer), durable=False)
