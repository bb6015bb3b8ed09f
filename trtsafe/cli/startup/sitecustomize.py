"""`trtsafe run` puts this folder on PYTHONPATH, so that every Python it starts imports trtsafe first."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if importlib.util.find_spec("trtsafe"):  # a child may be another Python, without it
    import trtsafe  # noqa: F401

# This file hides the environment's own sitecustomize, so run that too.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
