"""Combines a survey, its selection and its problems. That loads no library except the driver."""

from __future__ import annotations

import os
from typing import Any, Iterator

from .. import FLAVOURS
from . import binaries, checks
from .choose import Selection, choose
from .packages import ONNX_RUNTIME
from .problems import BUILDER, Problem, describe
from .survey import Survey


class Status:
    """What `trtsafe.status()` returns. Print it, or take `ok`, `problems` and `as_dict()`."""

    def __init__(self, survey: Survey, lead: str | None = None) -> None:
        self.survey = survey
        self.selection = choose(survey, lead)
        self.flavour: str | None = next(iter(survey.flavours), None)
        self._user = ONNX_RUNTIME if lead == ONNX_RUNTIME else self.flavour
        self.problems: list[Problem] = list(checks.problems_of(self.selection, self._user))
        self.drift: list[Problem] = []  # those among them that are only versions outside `[versions]`
        if survey.pins.versions and self._user and not self.blocking(self._user):
            self.drift = list(checks.drift(survey.pins, self.versions()))
            self.problems += self.drift
        binaries.save()

    @property
    def ok(self) -> bool:
        """Whether TensorRT is installed and nothing stands in its way, or torch's."""
        return bool(self._user) and not self.blocking(str(self._user), "torch", BUILDER)

    def blocking(self, *names: str) -> list[Problem]:
        return [problem for problem in self.problems if set(names) & set(problem.blocks)]

    def versions(self) -> dict[str, str | None]:
        """Returns the version of each package and library in use."""
        packages = self.survey.packages
        versions = {name: package.version for name, package in packages.items() if name not in FLAVOURS}
        core = self.flavour if self._user == self.flavour else "tensorrt"
        for key, family in (("tensorrt", core), ("cuda", "cuda"), ("cudnn", "cudnn"), ("cublas", "cublas")):
            copy = self.selection.in_use(family) if family else None
            if copy:
                versions[key] = self.survey.version(copy)
        if self.flavour and not versions.get("tensorrt"):
            versions["tensorrt"] = packages[self.flavour].version
        return versions

    def tensorrt_build(self) -> tuple[str | None, int | None]:
        """Returns the version of TensorRT's library, and its size, which tells the builds for each CUDA apart."""
        copy = self.selection.in_use(self.flavour) if self.flavour else None
        return self.versions().get("tensorrt"), os.path.getsize(copy.main_file) if copy else None

    def as_dict(self) -> dict[str, Any]:
        """Returns all of it, in plain values that JSON can hold."""
        survey, selection = self.survey, self.selection
        used = {name: selection.files(name) for name in survey.packages}
        chosen = [
            {
                "library": str(copy.group),
                "version": survey.version(copy),
                "folder": copy.folder,
                "files": [path for name, path in copy.files.items() if any(name in files for files in used.values())],
                "why": copy.origin,
                "for": [name for name, files in used.items() if files.keys() & copy.files.keys()],
            }
            for copy in selection.choice.values()
            if copy
        ]
        return {
            "ok": self.ok,
            "flavour": self.flavour,
            "packages": {
                name: {"version": package.version, "folder": package.folder}
                for name, package in survey.packages.items()
            },
            "versions": self.versions(),
            "pin_file": survey.pins.file,
            "pins": {kind: {"path": pin.path, "source": pin.source} for kind, pin in survey.pins.paths.items()},
            "chosen": [entry for entry in chosen if entry["files"]],
            "passed_over": [{"file": file, "why": why} for file, why in _passed_over(selection)],
            "problems": [problem._asdict() for problem in self.problems],
        }

    def __str__(self) -> str:
        from .report import render

        return render(self.as_dict())

    __repr__ = __str__


def _passed_over(selection: Selection) -> Iterator[tuple[str, str]]:
    """Yields each other copy of a chosen library, with the reason."""
    read = selection.survey.read
    for group, chosen in selection.choice.items():
        for copy in selection.survey.copies.get(group, ()):
            if chosen and os.path.normcase(copy.folder) == os.path.normcase(chosen.folder):
                continue
            flaws = (flaw for tried, flaw in selection.outcome.rejected if tried is copy)
            defects = (f"{path}: {read(path).defect}" for path in copy.files.values() if read(path).defect)
            reason = next(map(describe, flaws), None) or next(defects, None)
            outranked = f"{copy.origin}; the chosen copy is {chosen.origin}" if chosen else "not needed"
            yield copy.main_file, reason or outranked


def assess(survey: Survey) -> Status:
    """Judges the whole environment. Without TensorRT's bindings, ONNX Runtime's provider may be what uses it."""
    if not provider_is_wanted(survey):
        return Status(survey)
    provider = Status(survey, ONNX_RUNTIME)
    if not survey.flavours:
        return provider
    status = Status(survey)
    status.problems += [problem for problem in provider.blocking(ONNX_RUNTIME) if problem not in status.problems]
    return status


def provider_is_wanted(survey: Survey) -> bool:
    """Whether ONNX Runtime's TensorRT provider matters.

    Every GPU build has it, so that takes a TensorRT or a faulty pin.
    """
    has_tensorrt = any(group.family == "tensorrt" for group in survey.copies)
    return ONNX_RUNTIME in survey.packages and bool(has_tensorrt or survey.pin_fault)
