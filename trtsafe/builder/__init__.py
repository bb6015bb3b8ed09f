"""Turns an ONNX graph into an engine that agrees with its reference model. Start reading at `steps.py`."""
