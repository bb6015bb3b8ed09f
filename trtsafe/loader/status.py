"""A survey, its selection and its problems, joined. Making one loads no library but the driver."""

from __future__ import annotations

from typing import Any

from .. import FLAVOURS
from . import binaries, checks
from .choose import choose
from .packages import ONNX_RUNTIME
from .problems import BUILDER, Problem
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
        """The version of TensorRT's library, and the CUDA major version that it was built for."""
        copy = self.selection.in_use(self.flavour) if self.flavour else None
        cuda = copy and (self.survey.read(copy.main_file).cuda or self.survey.packages[str(self.flavour)].cuda)
        return self.versions().get("tensorrt"), cuda or None

    def as_dict(self) -> dict[str, Any]:
        from .report import as_dict

        return as_dict(self)

    def __str__(self) -> str:
        from .report import render

        return render(self.as_dict())

    __repr__ = __str__


def assess(survey: Survey) -> Status:
    """For the whole environment. Without TensorRT's bindings, ONNX Runtime's provider may be what uses it."""
    if not provider_is_wanted(survey):
        return Status(survey)
    provider = Status(survey, ONNX_RUNTIME)
    if not survey.flavours:
        return provider
    status = Status(survey)
    status.problems += [problem for problem in provider.blocking(ONNX_RUNTIME) if problem not in status.problems]
    return status


def provider_is_wanted(survey: Survey) -> bool:
    """Every GPU build of ONNX Runtime has the provider, so it takes some TensorRT, or a faulty pin, to matter."""
    has_tensorrt = any(group.family == "tensorrt" for group in survey.copies)
    return ONNX_RUNTIME in survey.packages and bool(has_tensorrt or survey.pin_fault)
