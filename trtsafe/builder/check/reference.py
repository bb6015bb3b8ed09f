"""The module or graph that an engine has to agree with."""

from __future__ import annotations

from typing import Callable, ContextManager, NamedTuple, Sequence

from ...foreign import Arrays
from ..onnx.size_guards import Sweep
from .cases import Case
from .comparison import Reference, Run
from .rule import Rule


class ReferenceModel(NamedTuple):
    """How to run it, and on which inputs.

    Attributes:
        batches: The user's inputs for it, as arrays.
        running: Opens it for the check.
        identity: A digest of its state and code beyond the exported graph, for the key of a cached verdict.
        check_export: Raises if the exported graph, run on the CPU, is already wrong on any of some cases.
        checks_sizes: Whether to try shapes from all over each range.
        sweep: Finds further shapes for that, at which the export may be wrong.
    """

    batches: Sequence[Arrays]
    running: Callable[[], ContextManager[Reference]]
    identity: bytes = b""
    check_export: Callable[[Sequence[Case], Run, Reference, Rule], None] | None = None
    checks_sizes: bool = True
    sweep: Sweep | None = None
