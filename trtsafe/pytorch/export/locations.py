"""Finds the line of the user's code that is running, and whether it only validates its input."""

from __future__ import annotations

import ast
import dis
import linecache
import os
import traceback
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from ... import trees
from ...optional import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, trees.__file__))


class Location(NamedTuple):
    """A line at which the user's code converts a tensor to a Python value."""

    line: str
    instruction: int
    is_guard: bool  # it is a condition under which there is only a `raise`


def users_location(frame: FrameType | None) -> Location | None:
    """Finds the innermost frame that is neither torch's nor ours. None within one of torch's own assertions."""
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name.startswith(("_assert", "_check")):
            return None
        frame = frame.f_back
    if frame is None:
        return None
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = "".join(linecache.getlines(file, frame.f_globals))
    is_guard = number in _guard_lines(source) if source else _raises_on(frame, number)
    return Location(_quoted(file, number), frame.f_lasti, is_guard)


def users_line(trace: TracebackType | None, within: CodeType) -> str | None:
    """Finds the innermost line that is neither torch's nor ours, in the part of a traceback `within` a function."""
    steps = dropwhile(lambda step: step[0].f_code is not within, traceback.walk_tb(trace))
    lines = [(frame.f_code.co_filename, number) for frame, number in steps]
    return next((_quoted(*line) for line in reversed(lines) if not line[0].startswith(_LIBRARIES)), None)


def _quoted(file: str, number: int) -> str:
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


@lru_cache(maxsize=16)
def _guard_lines(source: str) -> set[int]:
    """Finds the lines of each `assert`, and of each condition under which there is only a `raise`."""
    guards: set[int] = set()
    others: set[int] = set()
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _only_raises(node)):
                guards.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
            elif isinstance(node, (ast.Assign, ast.AugAssign, ast.Return, ast.NamedExpr)):
                others.add(node.lineno)
    return guards - others


def _only_raises(branch: ast.If) -> bool:
    leaves = (ast.Return, ast.Break, ast.Continue)
    return any(
        arm
        and isinstance(arm[-1], ast.Raise)
        and not any(isinstance(node, leaves) for step in arm for node in ast.walk(step))
        for arm in (branch.body, branch.orelse)
    )


def _raises_on(frame: FrameType, number: int) -> bool:
    """Whether a line has a `raise`, by its bytecode: for code that was typed at a prompt, and has no source."""
    line = None
    for step in dis.get_instructions(frame.f_code):
        line = getattr(step, "line_number", step.starts_line) or line
        if step.opname == "RAISE_VARARGS" and line == number:
            return True
    return False
