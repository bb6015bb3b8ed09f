"""Turns a module into an engine: `steps` validates it, traces it, and passes the graph to the builder."""
