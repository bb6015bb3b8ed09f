"""Chooses one working set of CUDA and TensorRT libraries, and loads it.

`packages` and `discover` look at the machine, `binaries` reads files, `resolve` chooses, `plan` joins the three,
and `activation` carries the plan out.
"""

import sys

if sys.platform == "win32":
    from . import windows as system
else:
    from . import linux as system

__all__ = ["system"]
