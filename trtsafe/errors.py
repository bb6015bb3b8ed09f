"""Every error that trtsafe raises on purpose."""


class TrtsafeError(Exception):
    """The base of the errors below."""


class LoadError(TrtsafeError):
    """The CUDA and TensorRT libraries cannot be loaded as they are installed or pinned.

    Each one is also of the type that the import raises without trtsafe, and an `ImportError` wherever Python lets
    the two combine. It does not for `OSError`, which is why this class has neither as its base.
    """

    def __new__(cls, *args: object) -> "LoadError":
        return _load_error(ImportError, *args) if cls is LoadError else super().__new__(cls, *args)

    @staticmethod
    def like(plain: Exception, message: str) -> "LoadError":
        """Makes a `LoadError` that every handler of `plain` catches, with the attributes that such handlers read."""
        # With two faults, the diagnosis may be of the other one. Windows raises either of these for a DLL.
        error = _load_error(FileNotFoundError if type(plain) is OSError else type(plain), message)
        vars(error).update(vars(plain))
        for detail in ("name", "path", "errno", "winerror", "strerror", "filename"):
            if getattr(plain, detail, None) is not None:
                setattr(error, detail, getattr(plain, detail))
        return error

    def __str__(self) -> str:
        return Exception.__str__(self)

    def __reduce__(self) -> "tuple[object, ...]":
        return _load_error, (type(self).__bases__[1], *self.args)


def _load_error(kind: type, *args: object) -> LoadError:
    """Makes a `LoadError` that is also a `kind`, and if possible an `ImportError`."""
    try:
        both = type("LoadError", (LoadError, *dict.fromkeys([kind, ImportError])), {})
    except TypeError:
        both = type("LoadError", (LoadError, kind), {})
    error = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(both)  # type: ignore
    error.args = args
    return error


class BuildError(TrtsafeError):
    """A model could not be built into an engine that agrees with it."""


class EngineError(TrtsafeError):
    """An engine could not be loaded, saved or run."""


class InputError(TrtsafeError, ValueError):
    """A call was refused. The engine is still usable."""
