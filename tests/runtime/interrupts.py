"""Raises KeyboardInterrupt at each step of the runner in turn, and keeps the traceback, as a notebook does."""

import itertools
import os
import sys
import threading
from inspect import CO_GENERATOR

import trtsafe

_RUNNER = os.path.join(os.path.dirname(trtsafe.__file__), "runtime")


def answers(work, seconds=20):
    """Whether `work` ends on another thread."""
    done = []
    thread = threading.Thread(target=lambda: done.append(work()), daemon=True)
    thread.start()
    thread.join(seconds)
    return bool(done)


def at_each_step(work, stride=1):
    """Yields the interrupt after each run of `work` that it has ended, until one gets through.

    A step is where Python looks for signals: as a function begins, and after one of C's has returned.
    """
    for step in itertools.count(0, stride):
        left = itertools.count(step, -1)

        def profile(frame, event, _, left=left):
            file = frame.f_code.co_filename
            is_ours = file.startswith(_RUNNER) or file.endswith("contextlib.py")
            is_step = event == "c_return" or (event == "call" and not frame.f_code.co_flags & CO_GENERATOR)
            if is_ours and is_step and not _swallows(frame) and not next(left):
                raise KeyboardInterrupt

        sys.setprofile(profile)
        try:
            return work()
        except KeyboardInterrupt as error:
            kept = error
        finally:
            sys.setprofile(None)
        yield kept


def _swallows(frame):
    """Whether it is within a finalizer, from which Python lets no interrupt out."""
    return frame is not None and (frame.f_code.co_name == "__del__" or _swallows(frame.f_back))
