"""Every private name of torch's that trtsafe uses. If one is gone, importing this raises, so no check is skipped."""

from __future__ import annotations

import sys
from functools import reduce
from importlib import import_module
from typing import Any

from .errors import LoadError
from .loader.catalog import numbers
from .optional import torch

# These are used where they are needed, on objects of these kinds.
ATTRIBUTES = {
    "module": """
        _apply _backward_hooks _buffers _forward_hooks _forward_pre_hooks _load_state_dict_pre_hooks _modules
        _parameters _state_dict_hooks
    """,
    "tensor": "_version",
    "operator": "_schema",
}
# A torch without one of these lacks its feature too.
COMPILED_CALL = "_compiled_call_impl"
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_VERSION = numbers(torch.__version__)


def _require(owner: object, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), import_module(owner) if isinstance(owner, str) else owner)
    except (AttributeError, ImportError) as error:
        raise LoadError(
            f"This version of trtsafe needs torch's private {path}, which torch {torch.__version__} lacks. Upgrade "
            "trtsafe, or install an earlier torch."
        ) from error


def _require_attributes() -> None:
    samples = {"module": torch.nn.Module(), "tensor": torch.Tensor, "operator": torch.ops.aten.relu.default}
    for kind, names in ATTRIBUTES.items():
        for name in names.split():
            _require(samples[kind], name)


_require_attributes()
DisableTorchFunction = _require(torch, "_C.DisableTorchFunction")
FakeTensor = _require("torch._subclasses", "FakeTensor")
StorageWeakRef = _require("torch.multiprocessing.reductions", "StorageWeakRef")
are_functorch_transforms_active = _require(torch, "_C._are_functorch_transforms_active")
disabled_torch_function = _require(torch, "_C._disabled_torch_function_impl")
dispatch_mode_count = _require(torch, "_C._len_torch_dispatch_stack")
function_mode_count = _require(torch, "_C._len_torch_function_stack")
function_modes = _require(torch, "overrides._get_current_function_mode_stack")
get_trace_graph = _require(torch, "jit._get_trace_graph")
global_forward_hooks = _require(torch, "nn.modules.module._global_forward_hooks")
global_forward_pre_hooks = _require(torch, "nn.modules.module._global_forward_pre_hooks")
tracing_state = _require(torch, "_C._get_tracing_state")
tree_map = _require("torch.utils._pytree", "tree_map")
_module_iterators = _require(torch, "_C._jit_debug_module_iterators")
_require(torch, "autograd.forward_ad._current_level")
_forward_ad = torch.autograd.forward_ad
_TorchDispatchMode = _require("torch.utils._python_dispatch", "TorchDispatchMode")

# For these, a torch without them has a public function that does the same, only slower.
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
# It gives PEP 509's version of a dict, which every write raises. Later Pythons have none, and their dicts are compared.
dict_version = (
    _require(torch, "_C._dynamo.guards.dict_version") if sys.version_info < (3, 12) and _VERSION >= (2, 4) else None
)
if _VERSION >= (2,):
    is_autocast_enabled = _require(torch, "_C._is_any_autocast_enabled")
else:

    def is_autocast_enabled() -> bool:
        return torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()


if _VERSION >= (2, 3):
    is_compiling = _require(torch, "compiler.is_dynamo_compiling")
else:
    is_compiling = _require(torch, "_utils.is_compiling") if _VERSION >= (2, 1) else bool  # 1.13 has no compiler


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc, valid-type]
    """torch's, without the import of Dynamo at its first operator, which would stall a call for seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def autocast_dtypes() -> tuple[Any, Any]:
    """Returns the type to which autocast is on, or None: for the GPU, and for the CPU."""
    if _VERSION >= (2, 4):
        gpu, cpu = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu"))
    else:
        gpu = torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype()
        cpu = torch.is_autocast_cpu_enabled() and torch.get_autocast_cpu_dtype()
    return gpu or None, cpu or None


def is_forward_ad_active() -> bool:
    return _forward_ad._current_level >= 0


def without_torch_compile(module: Any) -> Any:
    """Returns the module from under `torch.compile`."""
    return getattr(module, "_orig_mod", module)


def script_attributes(module: Any) -> list[tuple[str, object]]:
    """Lists the attributes that TorchScript keeps outside Python."""
    return _module_iterators(module._c)["named_attributes"]


def onnx_loggers() -> list[tuple[Any, str]]:
    """Lists the functions by which the tracing exporter prints its whole graph if it fails, as owner and name."""
    return [(home, name) for home, name in ((torch._C, "_jit_onnx_log"), (torch.onnx, "log")) if name in vars(home)]


def custom_onnx_symbolics() -> list[object]:
    """Lists the functions that `torch.onnx.register_custom_op_symbolic` has been given."""
    if not any(name.startswith("torch.onnx.") and name.endswith(".registration") for name in list(sys.modules)):
        return []
    registration = torch.onnx.register_custom_op_symbolic.__globals__["registration"]
    groups = list(_require(registration, "registry._registry").values())
    return [function for group in groups for function in _require(group, "_functions._overrides").values()]
