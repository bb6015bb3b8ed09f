"""Validates optimization profiles against a network's inputs, and converts them for TensorRT."""

from __future__ import annotations

from typing import Mapping, Sequence

from ...errors import BuildError
from ...foreign import Array, IBuilder, INetworkDefinition, IOptimizationProfile, ITensor
from ...runtime.signature import Profile, Shape


def completed(
    network: INetworkDefinition, label: str, profiles: Sequence[Profile], examples: Mapping[str, Array], lenient: bool
) -> list[Profile]:
    """Gives each profile a range for exactly the dynamic inputs. An input without a range takes its example's shape.

    With `lenient`, an input that has neither is no error, and no ranges are returned at all.
    """
    ranges: list[Profile] = [{} for _ in profiles]
    for tensor in map(network.get_input, range(network.num_inputs)):
        name, varies = tensor.name, tensor.is_shape_tensor or -1 in tuple(tensor.shape)
        for given, complete in zip(profiles, ranges):
            bounds = given.get(name)
            if bounds is None and name in examples:
                example = examples[name]
                bounds = (tuple(example.reshape(-1).tolist() if tensor.is_shape_tensor else example.shape),) * 3
            if bounds is None and varies and lenient:
                return [{}]
            _require_fit(tensor, bounds, label)
            if bounds and varies:
                complete[name] = bounds
    return ranges


def _require_fit(tensor: ITensor, bounds: tuple[Shape, ...] | None, label: str) -> None:
    """Raises if a dynamic input has no range, or if a range changes a fixed axis."""
    name, shape, of_values = tensor.name, tuple(tensor.shape), tensor.is_shape_tensor
    if bounds is None and (of_values or -1 in shape):
        what = "is a shape tensor" if of_values else f"has the dynamic shape {shape}"
        raise BuildError(
            f"Input {name!r} of {label} {what}, and no range. Give its "
            f"{'values' if of_values else 'shapes'}: shapes={{{name!r}: (min, opt, max)}}"
        )
    for bound in bounds if bounds and not of_values else ():
        if len(bound) != len(shape) or any(want not in (-1, got) for want, got in zip(shape, bound)):
            raise BuildError(
                f"Input {name!r} of {label} has the shape {shape}, where only -1 may vary, so it cannot be {bound}."
            )


def for_tensorrt(builder: IBuilder, network: INetworkDefinition, ranges: Profile) -> IOptimizationProfile:
    """Converts a profile to an `IOptimizationProfile`."""
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in ranges:
            set_range = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            try:
                set_range(tensor.name, *ranges[tensor.name])
            except (RuntimeError, ValueError) as error:
                raise BuildError(f"The range of input {tensor.name!r} is refused: {error}") from error
    return profile
