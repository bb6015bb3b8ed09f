"""Plan files: reading them, and saying why one does not load."""

from __future__ import annotations

import json
import os
import struct
from typing import Any

from ..errors import EngineError
from ..foreign import ICudaEngine, Runtime
from . import driver, tensorrt

# From TensorRT 8.6 on: magic, 12 bytes that we skip, the plan's size, and the version that built it.
_HEADER = struct.Struct("<4s12xQ4B")
_RTX_MAGIC, _OLD_MAGIC = b"vtrt", b"ptrt"


def read(path: str | os.PathLike[str]) -> bytes:
    """Reads a plan file. Of any other file, it reads only enough to say what that is."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            start = file.read(4096)
            if not is_plan(start) and start[4:5] != b"{":  # do not read gigabytes only to refuse them
                return start
            file.seek(0)
            return file.read()
    except OSError as error:
        raise EngineError(f"{os.fspath(path)} cannot be read: {error.strerror}.") from error


def unwrap(data: bytes, label: str) -> tuple[bytes, dict[str, Any]]:
    """Returns the plan, and the metadata that ultralytics puts in front of it."""
    metadata = {}
    if not is_plan(data) and data[4:5] == b"{":
        end = 4 + int.from_bytes(data[:4], "little")
        try:
            metadata, data = json.loads(data[4:end]), data[end:]
        except ValueError as error:
            raise EngineError(f"{label} is not a TensorRT plan, or it is cut off within its metadata.") from error
    if not is_plan(data):
        raise EngineError(f"{label} is not a TensorRT plan: {what_it_is(data)}")
    size = _HEADER.unpack_from(data)[1] if built_by(data) else _HEADER.size
    if len(data) < size:
        raise EngineError(f"{label} is cut off: it has {len(data)} bytes, and should have {size} or more.")
    return data, metadata


def header(metadata: dict[str, Any]) -> bytes:
    text = json.dumps(metadata).encode()
    return len(text).to_bytes(4, "little") + text if metadata else b""


def is_plan(data: bytes) -> bool:
    return data[1:4] == b"trt"


def is_checkpoint(start: bytes) -> bool:
    """Whether a file begins as a zip file or a pickle does, and not with ultralytics' metadata."""
    return (
        start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")) and start[2:5] != b"\0\0{"
    )


def what_it_is(start: bytes) -> str:
    """Tells what a file is, by its first bytes."""
    if not start:
        return "it is empty."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the real file with `git lfs pull`."
    if is_checkpoint(start):
        return "it is a zip file or a torch checkpoint. A torch2trt checkpoint loads with trtsafe.torch2trt.TRTModule."
    if is_plan(start):
        return "it is a TensorRT plan, which trtsafe.load() opens."
    if start.lstrip().startswith(b"<"):
        return "it is a web page. Download the raw file."
    if start.startswith(b"\x08"):
        return "it looks like ONNX, which trtsafe.build() takes."
    return f"it begins with {start[:8]!r}."


def built_by(plan: bytes) -> tuple[int, ...] | None:
    if plan[:4] == _OLD_MAGIC or len(plan) < _HEADER.size:
        return None
    return _HEADER.unpack_from(plan)[2:]


def builder_title(plan: bytes) -> str:
    version = built_by(plan)
    product = "TensorRT-RTX" if plan[:4] == _RTX_MAGIC else "TensorRT"
    return f"{product} {'.'.join(map(str, version))}" if version else "TensorRT 8.5 or older"


def is_old(plan: bytes) -> bool:
    """Whether it is from before TensorRT 10, when a profile served only one context unless the build asked."""
    return plan[:4] != _RTX_MAGIC and (built_by(plan) or ()) < (10,)


def deserialize(runtime: Runtime, plan: bytes, label: str, device: driver.Device) -> ICudaEngine:
    """Loads a plan, or raises with the likeliest cause and its fix."""
    unsupported = tensorrt.unsupported_gpu(device.name, device.capability)
    if unsupported:
        raise EngineError(f"{label} cannot be loaded. {unsupported}")
    with tensorrt.CapturedLog() as log:
        engine = runtime.deserialize_cuda_engine(plan)
    if engine is not None and tensorrt.lacks_weights(engine, is_old(plan)):
        raise EngineError(
            f"{label} was stripped of its weights, and would give zeros. Build it without STRIP_PLAN, or refit it and "
            "save it with its weights."
        )
    if engine is not None:
        return engine
    output = str(log).lower()
    version = built_by(plan) or (8, 5)
    if "out of memory" in output or "outofmemory" in output:
        raise driver.out_of_memory(f"loading {label}")
    if "host code" in output or "hostcode" in output or "host_code" in output:
        cause = "It embeds code that would run on the host. If you trust its source, pass allow_host_code=True."
    elif version[:3] != tensorrt.version()[: len(version[:3])] or (plan[:4] == _RTX_MAGIC) != tensorrt.is_rtx():
        cause = f"It was built by {builder_title(plan)}, and this is {tensorrt.title()}. Build it again here."
    elif "plugin" in output:
        cause = "It needs a plugin that is not loaded. Name the plugin's library with plugins=[...]."
    else:
        capability = ".".join(map(str, device.capability))
        cause = f"It is damaged, or was built for another GPU or system than this {device.name} ({capability})."
    raise EngineError(f"{label} cannot be loaded. {cause}\n{log}")
