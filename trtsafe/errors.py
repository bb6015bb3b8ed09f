"""Every error that trtsafe raises on purpose."""


class TrtsafeError(Exception):
    """The base of the errors below."""


class LoadError(TrtsafeError, ImportError):
    """The CUDA and TensorRT libraries cannot be loaded as they are installed or pinned."""


class BuildError(TrtsafeError):
    """A model could not be built into an engine that agrees with it."""


class EngineError(TrtsafeError):
    """An engine could not be loaded, saved or run."""


class InputError(TrtsafeError, ValueError):
    """A call was refused. The engine is still usable."""
