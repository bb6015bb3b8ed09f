"""What happens before torch, pycuda, ONNX Runtime or TensorRT is imported, and the loader's public functions."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable

from .. import FLAVOURS
from ..errors import LoadError
from . import apply, packages, pins, system
from .catalog import WINDOWS, group_of
from .folders import listing
from .plan import FLAVOUR_VARIABLE, Plan, flavour_of
from .problems import BUILDER, Problem

if TYPE_CHECKING:
    from ..hook import Runner

# There is no lock, as one held across an import can deadlock. Every step is safe to repeat instead.
_applied: dict[str, Plan] = {}
_warned: set[str] = set()


def configure(
    *,
    tensorrt: str | os.PathLike[str] | None = None,
    cuda: str | os.PathLike[str] | None = None,
    cudnn: str | os.PathLike[str] | None = None,
) -> None:
    """Pins installs, each by its root or its library folder. Call it before importing torch or TensorRT."""
    listing.cache_clear()
    given = {"tensorrt": tensorrt, "cuda": cuda, "cudnn": cudnn}
    paths = {kind: pins.make_pin(kind, path, "configure()").path for kind, path in given.items() if path is not None}
    imported = [name for name in FLAVOURS if name in _applied or name in sys.modules]
    if imported and any(pins.configured.get(kind) != path for kind, path in paths.items()):
        raise LoadError(
            f"configure() comes too late: {imported[0]} has loaded its libraries, and importing torch loads it too. "
            "Call configure() straight after `import trtsafe`."
        )
    pins.configured.update(paths)
    os.environ.update({pins.variable(kind): path for kind, path in paths.items()})


def status() -> Plan:
    """The libraries in use, or those that would be, with the reasons and any problems. Loads nothing."""
    return Plan(_flavour_in_use(), apply.preloaded)


def activate() -> Plan:
    """Loads TensorRT's libraries now, for `ctypes` users. Raises `LoadError` if they cannot work."""
    return _apply(_require_flavour())


def import_tensorrt() -> ModuleType:
    """The flavour that the program imported, else the one that is installed."""
    flavour = _require_flavour()
    if flavour in sys.modules or packages.is_installed(flavour):
        return importlib.import_module(flavour)
    return importlib.import_module(f"{flavour}_bindings")


def before_import(module: str) -> Runner:
    name = flavour_of(module)
    if name in FLAVOURS:
        return _tensorrt_runner(module, _apply(name))
    if name == "pycuda":
        plan = _apply(name)
        if WINDOWS:
            apply.repair_cuda_path(plan)
    elif name == "torch":
        _before_torch()
    else:
        _before_onnxruntime()
    return lambda module, body: body()


def _flavour_in_use() -> str | None:
    imported = (name for name in FLAVOURS if name in sys.modules or f"{name}_bindings" in sys.modules)
    return next((name for name in _applied if name in FLAVOURS), None) or next(imported, None)


def _require_flavour() -> str:
    asked = os.environ.get(FLAVOUR_VARIABLE)
    flavour = _flavour_in_use() or asked
    present = [name for name in FLAVOURS if name == flavour or not flavour]
    present = [name for name in present if name in sys.modules or packages.has_flavour(name)]
    if present:
        return present[0]
    if asked:
        raise LoadError(f"{FLAVOUR_VARIABLE} is {asked}, which is not an installed one of {', '.join(FLAVOURS)}.")
    from .report import NO_TENSORRT

    raise LoadError(str(NO_TENSORRT))


def _apply(name: str) -> Plan:
    if name not in _applied:
        plan = _applied.get(str(_flavour_in_use()))
        if name in FLAVOURS or not plan or not plan.still_holds_for(name):
            plan = Plan(name if name in FLAVOURS else _flavour_in_use(), apply.preloaded)
        blocking = plan.blocking(name)
        if blocking:
            raise LoadError("\n\n".join(map(str, blocking)), name=name)
        apply.load_for(plan, name)
        if not any(flavour in _applied for flavour in FLAVOURS):
            apply.export_to_children(plan)
        _applied[name] = plan
    return _applied[name]


def _before_torch() -> None:
    if not any(map(packages.has_flavour, FLAVOURS)):
        return
    try:
        import_tensorrt()
    except Exception as error:  # whatever is wrong with TensorRT, torch must still import
        if "torch" not in _warned:
            _warned.add("torch")
            message = f"trtsafe: TensorRT cannot be loaded, so torch goes on without it.\n{error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    _apply("torch")


def _before_onnxruntime() -> None:
    """It opens cuDNN and TensorRT by name later, and whichever copies it finds would then serve torch too."""
    for name in ("torch", *(flavour for flavour in FLAVOURS[:1] if packages.has_flavour(flavour))):
        try:
            _apply(name)
        except LoadError:
            continue  # reported if that package is imported; ONNX Runtime may not need it


def _tensorrt_runner(module_name: str, plan: Plan) -> Runner:
    name = flavour_of(module_name)

    def run(module: ModuleType, body: Callable[[], None]) -> None:
        if module_name.endswith("_libs") and _would_load_rivals(plan, name):
            return  # its body only loads libraries, and the plan has loaded the right ones
        try:
            with system.importing_tensorrt(apply.folders_for(plan, name)):
                body()
        except LoadError:
            raise
        except Exception as error:
            cause = f"{module_name} failed to import: {error}"
            raise LoadError(str(Problem((), cause, "Run `trtsafe doctor` to see the libraries.")), name=name) from error
        if module_name == name and hasattr(module, "Builder"):
            for problem in plan.blocking(BUILDER):
                _explain_failure(module.Builder, problem)

    return run


def _would_load_rivals(plan: Plan, name: str) -> bool:
    own = plan.packages[name].self_loaded if name in plan.packages else ()
    chosen = {path: plan.choice.get(group) for path in own for group in [group_of(os.path.basename(path))] if group}
    return any(not copy or copy.folder != os.path.realpath(os.path.dirname(path)) for path, copy in chosen.items())


def _explain_failure(builder: Any, problem: Problem) -> None:
    """Programs that only run engines are fine, so the error waits until `Builder()` does fail."""
    construct = builder.__init__

    def explained(self: object, *args: object, **kwargs: object) -> None:
        try:
            construct(self, *args, **kwargs)
        except Exception as error:
            raise LoadError(str(problem)) from error

    builder.__init__ = explained
