"""Failures that say nothing about a model: a signal, a full disk, a lack of memory. Nothing is concluded from one."""

from __future__ import annotations

import errno
import re

from ..errors import BuildError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN)
# TensorRT and torch's C++ report these only as text.
_NO_MEMORY = re.compile(r"out ?of ?(gpu )?memory|bad_alloc|can(no|')t allocate memory|_alloc_failed", re.IGNORECASE)
_NO_DISK = re.compile(r"no space left on device|disk quota|file write failed|unexpected pos \d", re.IGNORECASE)


class TransientFailure(BuildError):
    """The same build may succeed later."""


class OutOfMemory(TransientFailure):
    """The build may succeed with more memory, on the GPU or the host."""


def as_transient(error: BaseException | None) -> TransientFailure | None:
    """Returns the transient failure that an error is, or that has caused it."""
    while error is not None:
        if isinstance(error, TransientFailure):
            return error
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            return OutOfMemory(f"There was not enough memory for the build. {error}".strip())
        if (isinstance(error, OSError) and error.errno in _FULL) or _NO_DISK.search(str(error)):
            return TransientFailure(f"The build could not write its files. {error}")
        error = error.__cause__
    return None


def raise_if_transient(error: BaseException) -> None:
    """Raises `TransientFailure` if the error is one. Call this before concluding anything from an error."""
    transient = as_transient(error)
    if transient is error:
        raise error
    if transient:
        raise transient from error
