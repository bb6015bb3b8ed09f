"""Writes this release's stored files, as `stored/VERSION.tar.xz`. It needs TensorRT-RTX, and no GPU."""

import io
import operator
import pickle
import tarfile
from functools import partial
from pathlib import Path
from unittest import mock

import trtsafe
from trtsafe.runtime import emulation
from trtsafe.torch2trt import torch2trt

import torch
from support import Emulating
from torch import nn


class Scale(nn.Module):
    def forward(self, x, factor):
        return {"y": x * factor, "first": x[:, 0]}


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def doubling(layers):
    """Each engine's part doubles its input, so that a test can stand in for the engines."""
    for layer in (part for part in layers.modules() if isinstance(part, nn.Linear)):
        layer.weight.data, layer.bias.data = torch.eye(8), torch.zeros(8)
    layers[0].weight.data *= 2
    return layers


def files():
    torch.manual_seed(0)
    x, ranges = torch.randn(2, 4), ((1, 4), (2, 4), (8, 4))
    engine = trtsafe.build(Scale(), [x, 2.0], shapes={"x": ranges}, check=False)
    yield "scale.engine", engine.plan
    engine.metadata = {"a": 1}
    yield "engine.pickle", pickle.dumps(engine)
    module = torch2trt(Scale(), [x, 2.0], max_batch_size=8)
    yield "checkpoint.pth", saved(module.state_dict())
    yield "module.pickle", pickle.dumps(module)
    yield "compiled.pt", saved(trtsafe.compile(nn.LSTM(4, 2), [torch.randn(3, 1, 4)], fallback=False))

    first, last = (doubling(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))) for _ in range(2))
    model, x = nn.Sequential(first, nn.Linear(8, 8), last), torch.randn(2, 8)
    with mock.patch.object(emulation, "emulator", Emulating(partial(operator.mul, 2))):
        yield "parts.pt", saved(trtsafe.compile(model, [x], parts=["0", "2"], fallback=False))
        yield "learnt.pt", saved(trtsafe.compile(first, [x]))
        yield "learnt-parts.pt", saved(trtsafe.compile(model, [x], parts=["0", "2"]))


if __name__ == "__main__":
    with tarfile.open(Path(__file__).parent / f"stored/{trtsafe.__version__}.tar.xz", "w:xz") as archive:
        for name, content in files():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
