"""Calls with torch tensors on the GPU: on torch's current stream, without waiting for the result."""

from __future__ import annotations

from ctypes import byref, c_void_p
from typing import Any, Sequence

from ..errors import InputError
from ..optional import torch
from . import driver, dtypes, inputs
from .contexts import Layout
from .executor import MOST_LAYOUTS, Executor
from .results import pack

_LARGEST_SPARE = 1 << 20
_Tensor = torch.Tensor
# The public `torch.cuda.current_stream` builds an object, which takes longer than all our checks together.
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
_in_inference_mode = torch.is_inference_mode_enabled


class TensorRoute:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._specs = executor.signature.outputs
        self._names = [spec.name for spec in self._specs]
        self._stored = [dtypes.for_torch(spec.stored) for spec in self._specs]
        self._widens = any(spec.dtype != spec.stored for spec in self._specs)
        self._index = executor.device.index
        self._device = torch.device("cuda", self._index)
        self._primary = executor.device.context.value
        self._current = c_void_p()
        self._current_pointer = byref(self._current)
        self._get_context = driver.library().cuCtxGetCurrent
        self._launch = driver.library().cuGraphLaunch
        self._stream = c_void_p(executor.last_stream)
        self._checked: dict[tuple[Any, ...], Layout] = {}  # by each input's shape, dtype and device
        self._spare: tuple[Any, list[Any], list[int]] = (None, [], [])
        executor.on_close.append(self._forget)

    def _forget(self) -> None:
        self._checked.clear()
        self._spare = (None, [], [])

    def replay(self, tensors: Sequence[Any]) -> Any:
        """The hot path, for inputs just like some that passed `call`. Returns None for any others."""
        key: list[Any] = []
        addresses = []
        try:
            for tensor in tensors:
                if type(tensor) is not _Tensor or not tensor.is_contiguous() or tensor.is_neg():
                    return None
                key += (tensor.shape, tensor.dtype, tensor.get_device())
                addresses.append(tensor.data_ptr())
        except RuntimeError:  # sparse or nested
            return None
        executor = self._executor
        with executor.lock:
            layout = self._checked.get(tuple(key))
            if layout is None or self._get_context(self._current_pointer) or self._current.value != self._primary:
                return None
            stream = current_stream(self._index)
            if stream and is_capturing():
                return None
            purpose = (layout, stream, _in_inference_mode())
            made_for, outputs, output_addresses = self._spare
            self._spare = (None, [], [])
            if made_for != purpose:
                del outputs
                outputs = self._allocate(layout)
                output_addresses = [output.data_ptr() for output in outputs]
            where = (*addresses, *output_addresses)
            graph = layout.graphs.get(where)
            if graph is None:
                executor.run_in_place(layout, where, stream)
            else:
                if stream != executor.last_stream:
                    executor.follow(stream)
                self._stream.value = stream
                code = self._launch(graph.handle, self._stream)
                if code:
                    raise driver.failure("launching the engine", code)
                graph.used = True
            # The GPU is busy now, so allocating the next call's results costs no time.
            if layout.total - layout.split <= _LARGEST_SPARE:
                spare = self._allocate(layout)
                self._spare = (purpose, spare, [output.data_ptr() for output in spare])
        return pack(self._names, self._widened(outputs) if self._widens else outputs)

    def call(self, tensors: Sequence[Any], out: Sequence[Any] | None) -> Any:
        """Takes inputs that are converted already. Returns None if only a call that waits can run them."""
        executor, specs = self._executor, self._executor.signature.inputs
        with executor.lock, executor.device:
            stream = current_stream(self._index)
            if driver.is_capturing(stream):
                with driver.beside_capture():
                    return self._record(tensors, out, stream)
            layout = executor.layout(inputs.shapes_of(specs, tensors))
            if not layout.plain:
                return None
            if len(self._checked) >= MOST_LAYOUTS:
                self._checked.clear()
            self._checked[tuple(part for each in tensors for part in (each.shape, each.dtype, self._index))] = layout
            self._check_targets(layout, out)
            direct = out is not None and not self._widens and all(target.is_contiguous() for target in out)
            outputs = list(out) if out and direct else self._allocate(layout)
            where = tuple(tensor.data_ptr() for tensor in (*tensors, *outputs))
            if where in layout.graphs:
                executor.follow(stream)
                executor.launch(layout.graphs[where], stream)
            else:
                executor.run_in_place(layout, where, stream)
            return pack(self._names, outputs if direct else self._delivered(outputs, out))

    def _record(self, tensors: Sequence[Any], out: Sequence[Any] | None, stream: int) -> Any:
        executor = self._executor
        layout = executor.layout(inputs.shapes_of(executor.signature.inputs, tensors))
        if not layout.plain:
            raise InputError("The shapes of this engine's outputs depend on its data, so no CUDA graph can hold it.")
        self._check_targets(layout, out)
        tensors = [tensor.clone() if tensor.data_ptr() % driver.ALIGNMENT else tensor for tensor in tensors]
        outputs = self._allocate(layout)
        # From the graph's own pool: its replays then share nothing with our other calls.
        workspace = torch.empty(executor.workspace.size, dtype=torch.uint8, device=self._device)
        where = tuple(tensor.data_ptr() or workspace.data_ptr() for tensor in (*tensors, *outputs))
        executor.record(layout, where, workspace.data_ptr(), stream)
        return pack(self._names, self._delivered(outputs, out))

    def _check_targets(self, layout: Layout, out: Sequence[Any] | None) -> None:
        for spec, shape, target in zip(self._specs, layout.shapes[layout.input_count :], out or ()):
            inputs.check_target(spec, shape, dtypes.name_of(target.dtype), target.shape)

    def _allocate(self, layout: Layout) -> list[Any]:
        try:
            return [
                torch.empty(shape, dtype=dtype, device=self._device)
                for shape, dtype in zip(layout.carried_outputs, self._stored)
            ]
        except torch.cuda.OutOfMemoryError as error:
            raise driver.out_of_memory("allocating the results") from error

    def _widened(self, outputs: list[Any]) -> list[Any]:
        return [output.to(dtypes.for_torch(spec.dtype)) for spec, output in zip(self._specs, outputs)]

    def _delivered(self, outputs: list[Any], out: Sequence[Any] | None) -> Sequence[Any]:
        if out is None:
            return self._widened(outputs) if self._widens else outputs
        for target, output in zip(out, outputs):
            target.detach().copy_(output)
        return out
