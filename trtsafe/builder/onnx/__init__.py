"""Reads, edits and runs ONNX graphs."""
