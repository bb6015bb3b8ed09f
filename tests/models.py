"""Torch modules that the builder's tests share."""

import torch
from torch import nn


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10)).eval()


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)).eval()


class RootMeanSquare(nn.Module):
    def forward(self, x):
        return x / (x * x).abs().mean(-1, keepdim=True).sqrt()  # a plain sum of squares would be in fp32 from the start


class Overflowing(nn.Module):
    """Its activations fit fp16, but their squares in `norm` do not."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(1024, 1024), RootMeanSquare(), nn.Linear(1024, 1024)
        self.first.weight.data *= 2000

    def forward(self, x):
        return self.last(self.norm(self.first(x)))


class Nested(nn.Module):
    def forward(self, x, extra, scale=1.0):
        return {"sum": x + extra["b"][0] * scale, "parts": [x - extra["a"], (x.argmax(-1),)]}


class Encoder(nn.Module):
    """In the style of BERT: token and position embeddings, masked attention, layer norms."""

    def __init__(self, width=128, heads=4, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.heads, self.size = heads, width // heads
        self.tokens, self.positions = nn.Embedding(1000, width), nn.Embedding(128, width)
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.Linear(width, 3 * width),
                    nn.Linear(width, width),
                    nn.LayerNorm(width),
                    nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
                    nn.LayerNorm(width),
                ]
            )
            for _ in range(depth)
        )

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length, device=ids.device))
        hidden = (1.0 - mask[:, None, None, :].float()) * -10000.0
        for project, merge, first_norm, feed, second_norm in self.layers:
            query, key, value = project(x).view(batch, length, 3, self.heads, self.size).permute(2, 0, 3, 1, 4)
            weights = (query @ key.transpose(-1, -2) / self.size**0.5 + hidden).softmax(-1)
            x = first_norm(x + merge((weights @ value).transpose(1, 2).reshape(batch, length, -1)))
            x = second_norm(x + feed(x))
        return x


class Function(nn.Module):
    """`function` gets the arguments, and then the layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *x):
        return self.function(*x, *self.layers)
