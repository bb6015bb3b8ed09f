"""TensorRT itself: the module, its messages, and the differences between versions, detected by attribute."""

from __future__ import annotations

import ctypes
import logging
import os
import threading
from functools import lru_cache
from typing import Any, Callable, Iterable, TypeVar

from ..errors import EngineError, LoadError
from ..foreign import (
    Dims,
    ICudaEngine,
    IErrorRecorder,
    IExecutionContext,
    ILogger,
    INetworkDefinition,
    IRuntimeConfig,
    Runtime,
    Severity,
)
from ..loader.activation import import_tensorrt
from ..loader.catalog import numbers
from ..quiet import no_warnings

Value = TypeVar("Value")
log = logging.getLogger("trtsafe.tensorrt")
_thread = threading.local()
_plugins: dict[str, object] = {}


@lru_cache(maxsize=None)
def bindings() -> Any:
    """Imports the TensorRT in use, and raises if it is too old to build or run with."""
    trt = import_tensorrt()
    if not hasattr(getattr(trt, "IExecutionContext", None), "execute_async_v3"):
        raise LoadError(
            f"Building and running need TensorRT 8.5 or later, and this is {getattr(trt, '__version__', trt)}. "
            "`import trtsafe` still loads it safely for your own code."
        )
    return trt


def is_rtx() -> bool:
    return "rtx" in bindings().__name__


def version() -> tuple[int, ...]:
    return numbers(bindings().__version__)


def is_before(major: int) -> bool:
    """Whether TensorRT is older than a major version. TensorRT-RTX counts from 1, and is as new as TensorRT 10."""
    return not is_rtx() and version() < (major,)


def native_instance_norm() -> object:
    """Returns the flag that tells the parser to do without its plugin, or None before TensorRT 8.6.1."""
    return getattr(getattr(bindings(), "OnnxParserFlag", None), "NATIVE_INSTANCENORM", None)


def has_precision_flags() -> bool:
    """Whether the builder has precision flags. TensorRT 11 and TensorRT-RTX compute in the graph's own dtypes."""
    return not is_rtx() and hasattr(bindings().BuilderFlag, "FP16")  # RTX 1.4 has the name, and rejects the flag


def is_strongly_typed(network: INetworkDefinition) -> bool:
    flag = getattr(bindings().NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return flag is not None and network.get_flag(flag)


def title() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {bindings().__version__}"


class CapturedLog:
    """Collects the errors that TensorRT reports on this thread. It returns only False or None itself."""

    def __init__(self, echo_level: int | None = None) -> None:
        self.errors: list[str] = []
        self.echo_level = echo_level

    def __enter__(self) -> CapturedLog:
        self._outer = getattr(_thread, "listener", None)
        if self._outer and self.echo_level is None:
            self.echo_level = self._outer.echo_level
        _thread.listener = self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.listener = self._outer

    def __str__(self) -> str:
        return "TensorRT says: " + "\n  ".join(list(dict.fromkeys(self.errors))[:6] or ["nothing."])


def _capture(severity: int, message: str) -> None:
    """Passes one of TensorRT's messages to this thread's `CapturedLog`, and to the Python logger."""
    listener = getattr(_thread, "listener", None)
    if listener is None:  # TensorRT has one logger per process, so this may be about the user's own objects
        log.log((logging.CRITICAL, logging.ERROR, logging.WARNING, logging.DEBUG, logging.DEBUG)[severity], message)
        return
    if severity <= 1:
        listener.errors.append(message.strip())
    if listener.echo_level is not None and 1 < severity <= listener.echo_level:
        log.warning(message)
    else:
        log.log(logging.INFO if severity <= 2 else logging.DEBUG, message)


def keep_forever(value: Value) -> Value:
    """Keeps alive what native code points at, even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@lru_cache(maxsize=None)
def logger() -> ILogger:
    """Returns the one logger, and registers NVIDIA's plugins with it."""
    trt = bindings()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Severity, message: str) -> None:
            _capture(int(severity), message)

    instance = keep_forever(Logger())
    if hasattr(trt, "init_libnvinfer_plugins") and trt.__name__ in ("tensorrt", "tensorrt_bindings"):
        trt.init_libnvinfer_plugins(instance, "")
    return instance


@lru_cache(maxsize=None)
def error_recorder() -> IErrorRecorder:
    """Returns the error recorder, which gets errors even if the program has given TensorRT its own logger first."""

    class Recorder(bindings().IErrorRecorder):  # type: ignore[misc]
        def report_error(self, code: object, message: str) -> bool:
            _capture(1, message)
            return False

        def get_num_errors(self) -> int:
            return 0

        def has_overflowed(self) -> bool:
            return False

        def clear(self) -> None:
            """Does nothing, as it keeps nothing."""

    return keep_forever(Recorder())


def load_plugins(paths: Iterable[str]) -> None:
    """Loads and registers each library, once."""
    logger()
    for path in paths:
        if path in _plugins:
            continue
        try:
            library = ctypes.CDLL(path)  # the older kind registers itself as it loads
        except OSError as error:
            raise EngineError(f"The plugin library {path} cannot be loaded: {error}") from error
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            with CapturedLog() as log:
                registered = bindings().get_plugin_registry().load_library(path)
                # One that does both has registered itself by now.
                if not registered and "already" not in str(log).lower():
                    raise EngineError(f"The plugin library {path} cannot be registered. {log}")
        _plugins[path] = library


def plugin_paths(plugins: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    listed = [plugins] if isinstance(plugins, (str, os.PathLike)) else plugins
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in listed)


def create_runtime(allow_host_code: bool) -> Runtime:
    runtime = bindings().Runtime(logger())
    runtime.error_recorder = error_recorder()
    if allow_host_code and hasattr(runtime, "engine_host_code_allowed"):
        runtime.engine_host_code_allowed = True
    return runtime


def create_context(engine: ICudaEngine, old_plan: bool, config: IRuntimeConfig | None = None) -> IExecutionContext:
    """Creates a context without memory for activations. An `old_plan` runs on the TensorRT 8 that it embeds."""
    if config is not None:
        return engine.create_execution_context(config)
    if old_plan and hasattr(engine, "create_execution_context_without_device_memory"):
        return _deprecated(engine.create_execution_context_without_device_memory)
    return engine.create_execution_context(bindings().ExecutionContextAllocationStrategy.USER_MANAGED)


def is_capturable(context: IExecutionContext, stream: int) -> bool:
    """Whether a context may run within a CUDA graph's capture. TensorRT-RTX tells, as it may allocate in a run."""
    return not is_rtx() or context.is_stream_capturable(stream)


def unsupported_gpu(name: str, capability: tuple[int, ...]) -> str | None:
    """Tells why this TensorRT cannot use a GPU at all, if that is known."""
    if is_rtx() and capability < (7, 5):
        return f"TensorRT-RTX needs a GPU from Turing on, and the {name} is older. TensorRT 8.6 still supports it."
    return None


def workspace_size(engine: ICudaEngine, old_plan: bool) -> int:
    if _takes_older(engine, old_plan, "device_memory_size", "device_memory_size_v2"):
        return _deprecated(lambda: engine.device_memory_size)
    return engine.device_memory_size_v2


def set_workspace(context: IExecutionContext, address: int, size: int, old_plan: bool) -> None:
    if _takes_older(context, old_plan, "device_memory", "set_device_memory"):
        _deprecated(lambda: setattr(context, "device_memory", address))
    else:
        context.set_device_memory(address, size)


def _takes_older(value: object, old_plan: bool, older: str, newer: str) -> bool:
    return not hasattr(type(value), newer) or (old_plan and hasattr(type(value), older))


def select_profile(context: IExecutionContext, profile: int, stream: int) -> bool:
    try:
        return context.set_optimization_profile_async(profile, stream) is not False
    except RuntimeError:  # how the bindings report it
        return False


def lacks_weights(engine: ICudaEngine, old_plan: bool) -> bool:
    """Whether an engine's plan was stripped of its weights, which TensorRT can do from version 10 on."""
    trt = bindings()
    if old_plan or not getattr(engine, "refittable", False):
        return False
    with CapturedLog():  # TensorRT takes the question for an error where nothing was stripped
        if hasattr(engine, "get_engine_stat"):
            return engine.get_engine_stat(trt.EngineStat.STRIPPED_WEIGHTS_SIZE) > 0
        return hasattr(trt, "Refitter") and bool(trt.Refitter(engine, logger()).get_missing_weights())


def aux_stream_count(engine: ICudaEngine) -> int:
    return getattr(engine, "num_aux_streams", 0)


def set_aux_streams(context: IExecutionContext, streams: list[int]) -> None:
    if streams:
        context.set_aux_streams(streams)


def aliased_input(engine: ICudaEngine, output: str, old_plan: bool) -> str | None:
    """Names the input in whose memory an output must lie, as a KV cache may from 10.15 on."""
    return (
        None if old_plan or not hasattr(engine, "get_aliased_input_tensor") else engine.get_aliased_input_tensor(output)
    )


def attach_profiler(context: IExecutionContext) -> dict[str, list[float]]:
    """Returns a table, to which each run of the context adds its layers' milliseconds."""
    times: dict[str, list[float]] = {}

    class Profiler(bindings().IProfiler):  # type: ignore[misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times.setdefault(layer_name, []).append(ms)

    context.profiler = Profiler()
    return times


def _deprecated(call: Callable[[], Value]) -> Value:
    with no_warnings(DeprecationWarning):
        return call()


def shape_of(dims: Dims) -> tuple[int, ...]:
    """Turns TensorRT's dimensions into a tuple. Those that it cannot tell have a length of -1, and become (-1,)."""
    return tuple(dims) if dims.__len__() >= 0 else (-1,)


def tensor_formats(engine: ICudaEngine, name: str, old_plan: bool) -> list[str]:
    """Describes a tensor's formats in words, as the lean runtime has no names. TensorRT 8 tells only the first."""
    if old_plan:
        return [engine.get_tensor_format_desc(name) or ""]
    return [engine.get_tensor_format_desc(name, index) or "" for index in range(engine.num_optimization_profiles)]


def profile_range(engine: ICudaEngine, name: str, profile: int, of_values: bool) -> tuple[tuple[int, ...], ...]:
    """Returns the min, opt and max shapes of an input, or the values of a shape tensor."""
    if not of_values:
        found = engine.get_tensor_profile_shape(name, profile)
    elif hasattr(engine, "get_tensor_profile_values"):
        found = engine.get_tensor_profile_values(profile, name)
    else:
        # TensorRT 8 returns only the first value of each bound.
        first = _deprecated(lambda: engine.num_bindings) // engine.num_optimization_profiles * profile
        found = _deprecated(lambda: engine.get_profile_shape_input(profile, first + engine.get_binding_index(name)))
    return tuple(tuple(bound) for bound in found)
