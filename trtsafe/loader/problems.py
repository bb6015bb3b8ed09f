"""Describes each problem, and its fix."""

from __future__ import annotations

import os
import sys
from typing import Mapping, Sequence

from .. import FLAVOURS
from . import system
from .catalog import FAMILIES, WINDOWS, Group, group_of, numbers
from .discover import Copy
from .folders import text_of
from .library import CUT_OFF
from .named_tuple import NamedTuple
from .packages import Package
from .pins import Pins
from .resolve import Flaw

BUILDER = "builder"  # in `Problem.blocks`: importing works, building does not
# What a problem means for a program that imports TensorRT itself. Under any other import, none stops it.
PREDICTED = "predicted"  # the import is tried, as the prediction may be wrong
UNSOUND = "unsound"  # it is tried to learn how it fails, and refused even if it succeeds, as it would misbehave
FORBIDDEN = "forbidden"  # it is not tried: that would kill the process, or load what the user has ruled out
_MOST_LINES = 12


class Problem(NamedTuple):
    """Something that is wrong, with its fix."""

    blocks: tuple[str, ...]  # the packages that cannot be imported
    cause: str
    fix: str = ""
    verdict: str = PREDICTED

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}" if self.fix else self.cause


def pip(arguments: str) -> str:
    """Writes a command for this very Python: the `pip` on PATH is often another's."""
    if getattr(sys, "frozen", False):
        return f"pip {arguments}, and then build the application again"
    from shlex import quote
    from subprocess import list2cmdline

    python = list2cmdline([sys.executable]) if WINDOWS else quote(sys.executable)
    if "\nuv = " in text_of(os.path.join(sys.prefix, "pyvenv.cfg")):  # its environments have no pip
        return f"uv pip {arguments} --python {python}"
    return f"{python} -m pip {arguments}"


def wheel(package: Package, part: str) -> str:
    """Returns the requirement for a flavour's `libs` or `bindings`."""
    cuda = f"-cu{package.cuda}" if package.cuda else "" if numbers(package.version)[:1] in ((8,), (9,)) else "-cu12"
    return f"{package.name.replace('_', '-')}{cuda}-{part}" + (f"=={package.version}" if package.version else "")


def no_tensorrt() -> Problem:
    cause = "TensorRT is not installed for this Python."
    others = "With driver 580 or later, take tensorrt-cu13; for an RTX card, tensorrt-rtx."
    return Problem((), cause, f"{pip('install tensorrt-cu12')}\n     {others}")


def reinstall(package: Package, path: str) -> str:
    part = os.path.basename(os.path.dirname(path)).rpartition("_")[2]
    if package.name in FLAVOURS and part in ("libs", "bindings"):
        return pip(f"install --force-reinstall --no-deps {wheel(package, part)}")
    return f"Reinstall whatever brought {path}."


def describe(flaw: Flaw) -> str:
    """Describes a flaw in a sentence."""
    demand, copy = flaw.demand, flaw.copy
    if copy is None:
        return f"{flaw.name}, which {demand.by} needs, was not found"
    if flaw.kind == "absent":
        return f"{copy.folder} ({copy.origin}) has no {flaw.name}, which {demand.by} needs"
    file = f"{copy.files[flaw.name]} ({copy.origin})"
    if flaw.kind == "defect":
        return f"{file} cannot be loaded: {flaw.detail}"
    if flaw.kind == "version":
        return f"{file} is version {flaw.detail}, but the Python bindings are {demand.version}"
    return f"{file} lacks {flaw.detail}, which {demand.by} imports"


def conflict(
    package: Package, rejected: Sequence[tuple[Copy | None, Flaw]], copies: Mapping[Group, Sequence[Copy]], pins: Pins
) -> Problem:
    """Explains a search that found no working choice."""
    # The search ends each group by trying none at all; that says something only if the group has no copy.
    with_copies = {*copies, *(flaw.copy.group for _, flaw in rejected if flaw.copy)}
    flaws = [flaw for _, flaw in rejected if flaw.copy or group_of(flaw.name) not in with_copies]
    flaws = flaws or [rejected[-1][1]]
    # A copy that was meant to serve and is damaged says more than the others, which were only tried in its place.
    flaws.sort(key=lambda flaw: flaw.kind != "defect")
    lines = list(dict.fromkeys(map(describe, flaws)))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    flaw = min(flaws, key=lambda flaw: flaw.kind == "defect")
    group = group_of(flaw.name)
    assert group
    if not flaw.copy:
        others = [found[0] for other, found in copies.items() if other.family == group.family and other != group]
        lines += [f"{other.group} in {other.folder} is another major version, and cannot serve" for other in others]
    title = f"{package.name} {package.version or ''}".strip()
    cause = "\n  ".join([f"{title} cannot be loaded with the libraries on this machine:", *lines])
    verdicts = {_verdict(flaw, pins) for flaw in flaws}
    verdict = next(verdict for verdict in (FORBIDDEN, UNSOUND, PREDICTED) if verdict in verdicts)
    return Problem((package.name,), cause, _fix(package, flaw, group, pins, copies), verdict)


def _verdict(flaw: Flaw, pins: Pins) -> str:
    """Returns what a flaw means for TensorRT's own import."""
    group = group_of(flaw.name)
    assert group
    if FAMILIES[group.family].pin in pins.paths or system.working_folder_offers(flaw.name):
        return FORBIDDEN
    if not WINDOWS:
        return FORBIDDEN if flaw.detail == CUT_OFF else UNSOUND if flaw.kind == "version" else PREDICTED
    # The attempt hides PATH, so it would raise `OSError` where the plain import raises `ImportError`, or nothing.
    from_bindings = flaw.kind == "version" or (flaw.kind == "symbol" and flaw.demand.by.endswith(".pyd"))
    return FORBIDDEN if from_bindings or group.family == "zlib" else PREDICTED


def _fix(package: Package, flaw: Flaw, group: Group, pins: Pins, copies: Mapping[Group, Sequence[Copy]]) -> str:
    """Returns the fix for a flaw."""
    kind = FAMILIES[group.family].pin
    copy, pin = flaw.copy, pins.paths.get(kind)
    if copy and copy.loaded and any(other.folder != copy.folder for other in copies.get(group, ())):
        return f"Make `import trtsafe` the first line, and import {package.name} before whatever loads {flaw.name}."
    if pin:
        return f"{pin.source} pins {kind} to {pin.path}. Point it at an install of {group} that fits, or remove it."
    if group.family == "zlib":
        return "Put a 64-bit zlibwapi.dll in a folder on PATH, or install cuDNN 8.9.4 or later, which needs none."
    elsewhere = f"If it is installed, set TRTSAFE_{kind.upper()} to its folder."
    if kind == "tensorrt" and copy and flaw.kind == "defect":
        return reinstall(package, copy.files[flaw.name])
    if kind == "tensorrt":
        if package.name not in FLAVOURS:
            return f"Install the libraries of {group}, for the same CUDA as {package.name}.\n     {elsewhere}"
        command = pip(f"install {wheel(package, 'libs')}")
        return f"Install the libraries of TensorRT {package.version or group.tag}: {command}\n     {elsewhere}"
    action = {"symbol": "Install a newer", "defect": "Reinstall"}.get(flaw.kind, "Install")
    return f"{action} {group}{_wheel_command(package, flaw, group)}\n     {elsewhere}"


def _wheel_command(package: Package, flaw: Flaw, group: Group) -> str:
    """Ends a sentence that says to install a group, with where to get it."""
    major = group.tag[:2].strip(".")
    if group.family == "cudnn":
        if numbers(major) < (8,):
            return " from NVIDIA's cuDNN archive."
        # In torch's own environment pip would replace the cuDNN that torch needs.
        name = f'"nvidia-cudnn-cu{package.cuda or 12}=={major}.*"'
        return f" in a folder of its own, and pin that: {pip(f'install --no-deps --target cudnn{major} {name}')}"
    if group.family in ("cublas", "cuda", "nvrtc", "nvjitlink") and numbers(major) >= (11,):
        name = FAMILIES[group.family].wheel + (f"-cu{major}" if numbers(major) < (13,) else "")
        upgrade = "--upgrade " if flaw.kind == "symbol" else ""
        return f", with the CUDA {major} toolkit or with: {pip(f'install {upgrade}{name}')}"
    return ", which comes with the CUDA toolkit."
