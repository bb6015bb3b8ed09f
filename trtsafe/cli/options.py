"""Options that several commands share."""

from __future__ import annotations

import argparse
import re
from typing import Any

from ..errors import InputError


def add_plugins_and_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plugin", action="append", default=[], metavar="LIBRARY", help="a plugin library; repeatable")
    parser.add_argument("--device", type=int, default=0, help="the GPU's number")


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_plugins_and_device(parser)
    parser.add_argument("--allow-host-code", action="store_true", help="load a plan that embeds host code")
    parser.add_argument("--engine", metavar="NAME", help="of a checkpoint's several engines, take only this one")


def loading(options: argparse.Namespace) -> dict[str, Any]:
    return {"device": options.device, "plugins": options.plugin, "allow_host_code": options.allow_host_code}


def plans_in(file: str, options: argparse.Namespace) -> dict[str, bytes]:
    """Reads a plan file, or each plan in a torch2trt checkpoint. Returns them by their display names."""
    from ..runtime import checkpoints, plans

    data = plans.read(file)
    if not plans.is_checkpoint(data):
        return {file: data}
    found = checkpoints.plans_in(file)
    if options.engine is not None:
        if options.engine not in found:
            raise InputError(f"{file} has no engine {options.engine!r}. It has {', '.join(map(repr, found))}.")
        found = {options.engine: found[options.engine]}
    return {f"{file}:{name}" if name else file: plan for name, plan in found.items()}


def named_shapes(text: str) -> tuple[str, list[tuple[int, ...]]]:
    """Reads `x=1x3x224x224`, or several shapes joined by commas. trtexec's `x:1x3x224x224` works too."""
    match = re.fullmatch(r"(.+)[=:](\d+(?:[x,]\d+)*)", text.strip(), re.IGNORECASE)
    shapes = [tuple(map(int, shape.split("x"))) for shape in match[2].lower().split(",")] if match else []
    if not match or len(shapes) not in (1, 3):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=1x3x224x224, or NAME=MIN,OPT,MAX")
    return match[1], shapes


_PYTHON_AND_FLAG = (
    (r"shapes=\{'(.+?)': \(min, opt, max\)\}", r"--shape \1=MIN,OPT,MAX"),
    (r'precision="(\w+)"', r"--precision \1"),
    (r"\bcheck=False", "--no-check"),
    (r"\ballow_host_code=True", "--allow-host-code"),
    (r"\bplugins=(\[\.\.\.\])?", "--plugin"),
    (r"\bshapes=", "--shape"),
    (r"\bkeep_fp32(=|(?=[: ]))", "--keep-fp32"),
    (r"\bversion_compatible\b", "--version-compatible"),
    (r"\bwarm_up\b", "--warm-up"),
    (r"\b(calibration|precision|tolerance|workspace|device)=(?=[ .,])", r"--\1"),
    (r"\b(tolerance|workspace|device)=", r"--\1 "),
    (r"trtsafe\.build\(\)", "`trtsafe build`"),
    (r"trtsafe\.load\(\)", "`trtsafe inspect`"),
)


def in_flags(message: str) -> str:
    """Rewrites an error message with command-line flags in place of Python's keywords."""
    for python, flag in _PYTHON_AND_FLAG:
        message = re.sub(python, flag, message)
    return message
