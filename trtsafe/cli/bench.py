"""Time the engines in plan files or torch2trt checkpoints, and compare them."""

from __future__ import annotations

import argparse
from contextlib import ExitStack

from ..errors import InputError
from . import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--shape", action="append", default=[], type=shared.named_shapes, metavar="NAME=1x3x224x224")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to measure each engine")
    parser.add_argument("--warm-up", type=float, default=0.2, metavar="SECONDS")
    parser.add_argument("--no-graphs", action="store_true")
    parser.add_argument("--no-transfers", action="store_true")
    parser.add_argument("--threads", type=int, metavar="N", help="also measure N threads that call with NumPy arrays")
    parser.add_argument(
        "--layers", type=int, nargs="?", const=10, default=0, metavar="N", help="list the N slowest layers (10)"
    )
    parser.add_argument("--json", metavar="FILE", help="also write the figures here")
    shared.add_loading(parser)


def main(options: argparse.Namespace) -> int:
    from .. import Engine, benchmark

    if any(len(shapes) != 1 for _, shapes in options.shape):
        raise InputError("--shape takes one shape here, its sizes joined by x: NAME=1x3x224x224.")
    plans = {name: plan for file in options.files for name, plan in shared.plans_in(file, options).items()}
    with ExitStack() as stack:
        report = benchmark(
            {name: stack.enter_context(Engine(plans[name], name=name, **shared.loading(options))) for name in plans},
            shapes={name: shapes[0] for name, shapes in options.shape},
            seconds=options.seconds,
            warm_up=options.warm_up,
            graphs=not options.no_graphs,
            transfers=not options.no_transfers,
            threads=options.threads,
            layers=options.layers,
        )
    print(report)
    if options.json:
        try:
            report.save(options.json)
        except OSError as error:
            raise InputError(f"{options.json} cannot be written: {error.strerror}.") from error
    return 0
