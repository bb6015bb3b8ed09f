"""Builds a plan in a subprocess, so that TensorRT's builder can neither crash this process nor keep memory in it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from ...runtime import driver, tensorrt
from ..config import BuildConfig
from ..onnx.source import Source
from ..subprocesses import Subprocess, Unavailable
from . import planner, progress


def make_plan(source: Source, request: planner.Request, device: driver.Device | None) -> bytes:
    """Does what `planner.make_plan` does. A crash of the builder is a `BuildError`."""
    require_no_callers_code(source, request.config)
    # The request has the calibration batches already, and the user's iterable may not pickle.
    sent = request._replace(config=replace(request.config, calibration=None, progress=False, device=None))
    with closing(Subprocess(device)) as child, progress.bar(source.label, request.config.progress):
        return child.call(_make_plan, source, sent, device and device.index)


def require_no_callers_code(source: Source, config: BuildConfig) -> None:
    """Raises `Unavailable` for a build that needs what only the calling process has."""
    if config.has_users_hook:
        raise Unavailable("hook= cannot run in a subprocess.")
    if not config.plugins and source.has_custom_operators():
        raise Unavailable("It has operators whose plugins are not named in plugins=.")


def _make_plan(source: Source, request: planner.Request, index: int | None) -> bytes:
    tensorrt.load_plugins(request.config.plugins)
    return planner.make_plan(source, request, None if index is None else driver.device(index))
