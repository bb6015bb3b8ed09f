"""Guards on a module's state: a record of it that is quick to compare with the module as it is now."""

from __future__ import annotations

import hashlib
import pickle
import random
import zlib
from collections import deque
from contextvars import ContextVar
from functools import partial
from itertools import compress
from operator import attrgetter, is_, ne
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any, Callable, Collection, NamedTuple, Sequence

import numpy as np

from ...foreign import Array, Module, Tensor, TorchDevice
from ...optional import torch
from ...runtime.engine import Engine
from ...torch_private import FakeTensor, dict_version, script_attributes
from ..reasons import Fallback, Reason
from . import objects, output_attributes, weights
from .own_code import class_members, code_mark, mark_of, own_classes
from .samples import Samples

# Hooks from these modules only help to compute the result, so they may go into an engine.
_LIBRARY_HOOKS = ("torch.nn.utils.", "torch.export.", "torch._export.", "transformers.utils.output_capturing")
_version_of, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")
_is_grad_enabled = torch.is_grad_enabled
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_ABSENT = object()
ANY_ATTRIBUTE = "*"


class Change(NamedTuple):
    """One difference from the guarded state. `table` is None unless an entry of a dict was set to a new value."""

    path: str
    table: dict[Any, Any] | None = None
    key: object = None


class Guards:
    """Records a shallow copy of each container under `root`, and the version counter of each tensor.

    The root's own hooks are left out, since they run outside its `forward`. `obstacle` tells why no engine can
    replace `root` in this state, if there is a reason. With `watch`, or after `verify`, writes through `.data` count.
    `unguarded` has the paths of output attributes, which are left out.
    """

    def __init__(self, root: object, watch: bool = True, unguarded: Sequence[str] = ()) -> None:
        self.obstacle: Fallback | None = None
        self.unguarded = unguarded
        self.tensors: list[Tensor] = []
        self.samples, self.is_watched = Samples(()), False
        if isinstance(root, torch.nn.Module):
            objects.unwrap_shallow_copies(root)
        owners = output_attributes.locate(root, unguarded).values()
        skipped = {(id(vars(owner)), name) for owner, name in owners}
        self.walk = list(objects.reachable(root, skipped_attributes=skipped))
        self._paths = {id(value): path for path, value, _ in self.walk}
        self._probes: list[tuple[str, Callable[[], object], object]] = []  # for what has no quicker way
        self._checksums: dict[int, int] = {}
        self._lines: list[tuple[str, object, list[tuple[object, object]]]] | None = None
        self._modules = [value for _, value, _ in self.walk if isinstance(value, torch.nn.Module)]
        containers = [value for _, value, _ in self.walk if isinstance(value, (dict, list, set, deque))]
        for owner, _ in owners:  # its attributes cannot be compared as one dict
            containers = [container for container in containers if container is not vars(owner)]
            self._probe(self._paths.get(id(owner), ""), partial(_attribute_identities, vars(owner), skipped))
        self.hooks = [table for module in self._modules if module is not root for table in self._hook_tables(module)]
        containers += [*self.hooks, *self._watch_classes()]
        hooks = [hook for table in self.hooks for hook in table.values()]
        self._collectors = {variable for hook in hooks for variable in _context_variables(hook)}
        for path, value, _ in self.walk:
            self._note(path, value)
        if watch:
            self._watch()
        self._empty = [container for container in containers if not container]
        self._dicts = [container for container in containers if container and isinstance(container, dict)]
        self._dict_versions = dict_version and list(map(dict_version, self._dicts))
        self._dict_copies = list(map(dict, self._dicts))
        self._others = [container for container in containers if container and not isinstance(container, dict)]
        self._other_copies = list(map(_shallow_copy, self._others))
        self._counters = list(map(weights.version_counter, self.tensors))
        self._versions = list(map(_version_of, self._counters))
        self._addresses = weights.addresses(self.tensors)
        self._classes = list(map(type, self._modules))
        # Dicts are equal in any order, and a Sequential's order counts.
        self._sequences = [module._modules for module in self._modules if isinstance(module, torch.nn.Sequential)]
        self._orders = list(map(list, self._sequences))

    def _watch(self) -> None:
        for tensor in self.tensors:
            weights.watch(tensor)
        self.is_watched = True

    def _watch_classes(self) -> list[Any]:
        """Copies the attributes of the program's own classes, and returns the containers among them."""
        self._own_classes = own_classes(type(value) for _, value, _ in self.walk)
        self._class_tables = list(map(vars, self._own_classes))
        self._class_copies = list(map(dict, self._class_tables))
        containers = {
            f"{kind.__name__}.{name}": member
            for kind, table in zip(self._own_classes, self._class_copies)
            for name, member in class_members(table).items()
            if type(member) in (dict, list, set) and id(member) not in self._paths
        }
        self._paths.update({id(member): path for path, member in containers.items()})
        return list(containers.values())

    def _hook_tables(self, module: Module) -> list[dict[int, object]]:
        tables = [vars(module)[name] for name in objects.FORWARD_HOOKS]
        path = self._paths[id(module)]
        self._paths.update({id(table): f"{path}'s hooks" for table in tables})
        if not all(is_library_hook(hook) for table in tables for hook in table.values()):
            self.obstacle = Fallback(Reason.HOOK, f"{path!r}.")
        return tables

    def _note(self, path: str, value: object) -> None:
        """Adds a guard for a value that is no container, or records that it rules out an engine."""
        if isinstance(value, torch.Tensor):
            if weights.count_writes(value):
                self.tensors.append(value)
            elif not isinstance(value, FakeTensor):  # those only describe a tensor
                detail = f"A change to {path!r} could not be seen, as it is no ordinary tensor."
                self.obstacle = Fallback(Reason.UNREADABLE_STATE, detail)
        elif isinstance(value, Engine) or (isinstance(value, objects.ForwardWrapper) and not value.has_weights):
            self.obstacle = Fallback(Reason.HOLDS_ENGINE)
        elif isinstance(value, np.ndarray):
            self._probe(path, partial(_array_mark, value))
        elif isinstance(value, _GENERATORS):
            self._probe(path, partial(_generator_mark, value))
        elif isinstance(value, torch.jit.ScriptModule):
            for tensor in (*value.parameters(recurse=False), *value.buffers(recurse=False)):
                self._paths[id(tensor)] = path
                self._note(path, tensor)
            self._probe(path, partial(_script_attributes, value))
        elif isinstance(value, CellType) or (
            objects.slot_names(value) and not isinstance(value, objects.ForwardWrapper)
        ):
            self._probe(path, partial(_member_identities, value))

    def _probe(self, path: str, read: Callable[[], object]) -> None:
        self._probes.append((path, read, read()))

    def hold(self) -> bool:
        """Whether all guards hold, except the weight samples. This runs at every call, so all its loops run in C."""
        try:
            are_unwritten = dict_version and list(map(dict_version, self._dicts)) == self._dict_versions
            return (
                not any(self._empty)
                and (are_unwritten or self._dicts == self._dict_copies)
                and self._others == self._other_copies
                and self.weights_hold()
                and list(map(type, self._modules)) == self._classes
                and self._class_tables == self._class_copies
                and list(map(list, self._sequences)) == self._orders
                and not (self._probes and any(read() != seen for _, read, seen in self._probes))
            )
        except Exception:  # a replaced tensor or array was compared with the old one
            return False

    def weights_hold(self) -> bool:
        """Whether no tensor has moved, and no write to one is known."""
        versions = list(map(_version_of, self._counters))
        return versions == self._versions and weights.addresses(self.tensors) == self._addresses

    def take_samples(self) -> None:
        self.samples = Samples(self.tensors)

    def samples_hold(self) -> bool:
        """Like `weights_hold`, but it also reads the samples, which waits for the GPU."""
        return self.weights_hold() and (self.samples.hold() or self._note_unseen_write())

    def verify(self) -> bool:
        """Like `weights_hold`, but it also sums all the values again. From now on the tensors are watched."""
        if not self.weights_hold():
            return False
        self._watch()
        return weights.checksums(self.tensors) == self.checksums() or self._note_unseen_write()

    def _note_unseen_write(self) -> bool:
        self._versions = [-1] * len(self.tensors)
        return False

    def requires_grad(self) -> bool:
        return any(map(_requires_grad, self.tensors))

    def needs_torch(self) -> Reason | None:
        """Returns why this thread's call has to run eagerly, even though an engine may exist for this state."""
        if _is_grad_enabled() and self.requires_grad():
            return Reason.REQUIRES_GRAD
        if self._collectors and any(variable.get(None) for variable in self._collectors):
            return Reason.RECORDED
        return None

    def changes(self) -> list[Change]:
        """Lists what differs now. Unlike in `hold`, an equal object in the place of another counts."""
        marks = zip(map(_version_of, self._counters), weights.addresses(self.tensors))
        written = compress(self.tensors, map(ne, marks, zip(self._versions, self._addresses)))
        found = [Change(self._paths[id(tensor)]) for tensor in written]
        found += [Change(path) for path, read, seen in self._probes if read() != seen]
        for kind, table in zip(self._own_classes, self._class_copies):
            names = _changed_keys(class_members(dict(vars(kind))), class_members(table))
            found += [Change(f"{kind.__name__}.{name}") for name in names]
        emptied: Any = (
            (container, {} if isinstance(container, dict) else ()) for container in self._empty if container
        )
        for now, before in (*emptied, *zip(self._dicts, self._dict_copies), *zip(self._others, self._other_copies)):
            path = self._paths[id(now)]
            if not isinstance(now, dict):
                is_same = now == before if isinstance(now, set) else _are_identical(now, before)
                found += [] if is_same else [Change(path)]
            elif not (now.keys() == before.keys() and _are_identical(now.values(), before.values())):
                for key in _changed_keys(now, before):
                    found.append(Change(objects.join(path, key), now if key in now else None, key))
        return found

    def copy_of(self, table: dict[Any, Any]) -> dict[Any, Any]:
        """Returns the recorded contents of a dict, which are empty for an unknown one."""
        return next(compress(self._dict_copies, map(partial(is_, table), self._dicts)), {})

    def placement(self) -> tuple[tuple[TorchDevice, Sequence[int]], ...]:
        """Returns each tensor's device and strides. They affect the results' layout, but not their values."""
        return tuple((tensor.device, tensor.stride()) for tensor in self.tensors)

    def attribute_of(self, change: Change) -> str:
        """Returns the path of what has changed. For an entry of a plain dict, that is the dict's."""
        holder = self._paths.get(id(change.table), "")
        is_a_modules = change.table is None or any(self._paths[id(module)] == holder for module in self._modules)
        return change.path if is_a_modules else holder

    def checksums(self, earlier: Guards | None = None) -> list[int]:
        """Returns a checksum of each tensor.

        It reuses those of `earlier`, if none of its tensors has been written since.
        """
        if len(self._checksums) < len(self.tensors):
            can_lend = earlier and (earlier.is_watched or not self.is_watched) and earlier.samples_hold()
            sums = dict(earlier._checksums) if earlier and can_lend else {}
            missing = [tensor for tensor in self.tensors if id(tensor) not in sums]
            sums.update(zip(map(id, missing), weights.checksums(missing)))
            self._checksums = {id(tensor): sums[id(tensor)] for tensor in self.tensors}
        return [self._checksums[id(tensor)] for tensor in self.tensors]

    def description(self, ignoring: Sequence[str] = ()) -> str:
        """Describes the state independently of the device, without the attributes at these paths.

        The description is computed once, at the first call.
        """
        if self._lines is None:
            self._lines = self._describe()
        if not ignoring:
            return repr(self._lines)
        kept = (line for line in self._lines if not lies_within(line[0], ignoring))
        return repr(
            [
                (path, identity, [pair for pair in members if not lies_within(objects.join(path, pair[0]), ignoring)])
                for path, identity, members in kept
            ]
        )

    def fingerprint(self, ignoring: Sequence[str] = ()) -> bytes:
        return hashlib.sha256(self.description(ignoring).encode(errors="replace")).digest()

    def _describe(self) -> list[tuple[str, object, list[tuple[object, object]]]]:
        """Gives each object a line: its path, what sets it apart, and its members."""

        def reference(member: object) -> object:
            if isinstance(member, tuple) and all(isinstance(item, objects.VALUES) for item in member):
                return member
            return repr(member) if isinstance(member, objects.VALUES) else [self._paths.get(id(member))]

        sums = zip(self.tensors, self.checksums())
        described: list[tuple[object, object, Sequence[tuple[object, object]]]] = []
        described += [(tensor, (tensor.dtype, tensor.shape, checksum), ()) for tensor, checksum in sums]
        described += [(table, list(map(type, table.values())), ()) for table in self.hooks]
        described += [
            (value, type(value) if type(value) is dict else identity_of(value, members), members)
            for _, value, members in self.walk
        ]
        classes = zip(self._own_classes, map(class_members, self._class_copies))
        lines: list[Any] = [("", (kind, mark_of(table)), []) for kind, table in classes]
        lines += [(path, "unguarded", []) for path in self.unguarded]
        return lines + [
            (self._paths[id(value)], identity, [(key, reference(member)) for key, member in members])
            for value, identity, members in described
        ]


def lies_within(path: str, attributes: Sequence[str]) -> bool:
    """Whether a path is that of one of the attributes, or of something that it holds."""
    return any(attribute in (path, ANY_ATTRIBUTE) or path.startswith(f"{attribute}.") for attribute in attributes)


def is_library_hook(hook: object) -> bool:
    owners = (hook, *type(hook).__mro__)
    return any(str(getattr(owner, "__module__", "")).startswith(_LIBRARY_HOOKS) for owner in owners)


def _context_variables(hook: object) -> list[ContextVar[Any]]:
    """Lists the context variables that a hook reads. Whoever sets one expects the hook to report there."""
    named = map(hook.__globals__.get, hook.__code__.co_names) if isinstance(hook, FunctionType) else ()
    held = (each for value in named for each in (value, *getattr(value, "__dict__", {}).values()))
    return [value for value in held if type(value) is ContextVar]


def _shallow_copy(container: Any) -> Any:
    return next(kind for kind in (list, set, deque) if isinstance(container, kind))(container)


def _changed_keys(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    return [key for key in {**before, **now} if now.get(key, _ABSENT) is not before.get(key, _ABSENT)]


def _are_identical(now: Collection[object], before: Collection[object]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _array_mark(array: Array) -> object:
    return array.dtype, array.shape, zlib.crc32(array.tobytes())


def _generator_mark(generator: Any) -> object:
    """Returns a digest of a generator's state. `SystemRandom` has no state, and never repeats."""
    if isinstance(generator, random.SystemRandom):
        return generator.random()
    is_torchs = isinstance(generator, torch.Generator)
    return zlib.crc32(generator.get_state().numpy() if is_torchs else pickle.dumps(generator))


def _member_identities(value: object) -> list[int]:
    return [id(member) for _, member in objects.members(value)]


def _attribute_identities(table: dict[str, object], skipped: Collection[tuple[int, str]]) -> dict[str, int]:
    return {name: id(value) for name, value in table.copy().items() if (id(table), name) not in skipped}


def _script_attributes(module: Module) -> list[object]:
    attributes = script_attributes(module)
    return [value if isinstance(value, (*objects.VALUES, list, tuple)) else _type_of(value) for _, value in attributes]


def _type_of(value: object) -> type:
    """Returns a value's type, which for a tensor is the same before and after it is watched."""
    return weights.Watched if type(value) in weights.ORDINARY_TENSORS else type(value)


def identity_of(value: object, members: Sequence[object]) -> object:
    """Returns what distinguishes an object, besides its members."""
    if isinstance(value, np.ndarray):
        return _array_mark(value)
    if isinstance(value, FunctionType):
        return value.__module__, value.__qualname__, code_mark(value.__code__)
    if isinstance(value, torch.jit.ScriptModule):
        return value.original_name, _script_attributes(value)
    if members or isinstance(value, (torch.Tensor, torch.fx.Graph)):
        return _type_of(value)
    if isinstance(value, BuiltinFunctionType):  # whose `repr` has an address
        return type(value), value.__module__, value.__name__
    return repr(value)
