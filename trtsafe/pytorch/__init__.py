"""Runs torch modules on engines. Start reading at `compile.py`, then `compiled/dispatch.py`."""
