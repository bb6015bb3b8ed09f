"""`Engine` and `load`."""

from __future__ import annotations

import atexit
import os
import re
import threading
import weakref
from operator import length_hint
from typing import Any, Callable, Iterable, Iterator, Literal, Sequence, get_args

import numpy as np

from .. import __version__
from ..errors import EngineError, InputError
from ..kinds import Device, Path
from ..storage import write_atomically
from . import calls, driver, emulation, inputs, plans, signature, tensorrt
from .arrays import ArrayFastPath
from .contexts import LoadedEngine
from .pool import CLOSED, Pool, release_lanes_in_traceback
from .results import Check
from .signature import Profile, Signature, TensorSpec

LANES = 8
Specialization = Literal["lazy", "eager", "none"]
_LISTS = (list, tuple)
_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_is_exiting = False


class Engine:
    """A TensorRT plan that can be called, saved and pickled. It is deserialized at its first use.

    Calls are safe from any thread, and their results belong to the caller. `load` explains the arguments; `name` is
    what errors call the plan.

    Attributes:
        check: What `build` or `verify` checked, and found.
        metadata: What an ultralytics file has in front of its plan.
        device: The GPU's number.
    """

    def __init__(
        self,
        plan: bytes,
        *,
        device: Device = 0,
        plugins: Path | Iterable[Path] = (),
        allow_host_code: bool = False,
        graphs: bool = True,
        lanes: int = LANES,
        cache: bool = True,
        specialization: Specialization = "lazy",
        name: str = "The plan",
    ) -> None:
        if not isinstance(lanes, int) or not 1 <= lanes <= 64:
            raise InputError(f"lanes={lanes!r} is not a number from 1 to 64.")
        if specialization not in get_args(Specialization):
            raise InputError(f"specialization={specialization!r} is not one of {get_args(Specialization)}.")
        self._plan, self.metadata = plans.unwrap(bytes(plan), name)
        self.device = device_index(device)
        self.check = Check()
        self._options: dict[str, Any] = {
            "plugins": tensorrt.plugin_paths(plugins),
            "allow_host_code": allow_host_code,
            "graphs": graphs,
            "lanes": lanes,
            "cache": cache,
            "specialization": specialization,
            "name": name,
        }
        self._closed = False
        self._opening = threading.RLock()
        self._pool: Pool | None = None
        self._names: tuple[str, ...] = ()
        self._shortcuts: dict[type, tuple[Pool, type, Callable[[int], int] | None]] = {}  # by the first input's type

    def __call__(self, /, *values: Any, out: Any = None, _is_guarded: bool = False, **named: Any) -> Any:
        """Runs the engine. Several results come as a tuple that can also be indexed by name.

        Args:
            values: The inputs by position, or one dict of them: NumPy arrays, torch tensors or other GPU arrays.
            out: Arrays or tensors to write the results to: one, a list or a dict.
            _is_guarded: For compiled modules, which drop the results unless each int64 value fits TensorRT 8's int32.
            named: Inputs by name.
        """
        given: Sequence[Any] = values
        if named or (len(values) == 1 and type(values[0]) is dict):
            by_name, first = (named, values) if named else (values[0], ())
            fits = len(first) + len(by_name) == len(self._names)
            given = [*first, *map(by_name.get, self._names[len(first) :])] if fits else ()
        shortcut = self._shortcuts.get(type(given[0])) if given else None
        try:
            # The fast path knows the kinds of input that have passed all checks before.
            if shortcut and shortcut[0] is self._pool:
                pool, kind, current_stream = shortcut
                stream = current_stream and current_stream(self.device)
                lane = pool.take(stream)
                try:
                    fast_path = lane.fast_paths.get(kind)
                    targets = out if out is None or type(out) in _LISTS else [out]
                    result = fast_path and fast_path.replay(given, targets, stream, _is_guarded)
                except BaseException as error:
                    pool.abandon(lane, error)
                    raise
                pool.give(lane)
                if result is not None:
                    return result
            if emulation.emulator:
                return emulation.emulator.run(self, inputs.arrange(self.inputs, values, named, "input"))
            pool = self.open()
            result = calls.call(pool, values, named, out)
        except BaseException as error:
            lane = fast_path = None
            release_lanes_in_traceback(error)
            raise
        if given and type(given[0]) is np.ndarray:
            if not any(spec.rows for spec in pool.signature.inputs):  # or each call's values have to be checked
                self._shortcuts[np.ndarray] = pool, ArrayFastPath, None
        elif given and not (shortcut and shortcut[0] is pool) and inputs.is_gpu_tensor(given[0]):
            kind, torch_gpu = calls.torch_side()
            self._shortcuts[type(given[0])] = pool, kind, torch_gpu.current_stream
        return result

    def map(self, batches: Iterable[Any], *, ahead: bool | None = None) -> Iterator[Any]:
        """Yields each batch's result, in order, while later batches already run on other lanes.

        A finished result is handed over before another batch is read. If a batch or the iterator raises, the results
        before it come first.

        Args:
            batches: Each is one input, or a tuple, list or dict of them. The source may reuse its buffers.
            ahead: Whether to read batches while results are still to come. Default: if the source has a length. Any
                other may be waiting for those results, as a queue of requests is.
        """
        reads_ahead = length_hint(batches) > 0 if ahead is None else ahead
        try:
            yield from calls.map_batches(self.open(), batches, self, reads_ahead)
        except BaseException as error:
            release_lanes_in_traceback(error)
            raise

    def open(self) -> Pool:
        """Puts the engine on its GPU now. What it returns is for trtsafe's own use."""
        if driver.forked():
            raise EngineError(driver.FORKED)
        with self._opening:
            if self._closed or (_is_exiting and threading.current_thread() is not threading.main_thread()):
                raise EngineError(CLOSED)
            if self._pool is None:
                options = self._options
                tensorrt.load_plugins(options["plugins"])
                device = driver.device(self.device)
                with device, driver.beside_capture():
                    loaded = LoadedEngine(self._plan, device, options)
                self._pool = Pool(loaded, options["lanes"])
                self._names = tuple(spec.name for spec in loaded.signature.inputs)
                weakref.finalize(self, self._pool.close).atexit = False
                if _is_exiting:  # nothing would close it in good order any more
                    tensorrt.keep_forever(self)
                _open_engines.add(self)
            return self._pool

    @property
    def signature(self) -> Signature:
        """The inputs, outputs and optimization profiles. For a plan from `build`, reading them needs no GPU."""
        if self._pool is not None:
            return self._pool.signature
        return signature.embedded_in(self.plan) or self.open().signature

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """For each optimization profile, the min, opt and max shapes of every dynamic input."""
        return self.signature.profiles or self.open().signature.profiles  # only TensorRT knows those of a hook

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

    def unload(self) -> None:
        """Frees its memory on the GPU. The next call loads the plan again."""
        with self._opening:
            self._shortcuts.clear()
            if self._pool is not None:
                self._pool.close()
            if not self._closed:
                self._pool = None

    def close(self) -> None:
        """Frees all memory now, not when the engine is collected."""
        with self._opening:
            self._closed = True
            self.unload()
            self._plan = b""

    def copy(self, **changes: object) -> Engine:
        """Returns an engine of its own with the same plan, and with some of `load`'s options changed."""
        duplicate = Engine.__new__(Engine)
        duplicate.__setstate__({**self.__getstate__(), **changes})
        return duplicate

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": 1,
            "plan": self.plan,
            "metadata": self.metadata,
            "device": self.device,
            "check": self.check._asdict(),
            **self._options,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state["format"], 1, "engine")
        options = {key: value for key, value in state.items() if key not in ("format", "metadata", "check")}
        Engine.__init__(self, **options)
        self.metadata, self.check = state["metadata"], Check(**state.get("check", {}))

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._plan) / 1e6:.1f} MB, {self.built_by}"
        return f"<trtsafe.Engine on cuda:{self.device}, {state}>"


Engine.__module__ = "trtsafe"  # pickles name the public class, so they outlast moves of this file


def load(
    path: Path | bytes,
    device: Device = 0,
    *,
    plugins: Path | Iterable[Path] = (),
    allow_host_code: bool = False,
    graphs: bool = True,
    lanes: int = LANES,
    cache: bool = True,
    specialization: Specialization = "lazy",
) -> Engine:
    """Opens a plan. Given a GPU, one that cannot run there fails now.

    Args:
        path: A file, or the plan's bytes.
        device: The GPU, such as 1 or "cuda:1".
        plugins: Plugin libraries that the plan needs.
        allow_host_code: Lets a version-compatible plan run the code that it embeds. Only for a plan that you trust.
        graphs: Whether to replay recurring calls as CUDA graphs.
        lanes: The most calls that run at once. Each lane beyond the first is made only when it is needed.
        cache: Whether the kernels that TensorRT-RTX compiles are kept on disk for the next start.
        specialization: When TensorRT-RTX compiles kernels for a new shape: "lazy" in the background, while fallback
            kernels serve; "eager" within the call; or "none".
    """
    if isinstance(path, (str, os.PathLike)):
        plan, name = plans.read(path), os.fspath(path)
    else:
        plan, name = path, "The plan"
    options: dict[str, Any] = {"graphs": graphs, "lanes": lanes, "cache": cache, "specialization": specialization}
    engine = Engine(plan, device=device, plugins=plugins, allow_host_code=allow_host_code, name=name, **options)
    if driver.has_gpu():
        engine.open()
    return engine


def require_known_format(found: object, known: int, what: str) -> None:
    if found != known:
        raise EngineError(
            f"This {what} was saved in format {found!r}, which trtsafe {__version__} does not know. Upgrade trtsafe."
        )


def device_index(device: object) -> int:
    match = re.fullmatch(r"(?:cuda:)?([0-9]+)|cuda", str(device))
    if not match:
        raise InputError(f"device= takes a GPU's number, such as 0 or 'cuda:0', not {device!r}.")
    return int(match[1] or 0)


@atexit.register
def _unload_all() -> None:
    """Frees the engines while CUDA still works. An exit function of the user's that runs later loads its own again."""
    global _is_exiting
    _is_exiting = True
    for engine in list(_open_engines):
        engine.unload()


def _after_fork() -> None:
    """Sends a forked child's calls to the slow path, which explains the error, and replaces locks that may be held."""
    for engine in _open_engines:
        engine._shortcuts.clear()
        engine._opening = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
