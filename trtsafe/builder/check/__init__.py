"""Holds an engine against its source: on which `inputs`, by which `rule`, and the `comparison` that runs both."""
