"""Turns a torch module or an ONNX model into an engine that agrees with it."""
