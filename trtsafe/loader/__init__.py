"""Chooses one working set of CUDA and TensorRT libraries, and loads it.

`survey` reads the machine, `choose` decides without touching it, `checks` judges the decision, and `status` joins the
three. Only `activation`, through `apply`, changes the process.
"""

import sys

if sys.platform == "win32":
    from . import windows as system
else:
    from . import linux as system

__all__ = ["system"]
