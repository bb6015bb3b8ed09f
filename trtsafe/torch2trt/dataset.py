"""Sets of example inputs, which give `torch2trt` its shape ranges and its calibration data."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from itertools import count
from typing import Any, Iterable

from ..builder.inputs.ranges import span
from ..foreign import Module, Tensor
from ..optional import torch
from .flattener import Flattener


class DatasetRecorder:
    """While entered, adds the arguments of each call of `module` to `dataset`."""

    def __init__(self, dataset: Dataset, module: Module) -> None:
        self.dataset, self.module = dataset, module
        self.handle: Any = None

    def __enter__(self) -> DatasetRecorder:
        if self.handle:
            raise RuntimeError("This recorder is recording already.")
        self.handle = self.module.register_forward_pre_hook(lambda _, arguments: self.dataset.insert(arguments))
        return self

    def __exit__(self, *error: object) -> None:
        self.handle.remove()
        self.handle = None


class Dataset:
    """The arguments of some calls. Methods answer nested like an item, or with `flat` tensor by tensor."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def insert(self, item: object) -> None:
        raise NotImplementedError

    def record(self, module: Module) -> DatasetRecorder:
        return DatasetRecorder(self, module)

    @property
    def flattener(self) -> Flattener:
        return Flattener.from_value(self[0])

    def num_inputs(self) -> int:
        return self.flattener.size

    def getitem_flat(self, index: int) -> list[Tensor]:
        item = self[index]
        return Flattener.from_value(item).flatten(item)

    def item_numel(self, index: int) -> int:
        return sum(tensor.numel() for tensor in self.getitem_flat(index))

    def shapes_for_index(self, index: int, flat: bool = False) -> Any:
        return self._nested([tensor.shape for tensor in self.getitem_flat(index)], flat)

    def shapes(self, flat: bool = False) -> Any:
        by_item = [self.shapes_for_index(index, flat=True) for index in range(len(self))]
        return self._nested([list(column) for column in zip(*by_item)], flat)

    def min_shapes(self, flat: bool = False) -> Any:
        return self._end_of_ranges(0, flat)

    def max_shapes(self, flat: bool = False) -> Any:
        return self._end_of_ranges(-1, flat)

    def median_numel_shapes(self, flat: bool = False) -> Any:
        by_size = sorted(zip(*self.shapes(flat=True)), key=lambda shapes: sum(map(math.prod, shapes)))
        return self._nested(list(by_size[len(by_size) // 2]), flat)

    def infer_dynamic_axes(self, flat: bool = False) -> Any:
        columns = self.shapes(flat=True)
        axes = [[axis for axis, sizes in enumerate(zip(*column)) if len(set(sizes)) > 1] for column in columns]
        return self._nested(axes, flat)

    def _end_of_ranges(self, end: int, flat: bool) -> Any:
        return self._nested([torch.Size(span(column)[end]) for column in self.shapes(flat=True)], flat)

    def _nested(self, values: list[Any], flat: bool) -> Any:
        return values if flat else self.flattener.unflatten(values)


class ListDataset(Dataset):
    """Keeps its items in a list."""

    def __init__(self, items: Iterable[object] | None = None) -> None:
        self.items = list(items or ())

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.items[index]

    def insert(self, item: object) -> None:
        self.items.append(item)


class TensorBatchDataset(Dataset):
    """Holds whole batches, and gives them out one sample at a time."""

    def __init__(self, tensors: object = None) -> None:
        self.tensors: list[Tensor] | None = None
        if tensors is not None:
            self.insert(tensors)

    def __len__(self) -> int:
        return len(self.tensors[0]) if self.tensors else 0

    def __getitem__(self, index: int) -> Any:
        start = range(len(self))[index]
        return self._structure.unflatten([tensor[start : start + 1] for tensor in self.tensors or ()])

    def insert(self, item: object) -> None:
        if self.tensors is None:
            self._structure = Flattener.from_value(item)
            self.tensors = self._structure.flatten(item)
        else:
            self.tensors = [torch.cat(pair) for pair in zip(self.tensors, self._structure.flatten(item))]


class FolderDataset(Dataset):
    """Keeps each item in a `.pth` file of its own."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        os.makedirs(folder, exist_ok=True)

    def file_paths(self) -> list[str]:
        return sorted(os.path.join(self.folder, name) for name in os.listdir(self.folder) if name.endswith(".pth"))

    def __len__(self) -> int:
        return len(self.file_paths())

    def __getitem__(self, index: int) -> Any:
        return torch.load(self.file_paths()[index], weights_only=True)

    def insert(self, item: object) -> None:
        for number in count(len(self)):
            with suppress(FileExistsError), open(os.path.join(self.folder, f"input_{number}.pth"), "xb") as file:
                torch.save(item, file)
                return
