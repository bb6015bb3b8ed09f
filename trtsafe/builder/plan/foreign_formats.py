"""Finds the foreign nodes of a TensorRT 8 plan that may round an exact value, and gives them fp32 tensors.

TensorRT hands parts of a network to Myelin as foreign nodes. The float inputs and outputs of each are fp32 or fp16,
whichever is faster, whatever constraints the layers have. Only the plan tells where those parts begin and end.
"""

from __future__ import annotations

import json
import re
from typing import Any, Collection, Iterator, NamedTuple, Sequence

from ...errors import BuildError, EngineError
from ...foreign import IBuilderConfig, INetworkDefinition
from ...runtime import driver, plans, tensorrt
from ..onnx import graphs
from ..onnx.exact_values import ExactValues
from ..onnx.source import Source


class ForeignNode(NamedTuple):
    name: str
    outputs: list[str]
    formats: str  # of all its inputs and outputs, in the inspector's words

    @property
    def has_fp16(self) -> bool:
        return "FP16" in self.formats

    @property
    def may_have_fp16(self) -> bool:
        return self.has_fp16 or "N/A" in self.formats  # the format of each tensor with a dynamic shape


def layers_of(plan: bytes, source: Source, device: driver.Device) -> list[dict[str, Any]]:
    """Returns what the engine inspector tells about the layers of all profiles. It needs detailed verbosity."""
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
    names = [name for name in (*graphs.used_names(graph), *(node.name for node in graph.node)) if {*name} & {*'"\\'}]
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda found: json.dumps(found[0])[1:-1], text) if names else text


def needing_fp32(
    layers: Sequence[dict[str, Any]], network: INetworkDefinition, source: Source, exact: ExactValues
) -> list[ForeignNode]:
    """Lists the foreign nodes that an exact value enters or leaves."""
    stored = {tensor["Name"] for layer in layers for tensor in (*layer["Inputs"], *layer["Outputs"])}
    origins = _origins(network, source)
    return [
        node
        for node in _foreign_nodes(layers)
        if exact.enter_or_leave({value for name in node.outputs for value in origins.get(name, [name])}, stored)
    ]


def _foreign_nodes(layers: Sequence[dict[str, Any]]) -> Iterator[ForeignNode]:
    copies = ((layer["Inputs"], layer["Outputs"]) for layer in layers if layer["LayerType"] in ("NoOp", "Reformat"))
    names = ((read["Name"], written["Name"]) for tensors in copies for read, written in zip(*tensors))
    reformatted = {read: written for read, written in names if read.startswith("Reformatted ")}
    for layer in layers:
        if layer["LayerType"] == "Myelin":
            outputs = [reformatted.get(tensor["Name"], tensor["Name"]) for tensor in layer["Outputs"]]
            formats = (tensor["Format/Datatype"] for tensor in (*layer["Inputs"], *layer["Outputs"]))
            yield ForeignNode(layer["Name"], outputs, ", ".join(formats))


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


def select_fp32(builder_config: IBuilderConfig, names: Collection[str]) -> None:
    """Sets a selector that gives the named foreign nodes fp32 tensors, and leaves the rest to a hook's selector."""
    trt, users = tensorrt.bindings(), builder_config.algorithm_selector

    class Selector(trt.IAlgorithmSelector):  # type: ignore[name-defined]
        def select_algorithms(self, context: Any, choices: Sequence[Any]) -> list[int]:
            if not context.name.startswith(tuple(names)):
                return users.select_algorithms(context, choices) if users else list(range(len(choices)))
            tensors = range(context.num_inputs + context.num_outputs)
            dtypes = ([choice.get_algorithm_io_info(index).dtype for index in tensors] for choice in choices)
            return [index for index, each in enumerate(dtypes) if trt.float16 not in each]

        def report_algorithms(self, contexts: Sequence[Any], choices: Sequence[Any]) -> None:
            if users:
                users.report_algorithms(contexts, choices)

    builder_config.algorithm_selector = Selector()
