"""Holds a builder's subprocess just before TensorRT's builder, so that a test can act during a build."""

import os
import time
from pathlib import Path

from trtsafe.builder.plan import planner

from support import in_subprocesses


def until(condition, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Gate:
    """Both processes see it in a folder."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def install(self, patch=setattr):
        in_subprocesses(f"import gate; gate.Gate({str(self._folder)!r}).hold_builds()", patch)
        return self

    def hold_builds(self):
        real = planner.make_plan

        def make_plan(*arguments):
            (self._folder / f"{os.getpid()}.waiting").touch()
            until((self._folder / "open").exists)
            return real(*arguments)

        planner.make_plan = make_plan

    def reached(self):
        """Waits until a build has come here, and returns its process's id."""
        path = until(lambda: next(self._folder.glob("*.waiting"), None))
        path.unlink()
        return int(path.stem)

    def open(self):
        (self._folder / "open").touch()
