"""An ONNX model, read and checked."""

from __future__ import annotations

import copy
import hashlib
import os
import re
import sys
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Collection, Iterator, Sequence

import numpy as np

from ...errors import BuildError
from ...foreign import Array, ModelProto, NodeProto, TensorProto, ValueInfoProto
from ...runtime import plans
from ...runtime.signature import GUARD_OUTPUTS, TensorSpec
from . import graphs
from .graphs import import_onnx

LARGEST_FILE = (1 << 31) - 1  # protobuf's limit
WRAPPED = "trtsafe_model"  # the exporter's attribute for the user's module, which shows in node names
_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", 9: "bool", 10: "float16", 11: "float64"}
_DTYPES[16] = "bfloat16"
_STRING = 8
ONNX_TYPES = {name: number for number, name in _DTYPES.items()}

FLOATS = {ONNX_TYPES[name] for name in ("float32", "float16", "bfloat16")}


class UnknownLayer(BuildError):
    """`keep_fp32` names something that the model does not have."""

    @classmethod
    def among(cls, names: Collection[str], pattern: str, label: str) -> UnknownLayer:
        close = get_close_matches(pattern, names)
        hint = f" Did you mean {', '.join(map(repr, close))}?" if close else ""
        return cls(f"keep_fp32: {label} has no submodule, node or operator {pattern!r}.{hint}")


def names_a_node(pattern: str) -> bool:
    """Whether it is spelled as torch's exporters name their nodes."""
    return "/" in pattern or pattern.startswith("node_")


class Source:
    """A model whose nodes are in order, each with its own name.

    Its external data is not loaded, and lies beside `path`.
    """

    def __init__(self, data: bytes | ModelProto, label: str, path: str | None = None) -> None:
        """Takes a serialized model, or a `ModelProto` that it may modify."""
        self.label, self.path = label, path
        self.classes: dict[str, str] = {}  # a module's submodules
        self.has_optional_layers = False  # `keep_fp32` may name layers that only other parts of the model have
        self.has_size_guards = False  # the export is valid at any shape at which `SIZES_OUTPUT`, if any, is unchanged
        self.embedding_rows: dict[str, int] = {}  # the rows of the embedding table that each input indexes
        self.needs_fp32: set[str] = set()  # nodes that a rewrite added
        self.parsed_types: dict[str, int] = {}  # by value, as TensorRT tells them where ONNX cannot
        self.model = _parse(data, label) if isinstance(data, bytes) else data
        graph, taken = self.model.graph, {""}
        for index, node in enumerate(graph.node):
            node.name = f"{node.name or node.op_type}_{index}" if node.name in taken else node.name
            taken.add(node.name)
        positions = {node.name: position for position, node in enumerate(graphs.in_order(graph.node))}
        if any(positions[node.name] != position for position, node in enumerate(graph.node)):
            graph.node.sort(key=lambda node: positions[node.name])
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == _STRING:
                raise BuildError(
                    f"{value.name!r} of {label} holds strings, which TensorRT does not have. Tokenize outside."
                )
        self.external_files = self._find_external_files()

    def with_model(self, model: ModelProto, path: str | None) -> Source:
        other = Source(model, self.label, path)
        other.classes, other.needs_fp32 = self.classes, self.needs_fp32
        other.has_optional_layers, other.embedding_rows = self.has_optional_layers, self.embedding_rows
        return other

    def copy(self) -> Source:
        """Returns a copy with its own `ModelProto`. Both read the same external data."""
        return self.with_model(copy.deepcopy(self.model), self.path)

    @property
    def data(self) -> bytes:
        """The serialized model. It is made when asked for, as it is another copy of the weights."""
        return self.model.SerializeToString()

    @property
    def inputs(self) -> list[TensorSpec]:
        weights = {tensor.name for tensor in self.model.graph.initializer}
        return [_spec(value) for value in self.model.graph.input if value.name not in weights]

    @property
    def outputs(self) -> list[TensorSpec]:
        """The model's own outputs, without those for guards."""
        return [_spec(value) for value in self.model.graph.output if value.name not in GUARD_OUTPUTS]

    def array(self, tensor: TensorProto) -> Array:
        """Reads a constant's values."""
        if tensor.data_location:
            tensor = type(tensor)(data_type=tensor.data_type, dims=tensor.dims, raw_data=self.external_bytes(tensor))
        if tensor.data_type == ONNX_TYPES["bfloat16"]:  # which onnx misreads before 1.19
            bits = np.frombuffer(tensor.raw_data, "<u2") if tensor.raw_data else np.array(tensor.int32_data, "<u2")
            return bits.view(graphs.numpy_type(tensor.data_type)).reshape(tuple(tensor.dims))
        return import_onnx().numpy_helper.to_array(tensor)

    def digest(self, tensor: TensorProto) -> str:
        return hashlib.sha256(self.array(tensor).tobytes()).hexdigest()

    def external_bytes(self, tensor: TensorProto) -> bytes:
        """Reads a tensor's external data. onnx's own reader refuses links, which Hugging Face's cache is made of."""
        location, offset, length = _location_of(tensor)
        with open(self._beside(location), "rb") as file:
            file.seek(offset)
            return file.read(length or -1)

    def overwrite(self, tensor: TensorProto, values: Array) -> None:
        """Gives a constant other values of the same type and count: in its external file, if it has one."""
        if not tensor.data_location:
            tensor.CopyFrom(type(tensor)(name=tensor.name, data_type=tensor.data_type, dims=list(tensor.dims)))
            tensor.raw_data = values.tobytes()
            return
        location, offset, _ = _location_of(tensor)
        with open(self._beside(location), "r+b") as file:
            file.seek(offset)
            file.write(values.tobytes())

    def _beside(self, location: str) -> str:
        return os.path.join(os.path.dirname(str(self.path)), location)

    @classmethod
    def of(cls, model: object) -> Source:
        if isinstance(model, (str, os.PathLike)):
            return cls.read(model)
        data = model.SerializeToString() if hasattr(model, "SerializeToString") else model
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise BuildError(f"A model is a torch module, or an ONNX path, bytes or model, not {type(model).__name__}.")
        return cls(bytes(data), "the ONNX model")

    @classmethod
    def read(cls, path: str | os.PathLike[str], label: str | None = None) -> Source:
        """Reads a file, or says why it cannot."""
        label, full = label or os.fspath(path), os.path.abspath(os.path.expanduser(path))
        try:
            if os.path.getsize(full) > LARGEST_FILE:
                raise BuildError(f"{label} is over 2 GiB, the most that an ONNX file holds. Use external data.")
            with open(full, "rb") as file:
                return cls(file.read(), label, full)
        except OSError as error:
            raise BuildError(f"{label} cannot be read: {error.strerror}.") from error

    @property
    def opset(self) -> int:
        return next((item.version for item in self.model.opset_import if item.domain in ("", "ai.onnx")), 1)

    def nodes(self) -> Iterator[NodeProto]:
        """Yields all nodes, also those within loops and branches."""
        return (node for scope in graphs.scopes(self.model.graph) for node in scope.node)

    def _find_external_files(self) -> list[str]:
        """Lists the files of external data, and raises for one that is missing, short or out of place."""
        ends: dict[str, int] = {}
        for tensor in graphs.tensors(self.model.graph):
            if tensor.data_location and tensor.external_data:
                location, offset, length = _location_of(tensor)
                ends[location] = max(offset + (1 if length is None else length), ends.get(location, 0))
        if ends and not self.path:
            raise BuildError(f"{self.label} keeps its weights in {next(iter(ends))}. Pass its path, not its bytes.")
        files = []
        for location, end in sorted(ends.items()):
            file = self._beside(location)
            where = f"{self.label} keeps its weights in {file}"
            if os.path.isabs(location) or ".." in location.replace("\\", "/").split("/"):
                raise BuildError(f"{where}, outside its own folder, which ONNX forbids.")
            if not os.path.isfile(file):
                raise BuildError(f"{where}, which is missing.")
            if os.path.getsize(file) < end:
                raise BuildError(f"{where}, which is cut off or a Git LFS pointer: it should have {end} bytes.")
            files.append(file)
        return files

    def weight_types(self) -> set[str]:
        return {_DTYPES.get(tensor.data_type, "") for tensor in self.model.graph.initializer if tensor.dims}

    def float_types(self) -> set[str]:
        """Returns the types of the weights, inputs and casts."""
        casts = (item.i for node in self.nodes() if node.op_type == "Cast" for item in node.attribute)
        found = {
            _DTYPES.get(kind, "")
            for kind in (*casts, *(tensor.data_type for tensor in graphs.tensors(self.model.graph)))
        }
        return {name for name in found | {spec.dtype for spec in self.inputs} if "float" in name}

    def is_half(self) -> bool:
        """Whether the model is in fp16 or bf16 itself, so that what it has in fp32 is meant to be."""
        weights = self.weight_types()
        return not {"float16", "bfloat16"}.isdisjoint(weights if "float32" in weights else self.float_types())

    def is_quantized(self) -> bool:
        return any(node.op_type == "DequantizeLinear" for node in self.nodes())

    def has_packed_sequences(self) -> bool:
        """Whether a recurrent layer takes the sequences' lengths."""
        return any(node.op_type in graphs.RECURRENT and any(node.input[4:5]) for node in self.nodes())

    def has_custom_operators(self) -> bool:
        defs, local = import_onnx().defs, {(function.domain, function.name) for function in self.model.functions}
        return any(
            not defs.has(node.op_type, node.domain) and (node.domain, node.op_type) not in local
            for node in self.nodes()
        )

    def owners(self, node: NodeProto) -> list[str]:
        """Returns the submodules that a node lies in, outermost first."""
        paths = dict.fromkeys(_module_paths(node))
        return [path for path in paths if path and (path in self.classes or not self.classes)]

    def owner(self, node: NodeProto) -> str:
        return max(self.owners(node), key=len, default="")

    def plain_name(self, name: str) -> str:
        return name.replace(f"/{WRAPPED}", "")

    def describe(self, node: NodeProto) -> str:
        owner = self.owner(node)
        if owner in self.classes:
            return f"{node.op_type} in {owner!r} ({self.classes[owner]})"
        return f"node {self.plain_name(node.name)!r} ({node.op_type})"

    def derived(self) -> set[str]:
        """Returns the values that depend on those of the inputs, not just on their shapes."""
        return graphs.derived(self.model.graph, (spec.name for spec in self.inputs))

    def positions_of(self, names: Collection[str]) -> list[int]:
        """Returns the indices of the named nodes in the graph."""
        return [position for position, node in enumerate(self.model.graph.node) if node.name in names]

    def select(self, patterns: Sequence[str]) -> set[str]:
        """Returns the nodes that the patterns name, by node name, operator, submodule or its class."""
        if not patterns:
            return set()
        names = [
            {node.name, self.plain_name(node.name), node.op_type, *owners, *filter(None, map(self.classes.get, owners))}
            for node in self.model.graph.node
            for owners in [self.owners(node)]
        ]
        chosen: set[int] = set()
        for pattern in patterns:
            found = {
                position
                for position, own in enumerate(names)
                if any(label == pattern or fnmatchcase(label, pattern) for label in own)
            }
            if not found and (names_a_node(pattern) or not self.has_optional_layers):
                raise UnknownLayer.among(set().union(*names), pattern, self.label)
            chosen |= found
        return {self.model.graph.node[position].name for position in chosen}


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _parse(data: bytes, label: str) -> ModelProto:
    model = import_onnx().ModelProto()
    try:
        model.ParseFromString(data)
        whole = bool(model.graph.output and model.opset_import)
    except Exception:  # protobuf's DecodeError, whose module differs between its back ends
        whole = False
    if not whole:
        reason = "it is cut off or damaged." if data[:1] == b"\x08" else plans.what_it_is(data[:64])
        raise BuildError(f"{label} is not an ONNX model: {reason}")
    return model


def _location_of(tensor: TensorProto) -> tuple[str, int, int | None]:
    """Returns the file name, offset and length of a tensor's external data. Without a length, it reaches to the end."""
    entry = {item.key: item.value for item in tensor.external_data}
    return entry["location"], int(entry.get("offset", 0)), int(entry["length"]) if "length" in entry else None


def _spec(value: ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    dtype = _DTYPES.get(tensor.elem_type, "")
    return TensorSpec(value.name, dtype, shape, dtype)


def _module_paths(node: NodeProto) -> Iterator[str]:
    """Yields a node's submodules: `/layer1/layer1.0/relu_1/Relu` gives `layer1`, `layer1.0` and `layer1.0.relu`."""
    path = parent = ""
    for scope in node.name.split("/")[1:-1]:
        # A numbered child repeats its parent's name, and a second call of a module gets a suffix.
        path += scope[len(parent) :] if parent and scope.startswith(parent + ".") else f".{scope}"
        parent = scope
        parts = [part for part in path.split(".") if part not in ("", WRAPPED)]
        yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
        yield re.sub(r"_\d+$", "", ".".join(parts))
    for item in getattr(node, "metadata_props", ()):  # the newer exporter's record
        if item.key == "pkg.torch.onnx.name_scopes":
            yield from (scope[len(WRAPPED) + 1 :] for scope in item.value.split("'") if scope.startswith(WRAPPED))
