"""A plan as text, for `status()` and `doctor`."""

from __future__ import annotations

import os
from typing import Any

from .problems import Problem

_TITLES = {"tensorrt": "TensorRT", "cuda": "CUDA", "cudnn": "cuDNN", "cublas": "cuBLAS"}
_MOST_PASSED_OVER = 8
NO_TENSORRT = Problem(
    (),
    "TensorRT is not installed for this Python.",
    "pip install tensorrt-cu12 (tensorrt-cu13 with driver 580 or later), or for an RTX card: pip install tensorrt-rtx",
)


def render(plan: dict[str, Any]) -> str:
    versions = plan["versions"]
    cells = [
        f"{_TITLES.get(key, key)} {versions[key] or '(version unknown)' if key in versions else '-'}"
        for key in (*_TITLES, "torch", "pycuda")
    ]
    lines = ["Versions  " + ", ".join(cells)]
    lines += [f"Package   {name} in {package['folder']}" for name, package in plan["packages"].items()]
    lines += [f"Pin       {kind} = {pin['path']} ({pin['source']})" for kind, pin in plan["pins"].items()]

    folders: dict[tuple[str, str], list[str]] = {}
    for entry in plan["chosen"]:
        names = sorted(map(os.path.basename, entry["files"]), key=len)
        shown = names if len(names) <= 4 else [f"{names[0]} and its {len(names) - 1} parts"]
        folders.setdefault((entry["folder"], entry["why"]), []).extend(shown)
    for (folder, why), names in folders.items():
        lines += [f"Chosen    {folder} ({why})", f"            {', '.join(names)}"]
    passed_over = plan["passed_over"]
    for entry in passed_over[:_MOST_PASSED_OVER]:
        lines += [f"Passed over {entry['file']}", f"            {entry['why']}"]
    if len(passed_over) > _MOST_PASSED_OVER:
        lines.append(f"Passed over {len(passed_over) - _MOST_PASSED_OVER} more; `trtsafe doctor --json` lists all")

    problems = [Problem(**problem) for problem in plan["problems"]] + ([] if plan["flavour"] else [NO_TENSORRT])
    return "\n".join(lines + [f"\nProblem: {problem}" for problem in problems])
