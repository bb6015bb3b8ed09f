"""Finds where pip's records say one thing and the files another. Wheels that share a folder overwrite each other."""

from __future__ import annotations

import os
import re
from itertools import product
from typing import Iterator

from .catalog import numbers
from .folders import Distribution, distributions, listing, text_of
from .packages import ONNX_RUNTIME, Package
from .problems import Problem, pip
from .survey import Survey

_BINARY = re.compile(r"^(.*\.(?:so[.\d]*|dll)),[^,]*,(\d+)$", re.MULTILINE)


def contradictions(survey: Survey) -> Iterator[Problem]:
    """Yields all of them. None stops an import, so they are sought only for a report."""
    for flavour in survey.flavours:
        yield from _about_tensorrt(survey.packages[flavour])
    if "torch" in survey.packages:
        yield from overwritten_wheels(survey.packages["torch"])
    if ONNX_RUNTIME in survey.packages:
        yield from _two_onnx_runtimes(survey.packages[ONNX_RUNTIME])


def _two_onnx_runtimes(package: Package) -> Iterator[Problem]:
    """Yields a problem if the CPU's wheel has overwritten the GPU's, which leaves its providers there but unused."""
    site = os.path.dirname(package.folder)
    for gpu, cpu in product(distributions(site, "onnxruntime_gpu"), distributions(site, ONNX_RUNTIME)):
        if _overwritten_files(gpu, cpu):
            cause = f"{_title(cpu)} has overwritten {_title(gpu)}, so there is no CUDA or TensorRT provider."
            restore = pip(f"install --force-reinstall --no-deps {_project(gpu)}=={gpu.version}")
            yield Problem((), cause, f"{pip(f'uninstall {ONNX_RUNTIME}')}\n     and then: {restore}")


def _about_tensorrt(package: Package) -> Iterator[Problem]:
    """Yields a problem where pip lists another version than the one that loads, or a folder that is gone."""
    name, version = package.name, package.version
    fronts = distributions(os.path.dirname(package.folder), name) if version and package.genuine else []
    for front in (front for front in fronts if numbers(front.version)[:3] != numbers(version)[:3]):
        cause = f"pip lists {_title(front)}, but the {name} that loads is {version}."
        wheel = _project(front)
        fix = (
            f"To keep {version}: {pip(f'install --no-deps {wheel}=={version}')}\n"
            f"     For {front.version}, install its bindings and libraries at that version too."
        )
        yield Problem((), cause, fix)
    if fronts and package.module != name and not os.path.isdir(os.path.join(os.path.dirname(package.folder), name)):
        cause = f"pip lists {' and '.join(map(_title, fronts))}, but the folder is gone, so `import {name}` fails."
        wheel = _project(max(fronts, key=lambda front: front.cuda or 0))  # the others only depend on this one
        yield Problem((), cause, pip(f"install --force-reinstall --no-deps {wheel}=={version}"))


def overwritten_wheels(torch: Package) -> Iterator[Problem]:
    """NVIDIA's wheels that torch asks for, where one for another CUDA has put its own library in the same place."""
    site = os.path.dirname(torch.folder)
    metadata = "".join(text_of(os.path.join(record.folder, "METADATA")) for record in distributions(site, "torch"))
    required = set(re.findall(r"^Requires-Dist: (nvidia[-\w]+)", metadata, re.MULTILINE))
    names = {re.sub(r"_cu\d+$", "", entry.partition("-")[0]) for entry in listing(site) if entry.startswith("nvidia_")}
    for wheels in (distributions(site, name) for name in sorted(names)):
        for own in (wheel for wheel in wheels if wheels[1:] and _project(wheel) in required):
            for other in (wheel for wheel in wheels if wheel is not own):
                taken = _overwritten_files(own, other)
                if taken:
                    cause = f"{_title(other)} has overwritten {min(taken)}, which torch needs from {_title(own)}."
                    yield Problem((), cause, pip(f"install --force-reinstall --no-deps {_project(own)}=={own.version}"))


def _overwritten_files(own: Distribution, other: Distribution) -> set[str]:
    return _intact_files(other) & _sizes(own).keys() - _intact_files(own)


def _sizes(wheel: Distribution) -> dict[str, int]:
    """Returns the sizes of a wheel's libraries as it installed them, by path."""
    site, rows = os.path.dirname(wheel.folder), _BINARY.findall(text_of(os.path.join(wheel.folder, "RECORD")))
    return {os.path.normpath(os.path.join(site, path)): int(size) for path, size in rows}


def _intact_files(wheel: Distribution) -> set[str]:
    return {path for path, size in _sizes(wheel).items() if os.path.isfile(path) and os.path.getsize(path) == size}


def _project(wheel: Distribution) -> str:
    return os.path.basename(wheel.folder).partition("-")[0].replace("_", "-")


def _title(wheel: Distribution) -> str:
    return f"{_project(wheel)} {wheel.version}"
