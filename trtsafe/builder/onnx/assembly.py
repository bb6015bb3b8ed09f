"""Makes a new model of an edited graph, and leaves the original as it was."""

from __future__ import annotations

import os

from ...foreign import ModelProto, TensorProto
from . import graphs
from .graphs import Editor, import_onnx
from .source import Source

_LARGEST_INLINE = 1024  # bytes


def assemble(source: Source, editor: Editor, weights: list[TensorProto], folder: str) -> Source:
    """Makes a model of the editor's nodes and the weights that they use. It empties the list of new `weights`."""
    onnx, old = import_onnx(), source.model
    model = onnx.ModelProto(ir_version=max(old.ir_version, 4), opset_import=old.opset_import, functions=old.functions)
    names = {spec.name for spec in source.inputs}
    model.graph.name = old.graph.name
    model.graph.input.extend(value for value in old.graph.input if value.name in names)
    model.graph.output.extend(old.graph.output)
    editor.finish(model.graph)
    used = graphs.used_names(model.graph)
    model.graph.initializer.extend(tensor for tensor in old.graph.initializer if tensor.name in used)
    while weights:
        model.graph.initializer.append(weights.pop())
    if not source.external_files:
        return source.with_model(model, None)
    path = os.path.join(folder, f"{len(os.listdir(folder))}.onnx")
    _move_weights_out(model, source, f"{path}.data")
    return source.with_model(model, path)


def _move_weights_out(model: ModelProto, source: Source, path: str) -> None:
    """Writes the large weights to a file of external data, as a model cannot hold more than 2 GiB itself."""
    onnx = import_onnx()
    with open(path, "wb") as file:
        for tensor in graphs.tensors(model.graph):
            data = source.external_bytes(tensor) if tensor.data_location else tensor.raw_data
            if tensor.data_location or len(data) > _LARGEST_INLINE:
                entry = {"location": os.path.basename(path), "offset": file.tell(), "length": file.write(data)}
                tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=list(tensor.dims)))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in entry.items():
                    tensor.external_data.add(key=key, value=str(value))
