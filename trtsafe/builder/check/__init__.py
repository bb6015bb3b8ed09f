"""Holds an engine against its source: on which `inputs` and `values`, by which `rule`, and the `comparison`."""
