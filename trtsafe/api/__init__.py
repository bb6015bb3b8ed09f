"""`build` and `verify`, which take a torch module or an ONNX model."""
