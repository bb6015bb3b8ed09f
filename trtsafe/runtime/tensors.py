"""Calls with torch tensors on the GPU: on torch's current stream, without waiting for the result."""

from __future__ import annotations

from ctypes import byref, c_void_p
from typing import Any, List, Sequence, Tuple

from ..errors import EngineError
from ..foreign import DType, Tensor
from ..optional import torch
from . import driver, dtypes, inputs, torch_gpu
from .lane import MOST_LAYOUTS, MOST_READ, Lane
from .layout import Layout
from .results import pack

LARGEST_PREALLOCATION = 8 << 20  # bytes of results
_NARROWED = torch.int64, torch.int32
_Tensor = torch.Tensor
_in_inference_mode = torch.is_inference_mode_enabled
_address_of = torch.Tensor.data_ptr
Checked = Tuple[Layout, List[int]]  # a call's layout, and the indices of the int64 inputs to narrow


class TensorFastPath:
    """One lane's fast path for calls with GPU tensors."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._specs = lane, lane.loaded.signature.outputs
        self._names = [spec.name for spec in self._specs]
        self._stored = [dtypes.for_torch(spec.stored) for spec in self._specs]
        self._widens = any(spec.dtype != spec.stored for spec in self._specs)
        self._takes = [dtypes.for_torch(spec.stored) for spec in lane.loaded.signature.inputs]
        self._device = torch_gpu.device(lane.device.index)
        self._current, self._primary = c_void_p(), lane.device.context
        self._current_pointer, self._get_context = byref(self._current), driver.library().cuCtxGetCurrentWithGil
        self._checked: dict[tuple[object, ...], Checked] = {}  # by each tensor's shape, dtype and device
        self._has_other_gpus = driver.device_count() > 1
        # Preallocated results: the call that they are for, the tensors, their addresses.
        self._spare: tuple[Any, Any, Any] = None, None, ()

    def replay(self, tensors: Sequence[Tensor], out: Sequence[Tensor] | None, stream: int, is_guarded: bool) -> object:
        """The fast path, for tensors that need no conversion by torch. Returns None for any others.

        With `is_guarded`, the caller makes sure that int64 values fit int32.
        """
        key: list[Any] = [len(tensors)]
        addresses = []
        try:
            for tensor in tensors if out is None else (*tensors, *out):
                if type(tensor) is not _Tensor or not tensor.is_contiguous() or tensor.is_neg():
                    return None
                key += (tensor.shape, tensor.dtype, tensor.get_device())
                addresses.append(tensor.data_ptr())
        except RuntimeError:  # sparse or nested
            return None
        if self._get_context(self._current_pointer) or self._current.value != self._primary:
            return None
        if stream and torch_gpu.is_capturing():
            return None
        checked = self._checked.get(tuple(key)) or (out is None and self._remember(tuple(key), self.check(tensors)))
        if not checked:
            return None
        layout, narrowed = checked
        if narrowed:
            return self._run_narrowed(layout, narrowed, addresses, stream, is_guarded)
        if out is None:
            return self._run(layout, addresses, stream)
        self._lane.run_in_place(layout, tuple(addresses), stream)
        for target in out:
            torch_gpu.note_write(target)
        return pack(self._names, out)

    def check(self, tensors: Sequence[Tensor]) -> Checked | None:
        """Finds the layout for new shapes, or raises `InputError`. Returns None if torch has to convert a tensor."""
        lane, pairs = self._lane, [(tensor.dtype, takes) for tensor, takes in zip(tensors, self._takes)]
        if len(tensors) != len(self._takes) or any(tensor.device != self._device for tensor in tensors):
            return None
        if any(given is not takes and (given, takes) != _NARROWED for given, takes in pairs):
            return None
        with driver.beside_capture():
            layout = lane.layout(inputs.shapes_of(lane.loaded.signature.inputs, tensors))
        narrowed = [position for position, pair in enumerate(pairs) if pair == _NARROWED]
        return (layout, narrowed) if layout.plain else None

    def _remember(self, key: tuple[object, ...], checked: Checked | None) -> Checked | None:
        if len(self._checked) >= MOST_LAYOUTS:
            self._checked.clear()
        return checked and self._checked.setdefault(key, checked)

    def _run(self, layout: Layout, addresses: list[int], stream: int) -> object:
        """Runs on the inputs at these addresses, and returns new results."""
        purpose = (layout, stream, _in_inference_mode())
        (made_for, outputs, output_addresses), self._spare = self._spare, (purpose, None, ())
        if made_for != purpose or not outputs:
            del outputs
            outputs = self._allocate(layout)
            output_addresses = map(_address_of, outputs)
        self._lane.run_in_place(layout, (*addresses, *output_addresses), stream)
        # The GPU is busy now, so allocating the next call's results costs no time, if that is likely to be the same.
        if made_for == purpose and layout.total - layout.split <= LARGEST_PREALLOCATION:
            try:
                spare = [*map(torch_gpu.empty_like, outputs)]
            except torch.cuda.OutOfMemoryError as error:
                raise driver.out_of_memory("allocating the results") from error
            self._spare = purpose, spare, [*map(_address_of, spare)]
        if self._widens:
            outputs = self._widened(outputs)
        return outputs[0] if len(outputs) == 1 else pack(self._names, outputs)

    def _run_narrowed(
        self, layout: Layout, narrowed: list[int], addresses: list[int], stream: int, is_guarded: bool
    ) -> object:
        """Runs int64 tokens where TensorRT 8 takes int32. The host checks that they fit while the engine runs."""
        for position in narrowed:
            addresses[position] *= -1
        try:
            if is_guarded:
                return self._run(layout, addresses, stream)
            if 2 * layout.split > MOST_READ:
                return None
            self._lane.mark(stream)
            result = self._run(layout, addresses, stream)
        except EngineError:  # a driver may lack the compiler for our kernel. torch then narrows, or the error recurs
            return None
        spans = [(-addresses[position], 2 * layout.sizes[position]) for position in narrowed]
        values = self._lane.read_at_mark(spans).view("int64")
        return result if (values.astype("int32") == values).all() else None

    def call(self, layout: Layout, tensors: Sequence[Tensor], out: Sequence[Tensor] | None, stream: int) -> object:
        """Runs a call with converted inputs."""
        for spec, shape, target in zip(self._specs, layout.shapes[layout.input_count :], out or ()):
            inputs.check_target(spec, shape, dtypes.name_of(target.dtype), target.shape)
        if driver.is_capturing(stream):
            return self._record(layout, tensors, out, stream)
        direct = out is not None and not self._widens and all(target.is_contiguous() for target in out)
        if out and direct:  # `check` takes only calls without `out`
            known = (*tensors, *out)
            traits = (trait for tensor in known for trait in (tensor.shape, tensor.dtype, tensor.get_device()))
            self._remember((len(tensors), *traits), (layout, []))
        outputs = list(out) if out and direct else self._allocate(layout)
        self._lane.run_in_place(layout, tuple(tensor.data_ptr() for tensor in (*tensors, *outputs)), stream)
        for target in outputs if direct else ():
            torch_gpu.note_write(target)
        return pack(self._names, outputs if direct else self._delivered(outputs, out))

    def start(self, layout: Layout, tensors: Sequence[Tensor], stream: int) -> None:
        """Reads the inputs on the caller's stream, and runs on the lane's."""
        lane = self._lane
        lane.staging(layout)
        lane.begin(stream)
        try:
            lane.copy_in(layout, [tensor.data_ptr() for tensor in tensors], stream)
        finally:
            lane.end(stream)
        lane.begin(lane.stream)
        try:
            lane.run(layout, lane.stream)
        finally:
            lane.end(lane.stream)

    def finish(self, layout: Layout, stream: int) -> object:
        """Returns the results of what was started. Only here does the caller's stream wait."""
        lane, outputs = self._lane, self._allocate(layout)
        lane.begin(stream)
        try:
            lane.copy_out(layout, [output.data_ptr() for output in outputs], stream)
        finally:
            lane.end(stream)
        return pack(self._names, self._delivered(outputs, None))

    def _record(self, layout: Layout, tensors: Sequence[Tensor], out: Sequence[Tensor] | None, stream: int) -> object:
        """Adds the call to a graph that the caller is capturing."""
        tensors = [tensor.clone() if tensor.data_ptr() % driver.ALIGNMENT else tensor for tensor in tensors]
        outputs = self._allocate(layout)
        # From the graph's own pool: its replays then share nothing with our other calls.
        size = max(self._lane.loaded.workspace_size, driver.ALIGNMENT)
        workspace = self._empty(size, torch.uint8)
        where = tuple(tensor.data_ptr() or workspace.data_ptr() for tensor in (*tensors, *outputs))
        self._lane.record(layout, where, workspace.data_ptr(), stream)
        return pack(self._names, self._delivered(outputs, out))

    def _allocate(self, layout: Layout) -> list[Tensor]:
        return list(map(self._empty, layout.carried[layout.input_count :], self._stored))

    def _empty(self, shape: int | Sequence[int], dtype: DType) -> Tensor:
        try:
            tensor = torch_gpu.empty(shape, dtype=dtype, device=self._device)
        except torch.cuda.OutOfMemoryError as error:
            raise driver.out_of_memory("allocating the results") from error
        if self._has_other_gpus:  # torch ends by making its own current GPU's context the current one
            driver.call("cuCtxSetCurrent", self._primary)
        return tensor

    def _widened(self, outputs: list[Tensor]) -> list[Tensor]:
        return [output.to(dtypes.for_torch(spec.dtype)) for spec, output in zip(self._specs, outputs)]

    def _delivered(self, outputs: list[Tensor], out: Sequence[Tensor] | None) -> Sequence[Tensor]:
        if out is None:
            return self._widened(outputs) if self._widens else outputs
        for target, output in zip(out, outputs):
            target.detach().copy_(output)
        return out
