"""Silences warnings on one thread. `warnings.catch_warnings` swaps filters that all threads share."""

from __future__ import annotations

import threading
import warnings
from contextlib import contextmanager, suppress
from typing import Iterator


class _OnThread:
    """Replaces a warning filter's message pattern, and matches only on one thread."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.log: list[str] = []

    def match(self, message: str) -> bool:
        if self.thread == threading.get_ident():
            self.log.append(message)
        return self.thread == threading.get_ident()


@contextmanager
def no_warnings(category: type[Warning] = Warning) -> Iterator[list[str]]:
    """A context that silences this thread's warnings. It yields a list, which collects their messages."""
    condition = _OnThread()
    entry = ("ignore", condition, category, None, 0)
    warnings.filters.insert(0, entry)  # type: ignore[attr-defined]
    warnings._filters_mutated()  # type: ignore[attr-defined]  # or one that was shown before would not come again
    try:
        yield condition.log
    finally:
        condition.thread = None  # another thread may have copied the filters meanwhile
        with suppress(ValueError):
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
