"""What a build is asked for: its options, and the original that its engine has to agree with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Iterable, NamedTuple, Sequence

from ..errors import BuildError, EngineError, InputError
from ..foreign import Arrays
from ..kinds import Batch
from ..runtime import driver, inputs, tensorrt
from ..runtime.engine import device_index
from . import networks
from .check.comparison import Reference, Run
from .check.inputs import Case
from .check.rule import Rule
from .onnx.size_guards import Sweep
from .settings import Settings, require_tolerance


class Original(NamedTuple):
    """What an engine has to agree with.

    Attributes:
        batches: The user's inputs for it, as arrays.
        running: Opens it for the check.
        identity: All that it has beyond the exported graph, for the key of a cached verdict.
        blame: Raises if the export is wrong on any of some cases. It gets the graph, run on the CPU.
        checks_sizes: Whether to try sizes from all over each range.
        sweep: Finds further sizes for that, at which the export may be wrong.
    """

    batches: Sequence[Arrays]
    running: Callable[[], ContextManager[Reference]]
    identity: bytes = b""
    blame: Callable[[Sequence[Case], Run, Reference, Rule], None] | None = None
    checks_sizes: bool = True
    sweep: Sweep | None = None


@dataclass
class Job:
    """How to build, whatever the model. Making one raises `BuildError` if this machine cannot build.

    Attributes:
        part: The submodule that is built. Like blocks of one model are then not taken for one with new weights.
        isolates_builder: Whether TensorRT's builder runs in a subprocess, so that this one outlives its crash.
        most_workspace: Bytes to which TensorRT is held, without `settings.workspace`, while it shares the GPU.
        shows_overflow: Whether an engine that is lowered to fp16 gets an output that tells of a hidden overflow.
        plan_name: Set by the build, to its plan's name in the cache.
        is_lowered: Set by the build, to whether it has lowered the model to fp16.
    """

    settings: Settings
    calibration: Iterable[Batch] | None = None
    check: bool = True
    tolerance: float | None = None
    cache: bool = True
    progress: bool | None = None
    device: object = None
    part: str = ""
    isolates_builder: bool = False
    most_workspace: int | None = None
    shows_overflow: bool = False
    plan_name: str | None = None
    is_lowered: bool = False

    @classmethod
    def of(cls, **options: Any) -> Job:
        """Makes one from `build`'s options, but for those that describe the model's inputs and outputs."""
        own = {name: value for name, value in options.items() if name in cls.__annotations__}
        return cls(Settings.of(options), **own)

    def __post_init__(self) -> None:
        require_tolerance(self.tolerance)
        networks.require_builder()
        if not tensorrt.is_rtx() and not driver.has_gpu():
            raise BuildError(
                f"{tensorrt.title()} times its kernels on a GPU, and there is none. TensorRT-RTX builds without one."
            )
        try:
            tensorrt.load_plugins(self.settings.plugins)
            device_index(self.device or 0)
        except (EngineError, InputError) as error:
            raise BuildError(str(error)) from error

    def use_device_of(self, examples: Sequence[Any]) -> None:
        """Takes the examples' GPU, unless one was named."""
        if self.device is None:
            self.device = next((example.device for example in examples if inputs.is_gpu_tensor(example)), None)
