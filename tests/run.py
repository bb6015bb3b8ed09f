"""Installs what the tests need into `.venv`, and runs them on all cores. Arguments go to pytest."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import bootstrap

bootstrap.install("--requirement", "tests/requirements.txt")
bootstrap.run("-m", "pytest", "--numprocesses=auto", "--dist=worksteal", *sys.argv[1:])
