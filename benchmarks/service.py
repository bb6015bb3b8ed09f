"""What a service notices of a build: requests of changing shapes, back to back, through `compile` with no examples.

Each model's service starts twice, in processes of their own: with an empty cache, and then with the one that it left,
and other first requests. The model itself serves the same requests before and after, for the eager mean. It also
repeats every seventh request, which tells the builder's use of the machine from the module's own overhead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice

import trtsafe

import numpy as np
import torch
from speed import NAMES, error, inputs, pretrained, seconds_of, tokens

REQUESTS, EAGER_CALLS, LONGEST_SECONDS = 48, 480, 900


def requests_for(name, seed):
    dice = np.random.default_rng(seed)
    batches = dice.choice([1, 2, 4, 8], REQUESTS).tolist()
    if name == "minilm":
        return [tokens(dice, batch, int(dice.integers(16, 128))) for batch in batches]
    return [inputs(name, batch, number) for number, batch in enumerate(batches)]


def milliseconds(module, requests, count):
    return [seconds_of(partial(module, **request)) * 1e3 for request in islice(cycle(requests), count)]


def serve(name, seed):
    model, requests = pretrained(name), requests_for(name, seed)
    milliseconds(model, requests, REQUESTS)
    eager, start = milliseconds(model, requests, EAGER_CALLS), time.perf_counter()
    fast, times, beside = trtsafe.compile(model, precision="fp16"), [], []
    for request in cycle(requests):
        times.append(seconds_of(partial(fast, **request)) * 1e3)
        if len(times) % 7 == 0:
            beside += milliseconds(model, [request], 1)
        if len(times) % 49 == 0 and trtsafe.report(fast).engine_calls:
            break
        if time.perf_counter() > start + LONGEST_SECONDS:
            raise RuntimeError(trtsafe.report(fast))
    seconds, later = time.perf_counter() - start, milliseconds(fast, requests, EAGER_CALLS)
    eager += milliseconds(model, requests, EAGER_CALLS)
    return {
        "until an engine serves, s": round(seconds, 1),
        "requests until then": len(times),
        "the first, ms": round(times[0]),
        "the slowest other, ms": round(max(times[1:] + later)),
        "its number": int(np.argmax(times[1:] + later)) + 2,
        "mean until then, ms": round(np.mean(times), 2),
        "eager mean, ms": round(np.mean(eager), 2),
        "eager mean beside the build, ms": round(np.mean(beside), 2),
        "until then, over eager": round(np.mean(times) / np.mean(eager), 3),
        "medians until then and eager, ms": np.round([np.median(times), np.median(eager)], 2).tolist(),
        "mean in the end, ms": round(np.mean(later[-2 * REQUESTS :]), 2),
        "error": error(fast(**requests[0]), model(**requests[0])),
    }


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
