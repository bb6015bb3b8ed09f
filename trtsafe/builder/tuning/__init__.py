"""Rewrites a transformer with fixed shapes into the equivalent form that TensorRT runs fastest."""
