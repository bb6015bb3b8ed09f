"""Maps a module's arguments to an engine's inputs, and the engine's outputs to the module's result."""

from __future__ import annotations

import copy
from operator import itemgetter
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from ... import trees
from ...errors import InputError
from ...kinds import Args, Kwargs
from ...runtime.results import Outputs


class Interface(NamedTuple):
    """How a module's arguments and results map to an engine's tensors."""

    arguments: Mapping[Any, trees.Tree]  # each one's tree, by name; slots are numbered as the engine's inputs
    result: trees.Tree  # a tree, with slots numbered as the engine's outputs
    positions: Sequence[Any]  # the names of the arguments that may come by position
    defaults: Mapping[Any, Any]  # the value of an argument that is left out
    settings: Mapping[str, bool]  # the value of an argument that is None, from a transformers config


Bound = Callable[[Args, Kwargs], Any]


def bind(interface: Interface, input_count: int, run: Callable[..., Any]) -> Bound:
    """Makes a function that takes and returns what the module does. `run` is the engine, or a function like it."""
    read, fill = quick_reader(interface, input_count), trees.filler(interface.result, callers_own)

    def call(args: Args, kwargs: Kwargs) -> object:
        outputs = run(*read(args, kwargs))
        return fill(tuple(outputs) if type(outputs) is Outputs else (outputs,))

    return call


def quick_reader(interface: Interface, count: int) -> Bound:
    """Like `input_reader`, but it skips the checks where the arguments are exactly the engine's inputs."""
    read = input_reader(interface, count)
    slots = {name: tree.position for name, tree in interface.arguments.items() if isinstance(tree, trees.Slot)}
    flat = sorted(slots, key=slots.__getitem__) if len(slots) == len(interface.arguments) else None
    if not flat:
        return read
    by_position, by_name = count if flat == list(interface.positions[:count]) else None, itemgetter(*flat)

    def tensors_of(args: Args, kwargs: Kwargs) -> Sequence[Any]:
        if not args and len(kwargs) == count:
            try:
                return by_name(kwargs) if count > 1 else (by_name(kwargs),)
            except KeyError:
                pass
        return args if len(args) == by_position and not kwargs else read(args, kwargs)

    return tensors_of


def input_reader(interface: Interface, count: int) -> Bound:
    """Returns a function that extracts the engine's inputs from a call. It raises `InputError` if the rest differs."""
    arguments, _, positions, defaults, settings = interface
    readers = {name: trees.reader(tree, str(name)) for name, tree in arguments.items()}
    required = len(arguments)

    def effective(name: Any, value: object) -> object:
        return settings.get(name) if value is None else value

    def tensors_of(args: Args, kwargs: Kwargs) -> list[Any]:
        given = dict(zip(positions, args), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise InputError(
                f"Too many arguments were given, or one twice. The engine was built for {list(arguments)}."
            )
        tensors, seen = [None] * count, 0
        for name, value in given.items():
            if name in readers:
                readers[name](effective(name, value), tensors)
                seen += 1
            elif value is not (default := defaults.get(name)):
                if name not in defaults and name not in settings:  # it went to **kwargs, whose defaults no one can tell
                    new = [key for key, item in given.items() if key not in readers and item is not defaults.get(key)]
                    raise InputError(f"The engine was built without {new}. Give them in the examples too, by name.")
                trees.reader(trees.Constant(effective(name, default)), str(name))(effective(name, value), tensors)
        for name in (name for name in arguments if name not in given) if seen < required else ():
            if not isinstance(arguments[name], trees.Constant):
                raise InputError(f"Argument {name} is missing. The engine was built for {list(arguments)}.")
            readers[name](effective(name, defaults.get(name)), tensors)
        return tensors

    return tensors_of


def callers_own(value: object) -> object:
    """Copies a non-tensor result, so that the caller may modify it."""
    try:
        return copy.copy(value)
    except TypeError:  # a lock, or an open file
        return value
