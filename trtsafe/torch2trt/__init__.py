"""torch2trt's interface, on trtsafe's builder and runner. torch2trt itself need not be installed."""

from .shim import install

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .convert import DEFAULT_CALIBRATION_ALGORITHM, SizeWrapper, tensorrt_converter, torch2trt, trt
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
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (__import__(home, globals(), level=1) for home in ("flattener", "dataset", "module", "convert"))
    value = globals()[name] = next(getattr(home, name) for home in homes if hasattr(home, name))
    return value
