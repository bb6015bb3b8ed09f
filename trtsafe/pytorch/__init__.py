"""torch modules that run on engines. Start reading at `compile.py`, then `dispatcher.py`."""
