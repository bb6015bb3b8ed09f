from typing import Any, Sequence

import numpy.typing
import onnx
import tensorrt  # type: ignore[import-not-found, import-untyped, unused-ignore]
import torch
from typing_extensions import TypeAlias

Array: TypeAlias = numpy.typing.NDArray[Any]
Arrays: TypeAlias = Sequence[Array]

DType: TypeAlias = torch.dtype
Module: TypeAlias = torch.nn.Module
Operator: TypeAlias = torch._ops.OpOverload
Tensor: TypeAlias = torch.Tensor
TorchDevice: TypeAlias = torch.device

GraphProto: TypeAlias = onnx.GraphProto
ModelProto: TypeAlias = onnx.ModelProto
NodeProto: TypeAlias = onnx.NodeProto
TensorProto: TypeAlias = onnx.TensorProto
TensorType: TypeAlias = onnx.TypeProto.Tensor
ValueInfoProto: TypeAlias = onnx.ValueInfoProto

DataType: TypeAlias = tensorrt.DataType
Dims: TypeAlias = tensorrt.Dims
IBuilder: TypeAlias = tensorrt.Builder
IBuilderConfig: TypeAlias = tensorrt.IBuilderConfig
ICudaEngine: TypeAlias = tensorrt.ICudaEngine
IErrorRecorder: TypeAlias = tensorrt.IErrorRecorder
IExecutionContext: TypeAlias = tensorrt.IExecutionContext
IInt8Calibrator: TypeAlias = tensorrt.IInt8Calibrator
ILogger: TypeAlias = tensorrt.ILogger
INetworkDefinition: TypeAlias = tensorrt.INetworkDefinition
IOptimizationProfile: TypeAlias = tensorrt.IOptimizationProfile
IProgressMonitor: TypeAlias = tensorrt.IProgressMonitor
IRuntimeConfig: TypeAlias = tensorrt.IRuntimeConfig
ITensor: TypeAlias = tensorrt.ITensor
ITimingCache: TypeAlias = tensorrt.ITimingCache
OnnxParser: TypeAlias = tensorrt.OnnxParser
ParserError: TypeAlias = tensorrt.ParserError
Runtime: TypeAlias = tensorrt.Runtime
Severity: TypeAlias = tensorrt.ILogger.Severity
Weights: TypeAlias = tensorrt.Weights
