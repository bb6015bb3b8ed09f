"""Opens compiled modules of format 1, whose pickles name the classes here. They become `fallback=False` ones."""

from __future__ import annotations

import gc
from contextlib import suppress
from functools import partial
from typing import Any

from .foreign import Module
from .optional import torch
from .pytorch.compiled.interface import Interface
from .pytorch.compiled.sealed import Hollow, Sealed, after_loading
from .pytorch.state.objects import submodule

__all__ = ["EngineModule", "Hollow", "Interface"]


class EngineModule(torch.nn.Module):
    """Holds a `runner` and its `interface`. The module that it stands for has `partial(forward, self)` as `forward`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        after_loading(state, self._upgrade)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._upgrade()(*args, **kwargs)

    def _upgrade(self) -> Sealed:
        """Seals the module that this one stands for, as `fallback=False` does."""
        # Nothing in the pickle leads from here to that module. A TorchScript one was replaced by this altogether.
        modules = [value for value in gc.get_objects() if issubclass(type(value), torch.nn.Module)]
        owner: Any = next((module for module in modules if self._stands_for(module)), self)
        vars(owner).pop("forward", None)
        for inner in list(owner.modules()):
            inner._modules.pop("trtsafe_engine", None)
        for weight in _whole_model(owner, modules).parameters():  # format 1 left them wanting gradients
            weight.requires_grad = False
        sealed = Sealed(owner, [(self.runner, self.interface)])
        sealed.seal()
        return sealed

    def _stands_for(self, module: Module) -> bool:
        forward = vars(module).get("forward")
        return isinstance(forward, partial) and any(argument is self for argument in forward.args)


def _whole_model(part: Module, modules: list[Module]) -> Module:
    """Finds the module that was compiled: the one from which a dropped weight's name leads to that weight."""
    held = (value for inner in part.modules() for value in vars(inner).values())
    hollow = next((value for value in held if isinstance(value, Hollow)), None)
    for module in modules:
        with suppress(Exception):
            if hollow and submodule(module, hollow.name) is hollow:
                return module
    return part
