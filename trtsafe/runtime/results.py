"""What a call returns."""

from __future__ import annotations

from typing import Any, Sequence, Tuple


class Outputs(Tuple[Any, ...]):
    """Several results: a tuple that also answers to the outputs' names."""

    names: Sequence[str]

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.names:
            raise KeyError(f"There is no output {key!r}. The outputs are {', '.join(self.names)}.")
        return super().__getitem__(self.names.index(key))

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self.names, self))


def pack(names: Sequence[str], values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    outputs = Outputs(values)
    outputs.names = names
    return outputs


def unpack(result: Any) -> list[Any]:
    return list(result) if isinstance(result, Outputs) else [result]
