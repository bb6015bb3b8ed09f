"""Finds where a plan of TensorRT 8 may round an exact value to fp16, and prevents that in the next build.

Precision constraints bind neither the tensors between layers nor those of the foreign nodes that Myelin runs. TensorRT
chooses their formats by timing. Only the plan tells which tensors it stores, and where those nodes begin and end.
"""

from __future__ import annotations

import json
import re
from typing import Any, Collection, Dict, Iterator, Sequence

from ...errors import BuildError, EngineError
from ...foreign import IBuilderConfig, INetworkDefinition
from ...runtime import driver, plans, tensorrt
from ..onnx import graphs, separation
from ..onnx.exact_values import ExactValues
from ..onnx.source import Source

Layer = Dict[str, Any]  # as the engine inspector describes it
_FOREIGN, _COPY = "{ForeignNode", "Reformatted "
_FP16, _UNKNOWN = "FP16", "N/A"  # the second is the format of each tensor with a dynamic shape


class Precautions:
    """The graph and the settings that keep the `protected` foreign nodes and values in fp32.

    Attributes:
        source: The graph to parse.
        kept: Its nodes in fp32.
    """

    def __init__(self, exact: ExactValues, protected: Collection[str]) -> None:
        exact = separation.separated(exact, separation.around_transformer(exact))
        shared = exact.edges_with_fp16()
        self._exact = separation.separated(exact, {edge for name in protected for edge in shared.get(name, ())})
        self.source, self.kept = self._exact.values.source, self._exact.kept
        self._foreign_nodes = foreign_nodes_among(protected)

    def configure(self, builder_config: IBuilderConfig) -> None:
        builder_config.profiling_verbosity = tensorrt.bindings().ProfilingVerbosity.DETAILED
        if self._foreign_nodes:
            _select_fp32(builder_config, self._foreign_nodes)

    def inspect(self, plan: bytes, network: INetworkDefinition, device: driver.Device) -> dict[str, str]:
        """Returns the formats of each foreign node that needs fp32 tensors, and of each value that may be rounded."""
        layers, exact = _layers(plan, self.source, device), self._exact
        origins = _origins(network, self.source)
        return {**dict(_foreign_nodes(layers, origins, exact)), **dict(_stored_values(layers, self.source, exact))}


def unprotected(formats: dict[str, str], protected: Collection[str]) -> bool:
    """Whether another build must protect more."""
    return any(_FP16 in text or _UNKNOWN in text for name, text in formats.items() if name not in protected)


def require_none(formats: dict[str, str], label: str) -> None:
    rounded = [name for name, text in formats.items() if _FP16 in text]
    if rounded:
        raise BuildError(
            f"{tensorrt.title()} rounds a value of {label} to fp16 that must stay in fp32, at {rounded[0]}. Build it "
            "in fp32, or use TensorRT 10 or later."
        )


def foreign_nodes_among(protected: Collection[str]) -> tuple[str, ...]:
    """Returns the names for which a build needs an algorithm selector."""
    return tuple(name for name in protected if name.startswith(_FOREIGN))


def _layers(plan: bytes, source: Source, device: driver.Device) -> list[Layer]:
    """Describes the layers of all profiles."""
    runtime = tensorrt.create_runtime(allow_host_code=True)
    try:
        engine = plans.deserialize(runtime, plan, f"The engine for {source.label}", device)
    except EngineError as error:
        raise BuildError(str(error)) from error
    text = engine.create_engine_inspector().get_engine_information(tensorrt.bindings().LayerInformationFormat.JSON)
    return json.loads(_escaped(re.sub(r" \[profile \d+\]", "", text), source), strict=False)["Layers"]


def _escaped(text: str, source: Source) -> str:
    """Escapes the quotes and backslashes of the graph's names, where the inspector has written them as they are."""
    graph = source.model.graph
    names = (*graphs.used_names(graph), *(node.name for node in graph.node))
    special = sorted((name for name in names if '"' in name or "\\" in name), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, special)), lambda name: json.dumps(name[0])[1:-1], text) if special else text


def _tensors(layers: Sequence[Layer]) -> Iterator[tuple[str, str]]:
    """Yields the name and the format of each of the layers' inputs and outputs."""
    for layer in layers:
        yield from ((tensor["Name"], tensor["Format/Datatype"]) for tensor in (*layer["Inputs"], *layer["Outputs"]))


def _foreign_nodes(
    layers: Sequence[Layer], origins: dict[str, set[str]], exact: ExactValues
) -> Iterator[tuple[str, str]]:
    """Yields each foreign node that an exact value enters or leaves, with the formats of its tensors."""
    stored = {name for name, _ in _tensors(layers)}
    copies = (layer for layer in layers if layer["LayerType"].endswith(("NoOp", "Reformat")))
    names = ((read["Name"], made["Name"]) for layer in copies for read, made in zip(layer["Inputs"], layer["Outputs"]))
    reformatted = {read: made for read, made in names if read.startswith(f"{_COPY}Output")}
    for layer in (layer for layer in layers if layer["LayerType"] == "Myelin"):
        outputs = (_without_prefix(reformatted.get(made["Name"], made["Name"])) for made in layer["Outputs"])
        if exact.enter_or_leave({value for name in outputs for value in origins.get(name, [name])}, stored):
            yield layer["Name"], ", ".join(text for _, text in _tensors([layer]))


def _stored_values(layers: Sequence[Layer], source: Source, exact: ExactValues) -> Iterator[tuple[str, str]]:
    """Yields each exact value that is stored in fp16, or in an unknown format beside a layer in fp16."""
    shared, declared = exact.edges_with_fp16(), {spec.name for spec in source.inputs + source.outputs}
    for tensor, text in _tensors(layers):
        name = _without_prefix(tensor)
        if name in exact.names and tensor not in declared and (_FP16 in text or (_UNKNOWN in text and name in shared)):
            yield name, text


def _without_prefix(tensor: str) -> str:
    """Returns a tensor's name in the network. An input or an output may be stored again, in another format."""
    return re.sub(f"^{_COPY}", "", tensor)


def _origins(network: INetworkDefinition, source: Source) -> dict[str, set[str]]:
    """Maps each tensor that the parser has added to the graph's values from which it is computed."""
    values = graphs.used_names(source.model.graph)
    origins: dict[str, set[str]] = {}
    for layer in map(network.get_layer, range(network.num_layers)):
        operands = (tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None)
        found = {value for name in operands for value in origins.get(name, [name])}
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor.name not in values:
                origins[tensor.name] = found
    return origins


def _select_fp32(builder_config: IBuilderConfig, names: tuple[str, ...]) -> None:
    """Sets a selector that gives the named foreign nodes fp32 tensors, and leaves the rest to a hook's selector."""
    trt, users = tensorrt.bindings(), builder_config.algorithm_selector

    class Selector(trt.IAlgorithmSelector):  # type: ignore[name-defined]
        def select_algorithms(self, context: Any, choices: Sequence[Any]) -> list[int]:
            if not context.name.startswith(names):  # a profile's number may follow
                return users.select_algorithms(context, choices) if users else list(range(len(choices)))
            tensors = range(context.num_inputs + context.num_outputs)
            dtypes = ([choice.get_algorithm_io_info(index).dtype for index in tensors] for choice in choices)
            return [index for index, each in enumerate(dtypes) if trt.float16 not in each]

        def report_algorithms(self, contexts: Sequence[Any], choices: Sequence[Any]) -> None:
            if users:
                users.report_algorithms(contexts, choices)

    builder_config.algorithm_selector = Selector()
    if getattr(builder_config, "builder_optimization_level", None) == 0:  # which leaves pointwise layers no kernel
        builder_config.builder_optimization_level = 1
