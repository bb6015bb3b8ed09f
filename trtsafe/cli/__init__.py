"""The `trtsafe` command. Each module adds one subcommand, and imports nothing heavy until it runs."""

from __future__ import annotations

import argparse
import io
import sys
from typing import Sequence

from .. import TrtsafeError, __version__
from . import bench, build, doctor, inspect, pin, run
from .options import in_flags


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser("trtsafe", description="Load, build and run TensorRT safely beside PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (doctor, pin, run, build, inspect, bench):
        summary = command.__doc__
        subparser = commands.add_parser(command.__name__.rpartition(".")[2], help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit a pipe's encoding
    try:
        # What follows `run` is the program's own, and must not pass through argparse.
        if arguments[:1] == ["run"] and arguments[1:2] not in ([], ["-h"], ["--help"]):
            return run.start(arguments[1:])
        options = parser.parse_args(arguments)
        return options.main(options)
    except TrtsafeError as error:
        print(f"trtsafe: {in_flags(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
