"""A status as data and as text, for `status()` and `doctor`."""

from __future__ import annotations

import os
from typing import Any, Iterator

from .choose import Selection
from .problems import Problem, describe, no_tensorrt
from .status import Status

_TITLES = {"tensorrt": "TensorRT", "cuda": "CUDA", "cudnn": "cuDNN", "cublas": "cuBLAS"}
_MOST_PASSED_OVER = 8


def as_dict(status: Status) -> dict[str, Any]:
    survey, selection = status.survey, status.selection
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
        "ok": status.ok,
        "flavour": status.flavour,
        "packages": {name: {"version": it.version, "folder": it.folder} for name, it in survey.packages.items()},
        "versions": status.versions(),
        "pin_file": survey.pins.file,
        "pins": {kind: {"path": pin.path, "source": pin.source} for kind, pin in survey.pins.paths.items()},
        "chosen": [entry for entry in chosen if entry["files"]],
        "passed_over": [{"file": file, "why": why} for file, why in _passed_over(selection)],
        "problems": [problem._asdict() for problem in status.problems],
    }


def _passed_over(selection: Selection) -> Iterator[tuple[str, str]]:
    """Each other copy of a chosen library, with the reason."""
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


def render(status: dict[str, Any]) -> str:
    versions = status["versions"]
    cells = [
        f"{_TITLES.get(key, key)} {versions[key] or '(version unknown)' if key in versions else '-'}"
        for key in (*_TITLES, "torch", "pycuda")
    ]
    lines = ["Versions  " + ", ".join(cells)]
    lines += [f"Package   {name} in {package['folder']}" for name, package in status["packages"].items()]
    lines += [f"Pin       {kind} = {pin['path']} ({pin['source']})" for kind, pin in status["pins"].items()]

    folders: dict[tuple[str, str], list[str]] = {}
    for entry in status["chosen"]:
        names = sorted(map(os.path.basename, entry["files"]), key=len)
        shown = names if len(names) <= 4 else [f"{names[0]} and its {len(names) - 1} parts"]
        folders.setdefault((entry["folder"], entry["why"]), []).extend(shown)
    for (folder, why), names in folders.items():
        lines += [f"Chosen    {folder} ({why})", f"            {', '.join(names)}"]
    passed_over = status["passed_over"]
    for entry in passed_over[:_MOST_PASSED_OVER]:
        lines += [f"Passed over {entry['file']}", f"            {entry['why']}"]
    if len(passed_over) > _MOST_PASSED_OVER:
        lines.append(f"Passed over {len(passed_over) - _MOST_PASSED_OVER} more; `trtsafe doctor --json` lists all")

    problems = [Problem(**problem) for problem in status["problems"]] + (
        [] if "tensorrt" in versions else [no_tensorrt()]
    )
    return "\n".join(lines + [f"\nProblem: {problem}" for problem in problems])
