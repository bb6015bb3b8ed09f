"""`Engine` and `load`."""

from __future__ import annotations

import os
import re
import sys
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, Sequence, Union

import numpy as np

from ..errors import EngineError, InputError
from ..storage import write_atomically
from . import api, driver, general, inputs, plans, signature
from .arrays import IN_FLIGHT, ArrayRoute
from .executor import CLOSED, Executor
from .results import Check
from .signature import Profile, Signature, TensorSpec

if TYPE_CHECKING:
    from .tensors import TensorRoute

Path = Union[str, "os.PathLike[str]"]
_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """A TensorRT plan that can be called, saved and pickled. It goes to the GPU when it first has to.

    Calls are safe from any thread, and their results belong to the caller.
    """

    def __init__(
        self,
        plan: bytes,
        *,
        device: object = 0,
        plugins: Path | Iterable[Path] = (),
        allow_host_code: bool = False,
        graphs: bool = True,
        name: str = "The plan",
    ) -> None:
        self._plan, self.metadata = plans.unwrap(bytes(plan), name)
        self.device = device_index(device)
        self._options: dict[str, Any] = {
            "plugins": api.plugin_paths(plugins),
            "allow_host_code": allow_host_code,
            "graphs": graphs,
            "name": name,
        }
        self.check = Check()
        self._closed = False
        self._opening = threading.RLock()
        self._executor: Executor | None = None
        self._tensors: TensorRoute | None = None
        self._arrays: ArrayRoute | None = None
        self._replays: dict[type, Callable[[Sequence[Any]], Any]] = {}

    def __call__(self, /, *values: Any, out: Any = None, **named: Any) -> Any:
        """Runs the engine on inputs given by position, by name or as one dict. Several results come as a tuple."""
        if values and out is None and not named:
            replay = self._replays.get(type(values[0]))
            result = replay(values) if replay else None
            if result is not None:
                return result
        return self._checked_call(values, named, out)

    def _checked_call(self, values: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
        executor = self.executor
        specs = executor.signature.inputs
        values = inputs.arrange(specs, values, named, "input")
        targets = None if out is None else self._targets(out)
        everything = [*values, *(targets or ())]
        has_shape_tensors = any(spec.on_host for spec in specs)
        if not any(inputs.is_tensor(value) or general.on_gpu(value) for value in everything):
            arrays = [inputs.as_array(spec, value) for spec, value in zip(specs, values)]
            result = None if has_shape_tensors else _call_on(self._array_route(), arrays, targets)
            return general.call(executor, arrays, targets) if result is None else result
        if all(inputs.is_tensor(value) and value.is_cuda for value in everything) and not has_shape_tensors:
            from .tensors import is_capturing

            if not executor.device.has_rival_context():
                capturing = is_capturing()
                values = [inputs.as_tensor(spec, value, self.device, capturing) for spec, value in zip(specs, values)]
                result = _call_on(self._tensor_route(), values, targets)
                if result is not None:
                    return result
        return general.call(executor, values, targets)

    def _targets(self, out: Any) -> list[Any]:
        targets = inputs.arrange(self.outputs, out if isinstance(out, (list, tuple)) else [out], {}, "output")
        for spec, target in zip(self.outputs, targets):
            if inputs.is_tensor(target):
                usable = not target.is_sparse and not target.is_neg() and str(target.device) in ("cpu", self._cuda)
            else:
                usable = general.on_gpu(target) or (isinstance(target, np.ndarray) and target.flags.writeable)
            if not usable:
                raise InputError(
                    f"out= for {spec.name!r} must be a writable array or tensor, on {self._cuda} or the CPU."
                )
        return targets

    @property
    def _cuda(self) -> str:
        return f"cuda:{self.device}"

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields each batch's result, in order. A batch is one input, or a tuple, list or dict of them.

        For NumPy batches it reads up to two ahead, so that staging, copies and compute overlap. If a batch or the
        iterator raises, the results before it come first.
        """
        pending: deque[Any] = deque()

        def drain(keep: int) -> Iterator[Any]:
            while len(pending) > keep:
                yield self._array_route().finish(*pending.popleft())

        source = iter(batches)
        try:
            while True:
                try:
                    batch = next(source)
                    values = list(batch) if isinstance(batch, (tuple, list)) else [batch]
                    started = self._start(values)
                except Exception as error:
                    yield from drain(0)
                    if isinstance(error, StopIteration):
                        return
                    raise
                if started:
                    pending.append(started)
                yield from drain(IN_FLIGHT - 1 if started else 0)
                if not started:
                    yield self(*values)
        finally:
            for lane, _ in pending:
                if self._arrays:
                    self._arrays.abandon(lane)

    def _start(self, values: list[Any]) -> Any:
        """None for a batch that gains nothing from a lane: GPU tensors are queued without waiting anyway."""
        specs = self.executor.signature.inputs
        values = inputs.arrange(specs, values, {}, "input")
        if any(spec.on_host for spec in specs) or any(inputs.is_tensor(it) or general.on_gpu(it) for it in values):
            return None
        return self._array_route().start([inputs.as_array(spec, value) for spec, value in zip(specs, values)])

    @property
    def executor(self) -> Executor:
        """The engine on its GPU. For trtsafe's own use."""
        if driver.forked():
            raise EngineError(driver.FORKED)
        with self._opening:
            if self._closed:
                raise EngineError(CLOSED)
            if self._executor is None:
                options = self._options
                api.load_plugins(options["plugins"])
                device = driver.device(self.device)
                with device, driver.beside_capture():
                    self._executor = Executor(
                        self._plan, options["name"], device, options["allow_host_code"], options["graphs"]
                    )
                weakref.finalize(self, self._executor.close)
                _open_engines.add(self)
            return self._executor

    def open(self) -> None:
        _ = self.executor

    def _array_route(self) -> ArrayRoute:
        with self._opening:
            executor = self.executor
            if self._arrays is None:
                self._arrays = ArrayRoute(executor)
                self._replays[np.ndarray] = self._arrays.replay
            return self._arrays

    def _tensor_route(self) -> TensorRoute:
        from .tensors import TensorRoute

        with self._opening:
            executor = self.executor
            if self._tensors is None:
                self._tensors = TensorRoute(executor)
                self._replays[sys.modules["torch"].Tensor] = self._tensors.replay
            return self._tensors

    @property
    def signature(self) -> Signature:
        noted = None if self._executor else signature.embedded_in(self.plan)
        return noted or (self._executor or self.executor).signature

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """For each profile, the lowest, usual and highest shape of every input that varies."""
        return self.signature.profiles

    @property
    def built_by(self) -> str:
        return plans.builder_title(self.plan)

    @property
    def plan(self) -> bytes:
        if self._closed:
            raise EngineError(CLOSED)
        return self._plan

    def save(self, path: Path) -> None:
        """Writes a plain TensorRT plan, atomically. Metadata, as ultralytics' files have, goes in front of it."""
        try:
            write_atomically(path, plans.header(self.metadata), self.plan)
        except OSError as error:
            raise EngineError(f"{os.fspath(path)} cannot be written: {error.strerror}.") from error

    def close(self) -> None:
        """Frees all memory now, not when the engine is collected."""
        with self._opening:
            self._closed = True
            self._replays.clear()
            if self._executor:
                self._executor.close()
            self._plan, self._tensors, self._arrays = b"", None, None

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"format": 1, "plan": self.plan, "metadata": self.metadata, "device": self.device, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {key: value for key, value in state.items() if key not in ("format", "metadata")}
        Engine.__init__(self, **options)
        self.metadata = state["metadata"]

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._plan) / 1e6:.1f} MB, {self.built_by}"
        return f"<trtsafe.Engine on {self._cuda}, {state}>"


Engine.__module__ = "trtsafe"  # pickles name the public class, so they outlast moves of this file


def _call_on(route: ArrayRoute | TensorRoute, values: Sequence[Any], targets: Sequence[Any] | None) -> Any:
    result = route.replay(values) if targets is None else None
    return route.call(values, targets) if result is None else result


def load(
    path: Path | bytes,
    device: object = 0,
    *,
    plugins: Path | Iterable[Path] = (),
    allow_host_code: bool = False,
    graphs: bool = True,
) -> Engine:
    """Opens a plan from a file or from bytes. Given a GPU, a plan that cannot run there fails now."""
    if isinstance(path, (str, os.PathLike)):
        plan, name = plans.read(path), os.fspath(path)
    else:
        plan, name = path, "The plan"
    engine = Engine(plan, device=device, plugins=plugins, allow_host_code=allow_host_code, graphs=graphs, name=name)
    if driver.has_gpu():
        _ = engine.executor
    return engine


def device_index(device: object) -> int:
    match = re.fullmatch(r"(?:cuda:)?([0-9]+)|cuda", str(device))
    if not match:
        raise InputError(f"device= takes a GPU's number, such as 0 or 'cuda:0', not {device!r}.")
    return int(match[1] or 0)


def _after_fork() -> None:
    """Sends the child's calls to the checked path, which explains; and another thread may have held a lock."""
    for engine in _open_engines:
        engine._replays.clear()
        engine._opening = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
