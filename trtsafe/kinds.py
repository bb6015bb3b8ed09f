"""The types of the arguments that users pass.

They describe torch's and onnx's classes without naming them: PyInstaller follows even an import made for type checkers.
"""

from __future__ import annotations

import os
from typing import Any, Literal, Mapping, Protocol, Sequence, Union


class ModuleLike(Protocol):
    """A `torch.nn.Module`."""

    def named_modules(self) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class OnnxModel(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


class Shaped(Protocol):
    """A NumPy array or a torch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class DeviceLike(Protocol):
    """A `torch.device`."""

    @property
    def index(self) -> int | None: ...


Path = Union[str, "os.PathLike[str]"]
Device = Union[int, str, DeviceLike]
Model = Union[ModuleLike, Path, bytes, OnnxModel]
Batch = Union[Shaped, Sequence[object], Mapping[str, object]]  # one call's arguments: alone, in order or by name
Precision = Literal["fp32", "fp16", "bf16", "int8"]
Range = Union[Sequence[int], Sequence[Sequence[int]]]  # one shape, or (min, opt, max)
Ranges = Union[Mapping[str, Range], Sequence[Union[Range, None]]]  # one profile
Shapes = Union[Ranges, Sequence[Ranges]]
Args = Sequence[Any]  # a call's arguments by position
Kwargs = Mapping[str, Any]  # and by name
