"""What a service notices of a build: requests of changing shapes, back to back, through `compile` with no examples.

Each model's service starts twice, in processes of their own: with an empty cache, and then with the one that it left,
and other first requests. A host's speed drifts, so the eager mean is taken in short turns all through the build: the
builder is suspended, and the model itself serves the same requests.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

import trtsafe

import numpy as np
import psutil
import torch
from speed import NAMES, error, inputs, pretrained, seconds_of, tokens

REQUESTS, ROUNDS_PER_TURN, LONGEST_SECONDS = 24, 8, 900


def requests_for(name, seed):
    rng = np.random.default_rng(seed)
    batches = rng.choice([1, 2, 4, 8], REQUESTS).tolist()
    if name == "minilm":
        return [tokens(rng, batch, int(rng.integers(16, 128))) for batch in batches]
    return [inputs(name, batch, number) for number, batch in enumerate(batches)]


def milliseconds(module, requests):
    return [seconds_of(partial(module, **request)) * 1e3 for request in requests]


@contextmanager
def builder_suspended():
    builders = psutil.Process().children(recursive=True)
    for builder in builders:
        with suppress(psutil.NoSuchProcess):
            builder.suspend()
    yield
    for builder in builders:
        with suppress(psutil.NoSuchProcess):
            builder.resume()


def serve(name, seed):
    model, requests = pretrained(name), requests_for(name, seed)
    milliseconds(model, requests)
    start, fast = time.perf_counter(), trtsafe.compile(model, precision="fp16")
    times, building, eager = [], [], []
    for number in count(1):
        times += milliseconds(fast, requests)
        if not trtsafe.wait(fast, 0):
            building += times[-REQUESTS:]
        elif trtsafe.report(fast).engine_calls:
            break
        if number % ROUNDS_PER_TURN == 0:
            with builder_suspended():
                eager += milliseconds(model, requests)
        if time.perf_counter() > start + LONGEST_SECONDS:
            raise RuntimeError(trtsafe.report(fast))
    figures = {"until an engine runs, s": round(time.perf_counter() - start, 1), "requests until then": len(times)}
    times += milliseconds(fast, requests * 10)
    figures.update({"the first, ms": round(times[0]), "the slowest other, ms": round(max(times[1:]))})
    if not seed:
        figures["mean during the build, ms"] = round(np.mean(building), 2)
        figures["eager mean, ms"] = round(np.mean(eager), 2)
    figures["mean in the end, ms"] = round(np.mean(times[-2 * REQUESTS :]), 2)
    return {**figures, "error": error(fast(**requests[0]), model(**requests[0]))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(NAMES))
    parser.add_argument("--start", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start is not None:
        with torch.no_grad():
            figures = serve(options.models[0], options.start)
        return print(options.models[0], ("empty cache", "restart")[options.start], json.dumps(figures), flush=True)
    print(torch.cuda.get_device_name(), trtsafe.status().versions(), flush=True)
    for name in options.models:
        with tempfile.TemporaryDirectory() as os.environ["TRTSAFE_CACHE"]:
            for start in range(2):
                subprocess.run([sys.executable, __file__, name, f"--start={start}"], check=True)


if __name__ == "__main__":
    main()
