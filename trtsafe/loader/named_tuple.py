"""`typing.NamedTuple`, without the compiling of each annotation and constructor that took a sixth of a warm start."""

from operator import itemgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class NamedTuple(tuple):
        def __init_subclass__(cls):
            cls._fields = tuple(cls.__annotations__)
            cls._defaults = {field: vars(cls)[field] for field in cls._fields if field in vars(cls)}
            for index, field in enumerate(cls._fields):
                setattr(cls, field, property(itemgetter(index)))

        def __new__(cls, *values, **named):
            if len(values) < len(cls._fields):
                values += tuple(map({**cls._defaults, **named}.__getitem__, cls._fields[len(values) :]))
            return tuple.__new__(cls, values)

        def __getnewargs__(self):
            return tuple(self)

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            return tuple.__new__(type(self), map(changes.get, self._fields, self))


__all__ = ["NamedTuple"]
