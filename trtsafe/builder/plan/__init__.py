"""Drives TensorRT's parser, builder and refitter, to turn one ONNX graph into a plan."""
