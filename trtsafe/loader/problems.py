"""Says what is wrong, and the one thing to do."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from .. import FLAVOURS
from .catalog import FAMILIES, Group, group_of, numbers
from .discover import Copy
from .packages import Package, install_command
from .pins import Pins
from .resolve import Flaw

BUILDER = "builder"  # in `Problem.blocks`: importing works, building does not
_MOST_LINES = 12


class Problem(NamedTuple):
    blocks: tuple[str, ...]  # the packages that cannot be imported
    cause: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}" if self.fix else self.cause


def describe(flaw: Flaw) -> str:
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
    return Problem((package.name,), cause, _fix(package, flaw, group, pins, copies))


def _fix(package: Package, flaw: Flaw, group: Group, pins: Pins, copies: Mapping[Group, Sequence[Copy]]) -> str:
    kind = FAMILIES[group.family].pin
    copy, pin = flaw.copy, pins.paths.get(kind)
    if copy and copy.loaded and any(other.folder != copy.folder for other in copies.get(group, ())):
        return f"Make `import trtsafe` the first line, and import {package.name} before whatever loads {flaw.name}."
    if pin:
        return f"{pin.source} pins {kind} to {pin.path}. Point it at an install of {group} that fits, or remove it."
    if group.family == "zlib":
        return "Put a 64-bit zlibwapi.dll in a folder on PATH, or install cuDNN 8.9.4 or later, which needs none."
    elsewhere = f"If it is installed, set TRTSAFE_{kind.upper()} to its folder."
    if kind == "tensorrt":
        wanted = f"the libraries of TensorRT {package.version or group.tag}"
        command = f": {install_command(package, 'libs')}" if package.name in FLAVOURS else ""
        return f"Install {wanted}{command}\n     {elsewhere}"
    action = {"symbol": "Install a newer", "defect": "Reinstall"}.get(flaw.kind, "Install")
    return f"{action} {group}{_wheel_command(package, flaw, group)}\n     {elsewhere}"


def _wheel_command(package: Package, flaw: Flaw, group: Group) -> str:
    major = group.tag[:2].strip(".")
    if group.family == "cudnn":
        if numbers(major) < (8,):
            return " from NVIDIA's cuDNN archive."
        # In torch's own environment pip would replace the cuDNN that torch needs.
        wheel = f'"nvidia-cudnn-cu{package.cuda or 12}=={major}.*"'
        return f" in a folder of its own, and pin that: pip install --no-deps --target cudnn{major} {wheel}"
    if group.family in ("cublas", "cuda", "nvrtc", "nvjitlink") and numbers(major) >= (11,):
        wheel = FAMILIES[group.family].wheel + (f"-cu{major}" if numbers(major) < (13,) else "")
        upgrade = "--upgrade " if flaw.kind == "symbol" else ""
        return f", with the CUDA {major} toolkit or with: pip install {upgrade}{wheel}"
    return ", which comes with the CUDA toolkit."
