"""Turns an ONNX graph into an engine that agrees with its original. Start reading at `steps.py`."""
