"""What a call returns."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, Tuple


class Outputs(Tuple[Any, ...]):
    """Several results: a tuple that can also be indexed by the outputs' names."""

    names: Sequence[str]

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.names:
            raise KeyError(f"There is no output {key!r}. The outputs are {', '.join(self.names)}.")
        return super().__getitem__(self.names.index(key))

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self.names, self))


class Check(NamedTuple):
    """What an engine was checked on, and what was found. It is false if nothing was."""

    ran: str | None = None  # "engine"; or "graph", where the graph that TensorRT got was run on the CPU
    tolerance: float | None = None
    errors: Mapping[str, Mapping[str, float]] = {}  # by case, then by output
    kept_fp32: tuple[str, ...] = ()  # the layers that fp16 could not hold, as entries for `keep_fp32`
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ran is not None

    @property
    def worst(self) -> float | None:
        return max((error for errors in self.errors.values() for error in errors.values()), default=None)

    def __str__(self) -> str:
        what = "The engine was" if self.ran == "engine" else "Without a GPU, the engine's graph was"
        lines = [f"{what} checked, with an error of {self.tolerance:g} allowed:" if self else "Not checked."]
        lines += [f"  {max(errors.values(), default=0):.2g} {where}" for where, errors in self.errors.items()]
        lines += [f"Kept in fp32: {', '.join(self.kept_fp32)}"] if self.kept_fp32 else []
        return "\n".join([*lines, *self.notes])


def pack(names: Sequence[str], values: Sequence[object]) -> Any:
    if len(values) == 1:
        return values[0]
    outputs = Outputs(values)
    outputs.names = names
    return outputs


def unpack(result: object) -> list[Any]:
    return list(result) if isinstance(result, Outputs) else [result]
