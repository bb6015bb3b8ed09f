"""List the inputs and outputs of a plan, a torch2trt checkpoint or an ONNX file, and what made it."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter
from contextlib import nullcontext
from typing import TYPE_CHECKING, Iterable

from ..errors import BuildError, EngineError, TrtsafeError
from . import options as shared

if TYPE_CHECKING:
    from ..builder.onnx.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    shared.add_loading(parser)


def main(options: argparse.Namespace) -> int:
    status = 0
    for name, data in shared.plans_in(options.file, options).items():
        if data[:1] == b"\x08" and data[4:5] != b"{":
            return _inspect_onnx(options.file, options)
        try:
            _inspect_plan(name, data, options)
        except EngineError as error:  # the checkpoint's other engines are still of interest
            print(f"trtsafe: {shared.in_flags(str(error))}", file=sys.stderr)
            status = 1
    return status


def _inspect_plan(name: str, data: bytes, options: argparse.Namespace) -> None:
    from ..runtime.engine import Engine

    with Engine(data, name=name, **shared.loading(options)) as engine:
        # First, because it is known even of a plan that does not load here.
        print(f"{name}: {len(engine.plan) / 1e6:.1f} MB, built by {engine.built_by}", flush=True)
        if engine.metadata:
            print(f"Metadata  {json.dumps(engine.metadata, ensure_ascii=False)}")
        _print_tensors(engine.inputs, engine.outputs)
        for index, profile in enumerate(engine.profiles):
            for tensor, (low, opt, high) in profile.items():
                print(f"Profile {index} {tensor}: {low} to {high}, tuned for {opt}")


def _print_tensors(inputs: Iterable[object], outputs: Iterable[object]) -> None:
    for title, specs in (("Input", inputs), ("Output", outputs)):
        for spec in specs:
            print(f"{title:<9} {spec}")


def _inspect_onnx(file: str, options: argparse.Namespace) -> int:
    from ..builder.onnx.source import Source

    source = Source.read(file)
    size = sum(map(os.path.getsize, [str(source.path), *source.external_files]))
    maker = f"{source.model.producer_name} {source.model.producer_version}".strip() or "an unnamed tool"
    print(f"{file}: {size / 1e6:.1f} MB, ONNX opset {source.opset}, made by {maker}")
    _print_tensors(source.inputs, source.outputs)
    counts = Counter(node.op_type for node in source.nodes())
    print("Operators " + ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    ranges = [f"--shape {spec.name}=MIN,OPT,MAX" for spec in source.inputs if -1 in spec.shape]
    if ranges:
        print(f"To build it, give a range for each -1: {' '.join(ranges)}")
    print(shared.in_flags(_whether_it_parses(source, options)))
    return 0


def _whether_it_parses(source: Source, options: argparse.Namespace) -> str:
    """Has TensorRT's parser read the graph, with the rewrites that a build makes."""
    from ..builder.config import BuildConfig
    from ..builder.onnx import rewrite
    from ..builder.plan import networks
    from ..runtime import driver, tensorrt

    try:
        BuildConfig.of(plugins=options.plugin, device=options.device).require_builder()
    except TrtsafeError as error:
        return f"Whether TensorRT can parse it cannot be told here: {error}"
    try:
        rewrite.rewrite(source)
        with driver.device(options.device) if driver.has_gpu() else nullcontext():
            networks.parse(networks.create_builder(), source)
    except BuildError as error:
        return str(error)
    return f"{tensorrt.title()} can parse it."
