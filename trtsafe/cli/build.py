"""Build an engine from an ONNX file."""

from __future__ import annotations

import argparse
import os
import time

from ..builder.config import PRECISIONS
from ..errors import BuildError
from ..kinds import Batch, Range
from . import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: MODEL.engine")
    parser.add_argument("--precision", choices=PRECISIONS)
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=shared.named_shapes,
        metavar="NAME=MIN,OPT,MAX",
        help="such as x=1x3,4x3,8x3; naming an input again starts another profile",
    )
    parser.add_argument("--examples", metavar="FILE", help="a .npy, or a .npz by input name, to check the engine on")
    parser.add_argument(
        "--calibration", metavar="FILE", help="a .npy or .npz of samples along the first axis, for int8"
    )
    parser.add_argument(
        "--keep-fp32", action="append", default=[], metavar="NAME", help="a node or operator; repeatable"
    )
    parser.add_argument("--tolerance", type=float, help="the relative error that the check allows")
    parser.add_argument("--workspace", type=int, metavar="MIB")
    parser.add_argument("--optimization-level", type=int, choices=range(6))
    parser.add_argument("--version-compatible", action="store_true")
    parser.add_argument("--portable", action="store_true", help="for any GPU from Ampere on; with RTX, from Turing on")
    parser.add_argument("--no-check", action="store_true")
    parser.add_argument("--no-cache", action="store_true")
    shared.add_plugins_and_device(parser)


def main(options: argparse.Namespace) -> int:
    from .. import build

    output = _output_path(options)
    start = time.perf_counter()
    engine = build(
        options.model,
        _arrays(options.examples) if options.examples is not None else None,
        precision=options.precision,
        shapes=_profiles(options.shape),
        calibration=[_arrays(options.calibration)] if options.calibration else None,
        keep_fp32=options.keep_fp32,
        tolerance=options.tolerance,
        plugins=options.plugin,
        workspace=None if options.workspace is None else options.workspace << 20,
        optimization_level=options.optimization_level,
        version_compatible=options.version_compatible,
        portable=options.portable,
        check=not options.no_check,
        cache=not options.no_cache,
        device=options.device,
    )
    engine.save(output)
    print(f"Wrote {output}: {len(engine.plan) / 1e6:.1f} MB in {time.perf_counter() - start:.1f} s\n{engine.check}")
    return 0


def _output_path(options: argparse.Namespace) -> str:
    """Returns where to write, and raises now if that would fail or overwrite an input."""
    from ..builder.onnx.source import Source

    output = os.path.expanduser(options.output or os.path.splitext(options.model)[0] + ".engine")
    read = [options.model, *Source.read(options.model).external_files, options.examples, options.calibration]
    for path in (os.path.expanduser(path) for path in (*read, *options.plugin) if path):
        if os.path.exists(output) and os.path.exists(path) and os.path.samefile(output, path):
            raise BuildError(f"{output} is the model itself, or a file that it needs. Name another with -o.")
    if os.path.isdir(output) or not os.access(os.path.dirname(output) or ".", os.W_OK):
        raise BuildError(f"{output} cannot be written: it must be a file in a writable folder.")
    return output


def _profiles(named_shapes: list[tuple[str, list[tuple[int, ...]]]]) -> list[dict[str, Range]]:
    """Groups the `--shape` options. An input that is named again starts another profile."""
    profiles: list[dict[str, Range]] = [{}]
    for name, shapes in named_shapes:
        if name in profiles[-1]:
            profiles.append({})
        profiles[-1][name] = shapes if len(shapes) == 3 else shapes[0]
    return profiles


def _arrays(path: str) -> Batch:
    import numpy as np

    try:
        loaded = np.load(path, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # NumPy, zipfile and the system each have their own
        raise BuildError(f"{path} cannot be read as .npy or .npz: {error}") from error
