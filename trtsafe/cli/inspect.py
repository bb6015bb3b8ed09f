"""List a plan's inputs, outputs and profiles, and the version that built it."""

from __future__ import annotations

import argparse
import json

from . import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    shared.add_loading(parser)


def main(options: argparse.Namespace) -> int:
    from ..runtime import plans
    from ..runtime.engine import Engine

    with Engine(plans.read(options.file), name=options.file, **shared.loading(options)) as engine:
        # First, because it is known even of a plan that does not load here.
        print(f"{options.file}: {len(engine.plan) / 1e6:.1f} MB, built by {engine.built_by}", flush=True)
        if engine.metadata:
            print(f"Metadata  {json.dumps(engine.metadata, ensure_ascii=False)}")
        for title, specs in (("Input", engine.inputs), ("Output", engine.outputs)):
            for spec in specs:
                print(f"{title:<9} {spec}")
        for index, profile in enumerate(engine.profiles):
            for name, (low, usual, high) in profile.items():
                print(f"Profile {index} {name}: {low} to {high}, tuned for {usual}")
    return 0
