"""Reads what the user says about a model's inputs: example batches, calibration data and shape ranges."""
