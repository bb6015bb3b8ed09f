"""Turns a module into an engine: `steps` vets it, traces it, and hands it to the builder."""
