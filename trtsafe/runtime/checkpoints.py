"""Finds the plans in a torch2trt checkpoint. It needs no torch, and runs none of the code that a pickle can name."""

from __future__ import annotations

import os
import pickle
import zipfile
from typing import IO, Any, Iterator

from ..errors import EngineError
from . import plans

_LEGACY_HEADERS = 3  # pickles before the content, in torch's format from before 1.6


class _Inert(dict):  # type: ignore[type-arg]
    """Stands for any object of a pickle. It keeps its items and attributes, and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def append(self, item: object) -> None:
        self[len(self)] = item

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def _as_bytes(content: object = b"", *encoding: object) -> bytes:
    """Stands for the calls by which a pickle spells bytes."""
    return content.encode("latin-1") if isinstance(content, str) else content if isinstance(content, bytes) else b""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _as_bytes if name in ("bytearray", "bytes", "encode") else _Inert

    def persistent_load(self, identity: object) -> type:
        """Leaves out a tensor's storage. The older format names the classes of modules this way too."""
        return _Inert


def plans_in(path: str) -> dict[str, bytes]:
    """Returns each plan by its submodule's name, which is "" for a lone `TRTModule`'s."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = _content(file)
    except Exception as error:  # zipfile and pickle fail in many ways
        raise EngineError(f"{path} cannot be read as a torch checkpoint. It is cut off or damaged: {error}") from error
    found = dict(_plans_under(content, "", set()))
    if not found:
        raise EngineError(f"{path} is a torch checkpoint without an engine. Save the state_dict of a TRTModule.")
    return found


def _content(file: IO[bytes]) -> object:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        first = _Unpickler(file).load()
        return [_Unpickler(file).load() for _ in range(_LEGACY_HEADERS)][-1] if isinstance(first, int) else first
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return _Unpickler(archive.open(names[0])).load() if names else None


def _plans_under(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, bytes]]:
    """Yields the plans at any depth, as programs save a `state_dict` within dicts of their own."""
    if isinstance(value, (bytes, bytearray)) and plans.is_plan(bytes(value[:4])):
        words = [word for word in name.split(".")[:-1] if word not in ("", "_modules", "runner")]
        yield ".".join(words) if name.endswith((".engine", ".plan")) else name.lstrip("."), bytes(value)
    elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _plans_under(item, f"{name}.{key}", seen)
