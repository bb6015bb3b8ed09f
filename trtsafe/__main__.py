"""Runs the command line, for `python -m trtsafe`."""

import sys

from .cli import main

sys.exit(main())
