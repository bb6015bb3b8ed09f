"""What scripts use to define converters. Conversion goes through ONNX, so a converter is noted and never called."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from typing import Any, Callable, Iterator, NoReturn, TypeVar

from ..errors import BuildError

Function = TypeVar("Function", bound=Callable[..., Any])
CONVERTERS: dict[object, dict[str, Any]] = {}  # by the method that each is for
MODULE_TESTS: list[object] = []
_WAY_OUT = "convert with torch2trt itself, and pass the result to trtsafe.wrap()."
_named: set[str] = set()  # in a warning


def tensorrt_converter(
    method: object, is_real: bool = True, enabled: bool = True, imports: object = ()
) -> Callable[[Function], Function]:
    """Notes a converter, so that a conversion can say that it was not used."""

    def register(converter: Function) -> Function:
        if enabled:
            name = method if isinstance(method, str) else getattr(method, "__qualname__", repr(method))
            CONVERTERS[method] = {"converter": converter, "is_real": is_real, "method_str": name}
        return converter

    return register


def add_module_test(*args: object, **kwargs: object) -> Callable[[Function], Function]:
    """Leaves a converter's test as it is. Only torch2trt's own test runner calls those."""
    return lambda make_module: make_module


def get_conversion_context() -> None:
    """Returns None, as torch2trt does whenever no converter is running."""


def get_arg(ctx: Any, name: str, pos: int, default: object) -> object:
    """Returns an argument of the call that a converter is given."""
    by_position = ctx.method_args[pos] if pos < len(ctx.method_args) else default
    return ctx.method_kwargs.get(name, by_position)


@contextmanager
def unused() -> Iterator[None]:
    """Surrounds a conversion. It warns of each converter once, and points a failure to `wrap`."""
    names = [str(entry["method_str"]) for entry in CONVERTERS.values()]
    new = [name for name in names if name not in _named]
    if new:
        _named.update(new)
        message = f"trtsafe converts through ONNX, and does not call your converters for {', '.join(new)}."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    try:
        yield
    except BuildError as error:
        if not names:
            raise
        advice = f"Your converters for {', '.join(names)} were not called. If the model needs them, {_WAY_OUT}"
        raise BuildError(f"{error}\n{advice}") from error


def _only_in_torch2trt(name: str) -> type:
    """Makes a name that scripts can import and subclass, and that raises when it is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise BuildError(f"{name} belongs to torch2trt's converters, which trtsafe does not run. To use it, {_WAY_OUT}")

    return type(name, (), {"__new__": refuse, "__module__": __name__})


_FOR_CONVERTERS = """
    ConversionContext ConversionHook IntWrapper LayerNamingNetworkWrapper NetworkWrapper add_missing_trt_tensors
    add_trt_constant attach_converter broadcast_trt_tensors make_int_wrapper make_size_wrapper set_layer_precision trt_
    use_shape_wrapping wrap_ints
"""
LAYER_BUILDERS = {name: _only_in_torch2trt(name) for name in _FOR_CONVERTERS.split()}


def built_in_converter(name: str) -> type:
    """Stands for one of torch2trt's own converters, which scripts import to call from theirs."""
    if not name.startswith("convert_"):
        raise AttributeError(f"trtsafe's torch2trt has no {name!r}.")
    return _only_in_torch2trt(name)
