"""A status as text, for `status()` and `doctor`."""

from __future__ import annotations

import os
from typing import Any

from .problems import Problem, no_tensorrt

_TITLES = {"tensorrt": "TensorRT", "cuda": "CUDA", "cudnn": "cuDNN", "cublas": "cuBLAS"}
_MOST_PASSED_OVER = 8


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

    problems = [Problem(**problem) for problem in status["problems"]]
    if "tensorrt" not in versions:
        problems.append(no_tensorrt())
    return "\n".join(lines + [f"\nProblem: {problem}" for problem in problems])
