"""Runs a callback before named modules load. Knows nothing of CUDA."""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Collection, Mapping, Sequence

    # The callback returns a runner, which gets the module and the function that executes its body.
    Runner = Callable[[ModuleType, Callable[[], None]], None]

_searching: set[tuple[int, str]] = set()


def unchanged(module: ModuleType, body: Callable[[], None]) -> None:
    body()


def install(names: Collection[str], callback: Callable[[str], Runner], advice: Mapping[str, str]) -> None:
    """Watches `names`. `advice` is added to the error of importing a module that is not installed."""
    uninstall()
    sys.meta_path.insert(0, _Finder(names, callback, advice))


def uninstall() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != __name__]


def find_unhooked(
    name: str, path: Sequence[str] | None = None, target: ModuleType | None = None, skip: object = None
) -> ModuleSpec | None:
    """Asks every finder but `skip`, editable installs' too. Other hooks delegate like this, hence the guard."""
    key = (get_ident(), name)
    _searching.add(key)
    try:
        for finder in list(sys.meta_path):
            spec = finder.find_spec(name, path, target) if finder is not skip and hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None
    finally:
        _searching.discard(key)


class _Finder:
    """Finds the named modules through the other finders, and gives them a `_Loader`."""

    def __init__(self, names: Collection[str], callback: Callable[[str], Runner], advice: Mapping[str, str]) -> None:
        self._names = {*names, *advice}
        self._callback = callback
        self._advice = advice

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or (get_ident(), name) in _searching:
            return None
        spec = find_unhooked(name, path, target)
        if name in self._advice:
            is_an_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # a probe has to get None
            if spec is None and is_an_import:
                raise ModuleNotFoundError(f"No module named {name!r}. {self._advice[name]}", name=name)
            return spec
        # Libraries probe with `find_spec`, so nothing may happen until the module is created.
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    """Calls back before a module is created, and has the runner that it gets execute it."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[str], Runner]) -> None:
        self._real: Any = spec.loader
        self._spec = spec
        self._callback = callback
        self._runner: Runner = unchanged
        self._finished_spec: ModuleSpec | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self.__dict__.get("_real"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        was_imported = spec.name in sys.modules
        self._runner = self._callback(spec.name)
        if not was_imported and spec.name in sys.modules:  # the callback imported it
            module = sys.modules[spec.name]
            self._finished_spec = module.__spec__
            return module
        return self._real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        # `importlib.resources` and `pkg_resources` need the real loader.
        self._spec.loader = module.__loader__ = self._real
        if self._finished_spec:
            module.__spec__ = self._finished_spec
        else:
            self._runner(module, lambda: self._real.exec_module(module))
