"""What happens around the watched imports, and the loader's public functions.

Only TensorRT's own import may be refused. Any other import always runs, and gets the diagnosis if it fails.
"""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

from .. import FLAVOURS, QT_PACKAGES, hook
from ..errors import LoadError
from . import apply, binaries, cpp_runtime, dependencies, packages, pins, system
from .catalog import WINDOWS, group_of
from .checks import damaged_files
from .folders import forget
from .packages import ONNX_RUNTIME, Package
from .problems import BUILDER, FORBIDDEN, UNSOUND, Problem, no_tensorrt
from .status import Status, assess, provider_is_wanted
from .survey import FLAVOUR_VARIABLE, flavour_of, survey

if TYPE_CHECKING:
    from ..hook import Runner

# There is no lock, as one held across an import can deadlock. Every step is safe to repeat instead.
_applied: dict[str, Status] = {}


def configure(
    *,
    tensorrt: str | os.PathLike[str] | None = None,
    cuda: str | os.PathLike[str] | None = None,
    cudnn: str | os.PathLike[str] | None = None,
) -> None:
    """Pins installs, each by its root or its library folder. Call it before importing torch or TensorRT.

    Args:
        tensorrt: Where TensorRT's libraries must come from.
        cuda: The same for those of CUDA's libraries that the folder has.
        cudnn: The same for cuDNN.
    """
    forget()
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


def status() -> Status:
    """Tells which libraries are in use, or would be, with the reasons and any problems. Loads nothing."""
    from .pip_records import contradictions

    found = assess(survey(_flavour_in_use()))
    found.problems += [*contradictions(found.survey), *_too_old_for(found.survey.packages.get("torch"), found)]
    binaries.save()
    return found


def activate() -> Status:
    """Loads TensorRT's libraries now, for `ctypes` users. Raises `LoadError` if they cannot work."""
    found = _tensorrt_status()
    flavour = str(found.flavour)
    if found.blocking(flavour) or _apply(found, flavour).blocking(flavour):
        raise LoadError(_text(found.blocking(flavour)))
    return found


def import_tensorrt() -> ModuleType:
    """Imports the flavour that the program uses, else the one that is installed."""
    found = _tensorrt_status()
    package = found.survey.packages[str(found.flavour)]
    if package.hidden_by:
        raise LoadError(_text(found.blocking(package.name)))
    return import_module(package.module)


def before_import(module: str) -> Runner:
    """Prepares the libraries of a watched module, and returns what runs its import."""
    name = flavour_of(module)
    if name in QT_PACKAGES:
        forget()
        cpp_runtime.prefer_newer_than_that_of(name)
        return hook.unchanged
    if name in FLAVOURS:
        return _tensorrt_runner(module, _applied.get(name) or Status(survey(name), name))
    if name not in _applied:
        {"torch": _before_torch, "pycuda": _before_pycuda, ONNX_RUNTIME: _before_onnx_runtime}[name]()

    def run(_: ModuleType, body: Callable[[], None]) -> None:
        with _diagnosed(module, (ImportError, OSError), lambda: _why_it_failed(name)):
            body()

    return run


def _why_it_failed(name: str) -> list[Problem]:
    from .pip_records import overwritten_wheels

    found = Status(survey(), name)
    torch = found.survey.packages.get("torch") if name == "torch" else None
    return [*found.blocking(name), *(overwritten_wheels(torch) if torch else ()), *_too_old_for(torch, found)]


def _too_old_for(torch: Package | None, found: Status) -> Iterable[Problem]:
    has_loaded = "torch._C" in sys.modules
    return dependencies.missing_versions(torch, found.survey.read) if torch and not (WINDOWS or has_loaded) else ()


def _flavour_in_use() -> str | None:
    return next((name for name in list(_applied) if name in FLAVOURS), None)


def _tensorrt_status() -> Status:
    """Returns the status of the flavour in use, and raises if there is none."""
    in_use, asked = _flavour_in_use(), os.environ.get(FLAVOUR_VARIABLE)
    found = _applied[in_use] if in_use else Status(survey())
    if asked and not in_use and asked not in found.survey.flavours:
        raise LoadError(f"{FLAVOUR_VARIABLE} is {asked}, which is not an installed one of {', '.join(FLAVOURS)}.")
    if not found.flavour:
        raise LoadError(str(no_tensorrt()))
    return found


def _apply(found: Status, name: str, torch_follows: bool = False) -> Status:
    if name not in _applied and name in found.selection.admitted:
        if name not in ("torch", "pycuda") and not WINDOWS and "torch._C" not in sys.modules:
            dependencies.load_torchs_newer_copies(found.selection, name, torch_follows)
            binaries.save()
        found.problems += apply.load_for(found.selection, name)
        if name in FLAVOURS and not _flavour_in_use():
            apply.export_to_children(found.selection)
        _applied[name] = found
    return found


def _before_torch() -> None:
    """Loads and imports TensorRT if it is there and can work, and then loads torch's contested libraries."""
    forget()
    names = (flavour + part for flavour in FLAVOURS for part in ("", "_bindings"))
    if not any(map(packages.find, names)) and (WINDOWS or not os.environ.get(system.SEARCH_VARIABLE)):
        return  # nothing can come between torch and its own libraries
    found = Status(survey(_flavour_in_use()), "torch")
    package = found.survey.packages.get(str(found.flavour))
    if package and package.genuine and package.module not in sys.modules and _leaves_torch_free(found, package.name):
        try:
            if found.blocking(package.name) or _apply(found, package.name, torch_follows=True).blocking(package.name):
                raise LoadError(_text(found.blocking(package.name)))
            import_module(package.module)
        except (Exception, SystemExit) as error:
            _tell(f"TensorRT cannot be loaded, so torch goes on without it.\n{error}")
    _apply(found, "torch")


def _leaves_torch_free(found: Status, flavour: str) -> bool:
    """Whether TensorRT avoids the libraries of a torch that seems unable to load. torch may still find a way."""
    torch, selection = found.survey.packages.get("torch"), found.selection
    if not torch or "torch" in selection.admitted:
        return True
    needed = {group_of(name) for demand in torch.demands for name in demand.names}
    return not any(copy.group in needed for copy in selection.copies_for(flavour))


def _before_pycuda() -> None:
    found = Status(survey(_flavour_in_use()), "pycuda")
    if found.blocking("pycuda"):
        _tell(f"pycuda is imported without trtsafe's choice of libraries.\n{_text(found.blocking('pycuda'))}")
    elif _apply(found, "pycuda") and WINDOWS:
        apply.repair_cuda_path(found.selection)


def _before_onnx_runtime() -> None:
    """Loads the libraries of its TensorRT provider. That opens later, and without them a session falls back."""
    machine = survey(_flavour_in_use())
    if provider_is_wanted(machine):
        found = Status(machine, ONNX_RUNTIME)
        if found.blocking(ONNX_RUNTIME) or _apply(found, ONNX_RUNTIME).blocking(ONNX_RUNTIME, BUILDER):
            _tell(f"ONNX Runtime's TensorRT provider cannot work.\n{_text(found.blocking(ONNX_RUNTIME, BUILDER))}")


def _tensorrt_runner(module_name: str, found: Status) -> Runner:
    """Loads a flavour's libraries, and returns what runs the import of one of its modules."""
    name, selection = flavour_of(module_name), found.selection
    package = found.survey.packages.get(name)
    if not package or (module_name == name and package.module != name):
        return hook.unchanged  # the user's own module, or libraries without bindings
    if package.hidden_by:
        return _own_module_runner(found.blocking(name)) if module_name == name else hook.unchanged
    if not any(problem.verdict == FORBIDDEN for problem in found.blocking(name)):
        _apply(found, name)
    folders = apply.folders_for(selection, name) if name in _applied else []

    def refuse(verdict: str) -> None:
        if any(problem.verdict == verdict for problem in found.blocking(name)):
            raise LoadError(_text(found.blocking(name)))

    def diagnose() -> list[Problem]:
        return found.blocking(name) or list(damaged_files(selection, name, after_failure=True))

    def run(module: ModuleType, body: Callable[[], None]) -> None:
        refuse(FORBIDDEN)
        if module_name.endswith("_libs") and selection.replaces_own_libraries(name):
            return  # its body only loads libraries, and we have loaded the right ones
        with _diagnosed(module_name, (Exception,), diagnose, always=True), system.importing_tensorrt(folders):
            body()
        if not module_name.endswith("_libs"):
            refuse(UNSOUND)
        if module_name == package.module and found.blocking(BUILDER) and hasattr(module, "Builder"):
            vars(module)["Builder"] = _explaining_builder(module.Builder, found.blocking(BUILDER))

    return run


def _own_module_runner(problems: Sequence[Problem]) -> Runner:
    """Runs a user's module that shadows TensorRT. That may be intended, so only a missing attribute is explained."""

    def missing(attribute: str) -> None:
        raise LoadError.like(AttributeError(), f"There is no attribute {attribute!r}. {_text(problems)}")

    def run(module: ModuleType, body: Callable[[], None]) -> None:
        vars(module)["__getattr__"] = missing
        body()
        if all(name.startswith("__") and name != "__path__" for name in vars(module)):
            raise LoadError(_text(problems))

    return run


def _explaining_builder(real: Any, problems: Sequence[Problem]) -> type:
    """Wraps `Builder`, so that a missing builder resource is reported only when `Builder()` fails."""

    class Builder(real):
        def __init__(self, *args: object, **kwargs: object) -> None:
            try:
                super().__init__(*args, **kwargs)
            except Exception as error:
                raise LoadError.like(error, f"{error}\n{_text(problems)}") from error

    return Builder


@contextmanager
def _diagnosed(
    module: str, kinds: tuple[type[Exception], ...], diagnose: Callable[[], list[Problem]], always: bool = False
) -> Iterator[None]:
    """Adds the diagnosis to a real failure, in an error that the same handlers still catch."""
    try:
        yield
    except LoadError:
        raise
    except kinds as error:
        try:
            problems = diagnose()
            explained = LoadError.like(error, f"{module} failed to import: {error}\n{_text(problems)}".strip())
        except Exception:  # a bug in the diagnosis must not hide the real error
            raise error from None
        if problems or always:
            raise explained from error
        raise


def _text(problems: Iterable[Problem]) -> str:
    return "\n\n".join(dict.fromkeys(map(str, problems)))


def _tell(message: str) -> None:
    try:
        warnings.warn_explicit(f"trtsafe: {message}", RuntimeWarning, "trtsafe", 0)
    except RuntimeWarning:  # the program has made warnings errors
        import logging

        logging.getLogger("trtsafe").warning("trtsafe: %s", message)
