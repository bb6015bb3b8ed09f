"""Calls of ever-changing shapes through `compile` with no examples, beside `torch.compile(dynamic=True)`.

Ours are timed on their first pass, from the moment when the first engine is ready. The peer's are on their second.
The two take turns, call by call. With `--fill`, it only builds, so that several can do that at once beforehand.
"""

import argparse
import copy
import json
from contextlib import nullcontext
from functools import partial

import trtsafe

import numpy as np
import torch
import transformers
from speed import DEVICE, error, pretrained, seconds_of, text_batches

BUCKET = 32  # tokens


def texts(count):
    return pretrained("minilm"), text_batches(count)


def bucketed_texts(count):
    model, batches = texts(count)
    pad = torch.nn.functional.pad
    return model, [{name: pad(ids, (0, -ids.size(1) % BUCKET)) for name, ids in batch.items()} for batch in batches]


def clips(count):
    torch.manual_seed(0)
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()).eval().to(DEVICE)
    lengths = np.random.default_rng(0).integers(16_000, 160_000, count // 5)
    return model, [{"input_values": torch.randn(1, length, device=DEVICE)} for length in lengths]


WORK = {"texts": texts, "autocast": texts, "buckets": bucketed_texts, "clips": clips}


def until_the_first_engine(fast, batches):
    for batch in batches:
        fast(**batch)
        if trtsafe.wait(fast) and trtsafe.engines(fast):
            return
    raise RuntimeError(trtsafe.report(fast))


def in_half(batch):
    return {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in batch.items()}


def measure(name, count, only_fills):
    (model, batches), is_autocast = WORK[name](count), name == "autocast"
    fast = trtsafe.compile(model, progress=False, **({} if is_autocast else {"precision": "fp16"}))
    peer = torch.compile(model if is_autocast else copy.deepcopy(model).half(), dynamic=True)
    theirs = batches if is_autocast else list(map(in_half, batches))
    with torch.autocast(DEVICE, torch.float16) if is_autocast else nullcontext():
        for batch in theirs[: 50 if only_fills else None]:
            peer(**batch)
        until_the_first_engine(fast, batches)
        if only_fills:
            return {}
        before = trtsafe.report(fast).engine_calls
        calls = ((partial(fast, **ours), partial(peer, **batch)) for ours, batch in zip(batches, theirs))
        times = [list(map(seconds_of, pair)) for pair in calls]
        share = (trtsafe.report(fast).engine_calls - before) / len(batches)
        worst = error(fast(**batches[-1]), model(**batches[-1]))
    ours, peers = np.mean(times, 0) * 1e3
    figures = {"calls": len(batches), "shapes": len({next(iter(batch.values())).shape for batch in batches})}
    figures.update({"on engines": round(share, 3), "mean, ms": round(ours, 2), "the peer's, ms": round(peers, 2)})
    return {**figures, "speedup": round(peers / ours, 2), "error": worst}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORK))
    parser.add_argument("--calls", type=int, default=1500, help="of texts. There are a fifth as many clips")
    parser.add_argument("--fill", action="store_true")
    options = parser.parse_args()
    for name in options.work:
        with torch.no_grad():
            print(name, json.dumps(measure(name, options.calls, options.fill)), flush=True)


if __name__ == "__main__":
    main()
