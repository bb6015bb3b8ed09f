"""The on-disk index of a module's engines. With it, a restart finds an engine for a call without exporting."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, NamedTuple

from ....foreign import Module
from ....optional import torch
from ....runtime import cache, driver, signature
from ....runtime.engine import Engine
from ....runtime.signature import Signature
from ...state.guards import Guards
from ..calls import Call
from ..config import Config
from ..entries import EngineMetadata
from .code import Code
from .request import Built

_MOST_RECORDS = 32
_ADDRESS = re.compile(r" at 0x\w+")
_WITH_DATA = ("samples", "calibration", "hook", "plugins")  # options that hold more than their text shows


class Record(NamedTuple):
    """The index's entry for one engine."""

    call: str  # a digest of its call signature
    state: str  # a digest of the module's state, without the attributes that the engine writes
    signature: str  # the engine's, encoded
    plan_name: str
    engine: dict[str, Any]  # its pickled state, without the plan
    metadata: EngineMetadata

    def decoded(self) -> Signature:
        decoded = signature.embedded_in(self.signature.encode())
        assert decoded
        return decoded

    def load(self) -> Built | None:
        """Returns the engine, or None if its plan is no longer in the cache."""
        plan = cache.read(self.plan_name)
        if plan is None:
            return None
        engine, check = Engine.__new__(Engine), self.engine["check"]
        check = {**check, "kept_fp32": tuple(check["kept_fp32"]), "notes": tuple(check["notes"])}
        engine.__setstate__({**self.engine, "plan": plan, "check": check})
        return Built(engine, self.plan_name, self.metadata)


class Index:
    """The records for one module with its weights, code and options.

    Attributes:
        is_exact: Whether its key covers all that affects an export. If not, a record gives only the ranges to ask
            for. The module is then exported again, and its plan is found by its graph.
    """

    def __init__(self, module: Module, guards: Guards, config: Config, device: int) -> None:
        self._name, self.is_exact = "", False
        self.records: list[Record] = []
        if config.options.get("cache", True) and not config.options.get("hook"):
            options = sorted((name, value) for name, value in config.options.items() if name not in _WITH_DATA)
            options = [(name, value) for name, value in options if name != "progress"]
            terms = repr((config.name, options, config.fallback, config.examples is None, torch.__version__))
            code, state = Code(module), guards.description()
            has_data = any(config.options.get(name) for name in _WITH_DATA)
            self.is_exact = code.is_complete and not has_data and not _ADDRESS.search(state + terms)
            gpu = driver.device(device) if driver.has_gpu() else None
            self._name = cache.key(gpu, [code.digest, _digest(state + terms).encode()]) + ".index"
            self.records = self._read()

    def matching(self, guards: Guards, call: Call) -> list[Record]:
        """Lists the records for a call's signature in a state, with the latest first."""
        digest = _digest(repr(call.key[0])) if self.records else None
        found = [record for record in self.records[::-1] if record.call == digest]
        return [record for record in found if record.state == _digest_of_state(guards, record.metadata)]

    def add(self, guards: Guards, layout: object, built: Built) -> None:
        """Records an engine that is in the cache. This process does not look it up again."""
        if self._name and built.plan_name:
            engine = {name: value for name, value in built.engine.__getstate__().items() if name != "plan"}
            record = Record(
                call=_digest(repr(layout)),
                state=_digest_of_state(guards, built.metadata),
                signature=built.engine.signature.encode(),
                plan_name=built.plan_name,
                engine=engine,
                metadata=built.metadata,
            )
            others = [
                other for other in self._read() if (other.call, other.plan_name) != (record.call, record.plan_name)
            ]
            cache.write(self._name, json.dumps([*others, record][-_MOST_RECORDS:]).encode())

    def _read(self) -> list[Record]:
        return [
            Record._make([*fields, EngineMetadata(*metadata)])
            for *fields, metadata in json.loads(cache.read(self._name) or b"[]")
        ]


def _digest_of_state(guards: Guards, metadata: EngineMetadata) -> str:
    return _digest(guards.description([*metadata.writes, *metadata.output_attributes]))


def _digest(text: str) -> str:
    return hashlib.sha256(_ADDRESS.sub("", text).encode(errors="replace")).hexdigest()
