"""torch2trt's interface, on trtsafe's builder and runner. torch2trt itself need not be installed."""

from importlib.util import find_spec

from .shim import install, public_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .calibration import DEFAULT_CALIBRATION_ALGORITHM
    from .convert import SizeWrapper, torch2trt, trt
    from .converters import tensorrt_converter
    from .dataset import Dataset, DatasetRecorder, FolderDataset, ListDataset, TensorBatchDataset
    from .flattener import Flattener
    from .module import TRTModule, wrap

__all__ = [
    "DEFAULT_CALIBRATION_ALGORITHM",
    "Dataset",
    "DatasetRecorder",
    "Flattener",
    "FolderDataset",
    "ListDataset",
    "SizeWrapper",
    "TRTModule",
    "TensorBatchDataset",
    "install",
    "tensorrt_converter",
    "torch2trt",
    "trt",
    "wrap",
]


def __getattr__(name: str) -> object:
    """Imports torch and TensorRT only when they are needed, as `install` runs at the start of a program."""
    found = {} if name.startswith("_") or find_spec(f"{__name__}.{name}") else public_names()
    if name not in found:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found[name]
    return found[name]
