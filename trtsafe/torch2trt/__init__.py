"""torch2trt's interface, on trtsafe's builder and runner. torch2trt itself need not be installed."""

from ..shim import install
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
