"""Builds a plan in a subprocess, so that TensorRT's builder can neither crash this process nor keep memory in it."""

from __future__ import annotations

from contextlib import closing

from ..runtime import driver, tensorrt
from . import planner, progress
from .onnx.source import Source
from .settings import Settings
from .subprocesses import Subprocess, Unavailable


def make_plan(
    source: Source, request: planner.Request, device: driver.Device | None, use_cache: bool, show_progress: bool | None
) -> bytes:
    """Does what `planner.make_plan` does. A crash of the builder is a `BuildError`."""
    require_no_callers_code(source, request.settings)
    with closing(Subprocess(device)) as child, progress.bar(source.label, show_progress):
        return child.call(_make_plan, source, request, device and device.index, use_cache)


def require_no_callers_code(source: Source, settings: Settings) -> None:
    """Raises `Unavailable` for a build that needs what only the calling process has."""
    if settings.has_users_hook:
        raise Unavailable("hook= runs only in the program itself.")
    if not settings.plugins and source.has_custom_operators():
        raise Unavailable("It has operators whose plugins are not named in plugins=.")


def _make_plan(source: Source, request: planner.Request, index: int | None, use_cache: bool) -> bytes:
    tensorrt.load_plugins(request.settings.plugins)
    return planner.make_plan(source, request, None if index is None else driver.device(index), use_cache, False)
