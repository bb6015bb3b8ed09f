"""The saved format of a compiled module: calls of `restore`, with a format number and plain data.

No internal class is part of the format, so any may move. `module.py` opens the older formats.
"""

from __future__ import annotations

import copyreg
import hashlib
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Mapping, Sequence

from . import trees
from .builder.check.rule import Rule
from .pytorch.compiled.binding import Interface
from .pytorch.compiled.config import Config
from .pytorch.compiled.dispatch import Dispatcher
from .pytorch.compiled.entries import CompiledEngine, EngineMetadata, Inputs
from .pytorch.compiled.extents import Extent
from .pytorch.compiled.no_fallback import BoundEngine, DroppedWeight, EnginesOnly, RefuseStateDict
from .pytorch.compiled.views import Operand, Permuted, Storage, View, Views
from .pytorch.reasons import Fallback, Reason
from .pytorch.state.guards import Guards
from .pytorch.state.objects import ForwardWrapper
from .runtime import signature
from .runtime.engine import require_known_format

FORMAT = 3
_BASES: dict[str, Any] = {"operand": Operand, "storage": Storage, "permuted": Permuted}
_NOT_SAVED = ("calibration", "hook")  # the user's data, and a function that may not pickle


def restore(format_number: int, kind: str, data: dict[str, Any]) -> object:
    """Recreates one of trtsafe's objects. The module that `data` refers to may not be fully loaded yet."""
    require_known_format(format_number, FORMAT, "compiled module")
    return _LOADERS[kind](data)


def _reduced(kind: str, save: Callable[[Any], dict[str, Any]], value: object) -> tuple[Any, ...]:
    return restore, (FORMAT, kind, save(value))


def _save_dispatcher(dispatcher: Dispatcher) -> dict[str, Any]:
    """Saves the options, and the engines of the module's present state."""
    config, states = dispatcher.controller.config, dispatcher.controller.states
    state = states.find(dispatcher.module) if states.engines() else None
    guards = state and (state.guards or Guards(dispatcher.module))
    lost = [name for name in _NOT_SAVED if config.options.get(name) is not None]
    return {
        "module": dispatcher.module,
        "replaced": dispatcher.replaced,
        "name": config.name,
        "options": {name: value for name, value in config.options.items() if name not in lost},
        "lost_option": next(iter(lost), config.lost_option),
        "background": config.background,
        "refusal": config.refusal and (config.refusal.reason.code, config.refusal.detail),
        "is_split": config.is_split,
        "takes_cpu_calls": config.takes_cpu_calls,
        "examples": None if config.examples is None else list(map(_save_inputs, config.examples)),
        "engines": [_save_engine(compiled) for compiled in state.engines()[::-1]] if state else [],
        "unguarded": states.unguarded,
        "weights": _digest_of_weights(guards) if guards else None,
    }


def _load_dispatcher(data: dict[str, Any]) -> Dispatcher:
    examples = None if data["examples"] is None else tuple(map(_load_inputs, data["examples"]))
    fields = ("name", "options", "background", "is_split", "takes_cpu_calls", "lost_option")
    refusal = data["refusal"] and Fallback(Reason[data["refusal"][0].upper()], data["refusal"][1])
    dispatcher = Dispatcher(Config(examples=examples, refusal=refusal, **{field: data[field] for field in fields}))
    _rejoin(dispatcher, data)
    dispatcher.controller.states.unguarded = data["unguarded"]
    if data["engines"]:
        # The engines belong to the loaded state, even if another Python or torch describes that differently.
        states, digest = dispatcher.controller.states, data["weights"]
        states.saved.append((lambda seen: _digest_of_weights(seen) == digest, list(map(_load_engine, data["engines"]))))
        after_loading(data, partial(_find_state, dispatcher))
    return dispatcher


def _find_state(dispatcher: Dispatcher) -> None:
    states = dispatcher.controller.states
    states.find(dispatcher.module)
    states.saved.clear()  # other weights were loaded than were saved


def _rejoin(wrapper: ForwardWrapper, data: Mapping[str, Any]) -> None:
    wrapper.module, wrapper.replaced = data["module"], data["replaced"]


def _digest_of_weights(guards: Guards) -> str:
    return hashlib.sha256(repr(sorted(set(guards.checksums()))).encode()).hexdigest()


def _save_engine(compiled: CompiledEngine) -> dict[str, Any]:
    return {
        "engine": compiled.engine,
        "inputs": _save_inputs(compiled.inputs),
        "rule": compiled.rule and tuple(compiled.rule),
        "metadata": compiled.metadata._asdict(),
    }


def _load_engine(data: Mapping[str, Any]) -> CompiledEngine:
    rule = data["rule"] and Rule(*data["rule"])
    return CompiledEngine(data["engine"], _load_inputs(data["inputs"]), rule, EngineMetadata(**data["metadata"]))


def _save_inputs(inputs: Inputs) -> dict[str, Any]:
    arguments = {name: _without_text(tree) for name, tree in inputs.interface.arguments.items()}
    result = trees.Constant(None)  # each call brings its own
    interface = _save_interface(inputs.interface._replace(arguments=arguments, result=result))
    return {
        "interface": interface,
        "kinds": list(inputs.kinds),
        "signature": inputs.signature.encode(),
        "autocast": inputs.autocast,
    }


class _Digest:
    """Replaces an argument that contains text, which may be a customer's data. It compares equal to that argument."""

    def __init__(self, text: str) -> None:
        self.text = text

    @classmethod
    def of(cls, value: object) -> _Digest:
        return cls(hashlib.sha256(repr(value).encode(errors="replace")).hexdigest())

    def __eq__(self, other: object) -> bool:
        return self.of(other).text == self.text


def _without_text(tree: trees.Tree) -> trees.Tree:
    if isinstance(tree, trees.Branch):
        items = {key: _without_text(item) for key, item in tree.items.items()}
        attributes = {
            name: items[name] if tree.items.get(name) is item else _without_text(item)
            for name, item in tree.attributes.items()
        }
        return trees.Branch(tree.kind, items, attributes)
    has_text = isinstance(tree, trees.Constant) and any(type(item) is str for _, item in trees.walk(tree.value))
    return trees.Constant(_Digest.of(tree[0])) if has_text and " at 0x" not in repr(tree) else tree


def _load_inputs(data: Mapping[str, Any]) -> Inputs:
    decoded = signature.embedded_in(data["signature"].encode())
    assert decoded
    return Inputs(_load_interface(data["interface"]), data["kinds"], decoded, data["autocast"])


def _save_interface(interface: Interface) -> dict[str, Any]:
    return {
        "arguments": {name: _save_tree(tree) for name, tree in interface.arguments.items()},
        "result": _save_tree(interface.result),
        "positions": list(interface.positions),
        "defaults": dict(interface.defaults),
        "settings": dict(interface.settings),
    }


def _load_interface(data: Mapping[str, Any]) -> Interface:
    arguments = {name: _load_tree(tree) for name, tree in data["arguments"].items()}
    return Interface(arguments, _load_tree(data["result"]), data["positions"], data["defaults"], data["settings"])


def _save_tree(tree: trees.Tree) -> tuple[Any, ...]:
    """Saves an attribute that is also an item, as in transformers' outputs, as None."""
    if isinstance(tree, trees.Slot):
        return "tensor", tree.position
    if isinstance(tree, trees.Constant):
        return ("digest", tree.value.text) if isinstance(tree.value, _Digest) else ("constant", tree.value)
    items = {key: _save_tree(item) for key, item in tree.items.items()}
    attributes = {
        name: None if tree.items.get(name) is item else _save_tree(item) for name, item in tree.attributes.items()
    }
    return "container", tree.kind, items, attributes


def _load_tree(data: Sequence[Any]) -> trees.Tree:
    if data[0] == "tensor":
        return trees.Slot(data[1])
    if data[0] != "container":
        return trees.Constant(_Digest(data[1]) if data[0] == "digest" else data[1])
    items = {key: _load_tree(item) for key, item in data[2].items()}
    attributes = {name: items[name] if item is None else _load_tree(item) for name, item in data[3].items()}
    return trees.Branch(data[1], items, attributes)


def _save_bound_engine(bound: BoundEngine) -> dict[str, Any]:
    return {
        "engine": bound.engine,
        "interface": _save_interface(bound.interface),
        "views": list(map(_save_views, bound.views)),
        "outputs": bound.outputs and list(map(tuple, bound.outputs)),
        "dtypes": bound.dtypes,
    }


def _load_bound_engine(data: Mapping[str, Any]) -> BoundEngine:
    outputs = data["outputs"] and list(map(Extent._make, data["outputs"]))
    views = list(map(_load_views, data["views"]))
    return BoundEngine(data["engine"], _load_interface(data["interface"]), views, outputs, data["dtypes"])


def _save_views(views: Views) -> dict[str, Any]:
    kinds = {kind: name for name, kind in _BASES.items()}
    saved = {position: (kinds[type(base)], tuple(base), where) for position, (base, where) in views.views.items()}
    return {"firsts": views.firsts, "views": saved, "layout": views.layout}


def _load_views(data: Mapping[str, Any]) -> Views:
    views = {position: View(_BASES[kind](*base), where) for position, (kind, base, where) in data["views"].items()}
    return Views(data["firsts"], views, data["layout"])


def _save_engines_only(wrapper: EnginesOnly) -> dict[str, Any]:
    return {
        "module": wrapper.module,
        "replaced": wrapper.replaced,
        "engines": list(map(_save_bound_engine, wrapper.bound_engines)),
        "has_changed": wrapper.has_changed(),
    }


def _load_engines_only(data: dict[str, Any]) -> EnginesOnly:
    wrapper = EnginesOnly(list(map(_load_bound_engine, data["engines"])))
    finish_engines_only(wrapper, data)
    return wrapper


def finish_engines_only(wrapper: EnginesOnly, data: dict[str, Any]) -> None:
    """Completes a loaded wrapper. It takes a new fingerprint, since another torch may give modules other attributes."""
    _rejoin(wrapper, data)
    if data["has_changed"]:
        wrapper.mark_changed()
    after_loading(data, wrapper.record_state)


def _save_dropped_weight(weight: DroppedWeight) -> dict[str, Any]:
    return {"name": weight.name, "shape": tuple(weight.shape), "dtype": weight.dtype, "device": weight.device}


class _Sentinel:
    """An object that is collected together with the unpickler's data."""


def after_loading(data: dict[str, Any], finish: Callable[[], object]) -> None:
    """Calls `finish` once the whole pickle is loaded. pickle has no hook for that, but holds `data` until then."""

    def quietly() -> None:
        with suppress(Exception):  # the load has failed, and says why
            finish()

    data["sentinel"] = sentinel = _Sentinel()
    weakref.finalize(sentinel, quietly).atexit = False


_LOADERS: dict[str, Callable[[dict[str, Any]], object]] = {
    "forward": _load_dispatcher,
    "forward without fallback": _load_engines_only,
    "dropped weight": lambda data: DroppedWeight(**data),
    "state_dict hook": lambda _: RefuseStateDict(),
}
copyreg.pickle(Dispatcher, partial(_reduced, "forward", _save_dispatcher))
copyreg.pickle(EnginesOnly, partial(_reduced, "forward without fallback", _save_engines_only))
copyreg.pickle(DroppedWeight, partial(_reduced, "dropped weight", _save_dropped_weight))
copyreg.pickle(RefuseStateDict, partial(_reduced, "state_dict hook", lambda _: {}))
