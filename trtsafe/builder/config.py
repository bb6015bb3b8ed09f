"""The options of a build."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterable, Sequence, TypedDict

from ..errors import BuildError, EngineError, InputError
from ..foreign import IBuilderConfig, INetworkDefinition
from ..kinds import Batch, Device, Path, Precision, Shapes
from ..runtime import driver, inputs, tensorrt
from ..runtime.engine import device_index

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
Hook = Callable[[INetworkDefinition, IBuilderConfig], object]


class BuildOptions(TypedDict, total=False):
    """`build`'s keywords, for the functions that pass them on."""

    precision: Precision | None
    shapes: Shapes | None
    samples: Iterable[Batch] | None
    calibration: Iterable[Batch] | None
    keep_fp32: str | Iterable[str]
    check: bool
    tolerance: float | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    opset: int | None
    plugins: Path | Iterable[Path]
    workspace: int | None
    optimization_level: int | None
    version_compatible: bool
    portable: bool
    hook: Hook | None
    cache: bool
    progress: bool | None
    device: Device | None


@dataclass(frozen=True)
class BuildConfig:
    """How to build, whatever the model. Its `repr` has the fields that shape the plan, and is part of the cache key.

    Attributes:
        precision: None keeps the model's own types.
        calibration_method: "entropy", "entropy2" or "minmax".
        hook_key: Describes everything that the hook's effect depends on. Without it, a hook rules out the cache.
        part: The name of the submodule that is built. It keeps identical blocks from triggering a refit.
        isolates_builder: Whether TensorRT's builder runs in a subprocess, so that this process survives its crash.
        default_workspace: The limit in bytes while TensorRT shares the GPU with a program, unless `workspace` is set.
        has_overflow_output: Whether an engine that is lowered to fp16 gets an output that shows hidden overflows.
    """

    precision: str | None = None
    keep_fp32: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    workspace: int | None = None
    optimization_level: int | None = None
    version_compatible: bool = False
    portable: bool = False
    calibration_method: str | None = None
    hook_key: str | None = None

    hook: Hook | None = field(default=None, repr=False)
    calibration: Iterable[Batch] | None = field(default=None, repr=False)
    check: bool = field(default=True, repr=False)
    tolerance: float | None = field(default=None, repr=False)
    cache: bool = field(default=True, repr=False)
    progress: bool | None = field(default=None, repr=False)
    device: object = field(default=None, repr=False)
    part: str = field(default="", repr=False)
    isolates_builder: bool = field(default=False, repr=False)
    default_workspace: int | None = field(default=None, repr=False)
    has_overflow_output: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, **options: Any) -> BuildConfig:
        """Makes one from `build`'s options. It ignores those that describe the model's inputs and outputs."""
        own = {name: value for name, value in options.items() if name in cls.__annotations__}
        own.update(keep_fp32=patterns(own.get("keep_fp32", ())), plugins=tensorrt.plugin_paths(own.get("plugins", ())))
        return cls(**own)

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise BuildError(f"precision={self.precision!r} is not one of {', '.join(map(repr, PRECISIONS))}.")
        if self.workspace is not None and not (isinstance(self.workspace, int) and 0 <= self.workspace < 1 << 63):
            raise BuildError(f"workspace={self.workspace!r} is not a number of bytes.")
        if self.optimization_level not in (None, *range(6)):
            raise BuildError(f"optimization_level={self.optimization_level!r} is not one of 0 to 5.")
        if not all(isinstance(pattern, str) for pattern in self.keep_fp32):
            raise BuildError("keep_fp32 takes names: of submodules, ONNX nodes or operators.")
        if self.hook is not None and not callable(self.hook):
            raise BuildError("hook must be a function that takes TensorRT's network and config.")
        require_tolerance(self.tolerance)

    @property
    def has_users_hook(self) -> bool:
        """Whether a hook may do anything to the network. trtsafe's own hooks have a `hook_key`."""
        return self.hook is not None and self.hook_key is None

    def require_builder(self) -> None:
        """Loads the plugins, and raises `BuildError` if this machine cannot build."""
        if not hasattr(tensorrt.bindings(), "Builder"):
            name = tensorrt.bindings().__name__
            raise BuildError(f"{name} only runs engines. Building needs tensorrt or tensorrt_rtx.")
        if not tensorrt.is_rtx() and not driver.has_gpu():
            raise BuildError(
                f"{tensorrt.title()} times its kernels on a GPU, and there is none. TensorRT-RTX builds without one."
            )
        try:
            tensorrt.load_plugins(self.plugins)
            device_index(self.device or 0)
        except (EngineError, InputError) as error:
            raise BuildError(str(error)) from error

    def on_device_of(self, examples: Sequence[Any]) -> BuildConfig:
        """Returns a copy for the examples' GPU, unless the user has named a device."""
        devices = (example.device for example in examples if inputs.is_gpu_tensor(example))
        return replace(self, device=next(devices, None)) if self.device is None else self


def patterns(keep_fp32: str | Iterable[str]) -> tuple[str, ...]:
    return (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)


def require_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not tolerance >= 0:
        raise BuildError(f"tolerance={tolerance!r} must be 0 or more.")
