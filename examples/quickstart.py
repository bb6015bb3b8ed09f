"""Loads TensorRT beside torch, builds an engine and, given a GPU, runs and times it."""

import trtsafe  # first: it chooses the libraries, and loads TensorRT before torch

import torch
from torch import nn

print(trtsafe.status())

model = nn.Sequential(
    nn.Conv2d(3, 32, 3, stride=2),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
).eval()
x = torch.randn(8, 3, 64, 64)
if torch.cuda.is_available():
    model, x = model.cuda(), x.cuda()

engine = trtsafe.build(model, [x], precision="fp16")
engine.save("quickstart.engine")
print(f"\nBuilt quickstart.engine with {engine.built_by}: {engine.inputs[0]} -> {engine.outputs[0]}")
print(engine.check)

if trtsafe.has_gpu():
    print(f"Largest difference from torch: {(engine(x) - model(x)).abs().max():.1e}\n")
    print(trtsafe.benchmark(engine, model) if x.is_cuda else trtsafe.benchmark(engine))
else:
    print("Running it needs an NVIDIA GPU, and this machine has none.")
