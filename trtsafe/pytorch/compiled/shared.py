"""The one lock for all state that compiled modules share between threads.

Writers hold it, and readers do not. It is never held while a model's code or a build runs.
"""

from __future__ import annotations

from typing import TypeVar

from ... import forks

Key = TypeVar("Key")
Value = TypeVar("Value")
MOST_KEYS = 8192
lock = forks.lock


def remember(table: dict[Key, Value], key: Key, value: Value, most: int = MOST_KEYS) -> Value:
    """Adds an entry to a dict, and evicts the oldest if the dict is full. Returns `value`."""
    with lock:
        if len(table) >= most and key not in table:
            del table[next(iter(table))]
        table[key] = value
    return value
