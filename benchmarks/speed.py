"""`trtsafe.compile` without examples, beside `torch.compile` with `reduce-overhead` and fixed shapes, in fp16.

Each entry runs in a process of its own, twice. The first processes fill the caches. The second ones start together, and
then have the GPU one after another: for the seconds until the first compiled result, and then in short turns, so that
drift hits all alike, for the median microseconds of a call with its wait.
"""

import argparse
import copy
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import trtsafe

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "resnet50": "resnet50.a1_in1k",
}
CALLS = [f"{name}:{batch}" for name in NAMES for batch in (1, 32)]
TURNS, SECONDS_PER_TURN = 10, 0.12


def pretrained(name):
    if name == "minilm":
        import transformers

        return transformers.AutoModel.from_pretrained(NAMES[name]).eval().to(DEVICE)
    import timm

    return timm.create_model(NAMES[name], pretrained=True).eval().to(DEVICE)


def tokens(rng, batch, length):
    mask = np.arange(length) < rng.integers(length // 2, length, (batch, 1))
    values = {"input_ids": rng.integers(1000, 30000, (batch, length)) * mask, "attention_mask": mask.astype("int64")}
    return {name: torch.tensor(value, device=DEVICE) for name, value in values.items()}


def text_batches(count):
    rng = np.random.default_rng(0)
    sizes = zip(rng.choice([1, 2, 4, 8, 16, 32], count), rng.triangular(8, 32, 128, count).astype(int))
    return [tokens(rng, *size) for size in sizes]


def inputs(name, batch, seed):
    rng = np.random.default_rng(seed)
    if name == "minilm":
        return tokens(rng, batch, 128)
    coarse = torch.tensor(rng.standard_normal((batch, 3, 14, 14), np.float32), device=DEVICE)
    return {"x": torch.nn.functional.interpolate(coarse, 224, mode="bilinear")}


def seconds_of(call):
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def microseconds(calls, wait=lambda: None):
    """The medians, without the first quarter of each turn, in which caches and clocks recover."""
    times = {name: [] for name in calls}
    for _ in range(TURNS):
        wait()
        for name, call in calls.items():
            turn, end = [], time.perf_counter() + SECONDS_PER_TURN
            while time.perf_counter() < end:
                turn.append(seconds_of(call))
            times[name] += turn[len(turn) // 4 :]
    return {name: round(statistics.median(values) * 1e6, 1) for name, values in times.items()}


def error(got, expected):
    got, expected = (each if torch.is_tensor(each) else each[0] for each in (got, expected))
    return float(f"{(got.float() - expected).norm() / expected.norm():.2g}")


def until_an_engine_serves(fast, arguments):
    served = trtsafe.report(fast).engine_calls
    for _ in range(100):
        fast(**arguments)
        getattr(trtsafe, "wait", id)(fast)  # a checkout of 0.3.0 builds within the call
        if trtsafe.report(fast).engine_calls > served:
            return
    raise RuntimeError(trtsafe.report(fast))


def ours(name, batch, wait):
    model, arguments, unseen = pretrained(name), inputs(name, batch, 0), inputs(name, batch, 1)
    is_timed, start = wait(), time.perf_counter()
    fast = trtsafe.compile(model, precision="fp16", progress=False)
    seconds_of(lambda: until_an_engine_serves(fast, arguments))
    engine, figures = trtsafe.engines(fast)[""], {"first result, s": round(time.perf_counter() - start, 2)}
    figures.update(error=error(fast(**unseen), model(**unseen)), kept_fp32=len(engine.check.kept_fp32))
    if is_timed:
        figures.update(microseconds({"us": lambda: fast(**unseen), "us, its engine": lambda: engine(unseen)}, wait))
    return {**figures, "precision": engine.signature.precision, "calls in torch": trtsafe.report(fast).torch_calls}


def peer(name, batch, wait):
    model = pretrained(name).half()
    arguments = {key: each.half() if each.is_floating_point() else each for key, each in inputs(name, batch, 1).items()}
    is_timed, start = wait(), time.perf_counter()
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    seconds_of(lambda: compiled(**arguments))
    figures = {"first result, s": round(time.perf_counter() - start, 2), "torch": torch.__version__}
    if is_timed:
        calls = {"us": lambda: compiled(**arguments), "us, eager": lambda: model(**arguments)}
        figures.update(microseconds(calls, wait))
    return figures


def shapes(name, _, wait):
    """1,500 batches of some 500 shapes through a freshly loaded engine, and then the same again."""
    model, batches = pretrained(name), text_batches(1500)
    ranges = {"*": ((1, 1), (8, 64), (32, 128))}
    plan = trtsafe.build(model, batches[0], precision="fp16", shapes=ranges, progress=False).plan
    passes = {}

    def milliseconds(engine):
        times = [seconds_of(partial(engine, batch)) * 1e3 for batch in batches]
        return {"mean": np.mean(times), "p99": np.percentile(times, 99), "worst": max(times)}

    if wait():
        with trtsafe.load(plan, graphs=False) as engine:
            milliseconds(engine)  # loads the kernels
        with trtsafe.load(plan) as engine:
            passes = {title: milliseconds(engine) for title in ("First", "Second")}
    return passes


def weights(name, batch, wait):
    """Seconds until an engine serves each of four sets of weights, with an empty cache."""
    model, arguments, figures = pretrained(name), inputs(name, batch, 0), {"s": [], "us": [], "error": []}
    log = logging.getLogger("trtsafe")  # which tells why a refit gives way to a build
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    if wait():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as os.environ["TRTSAFE_CACHE"]:
            tuned, fast = copy.deepcopy(model), trtsafe.compile(model, precision="fp16", progress=False)
            for _ in range(4):
                figures["s"].append(round(seconds_of(lambda: until_an_engine_serves(fast, arguments)), 1))
                figures["error"].append(error(fast(**arguments), tuned(**arguments)))
                figures["us"].append(microseconds({"us": lambda: fast(**arguments)})["us"])
                for weight in tuned.parameters():
                    weight.mul_(1 + 0.05 * torch.randn_like(weight))
                fast.load_state_dict(tuned.state_dict())
    return figures


def work(entry, is_timed):
    def wait():
        if is_timed:
            print("ready", flush=True)
            input()
        return is_timed

    kind, name, batch = entry.split(":")
    with torch.no_grad():
        figures = {"trtsafe": ours, "other": ours, "torch.compile": peer, "shapes": shapes, "weights": weights}[kind](
            name, int(batch), wait
        )
    print(entry, json.dumps(figures), flush=True)


def is_ready(worker):
    """Passes on a worker's output, until it waits for a turn or ends."""
    for line in worker.stdout:
        if line == "ready\n":
            return True
        print(line, end="", flush=True)
    return False


def take_turn(worker):
    print(file=worker.stdin, flush=True)
    return is_ready(worker)


def main():
    entries = [f"{kind}:{call}" for call in CALLS for kind in ("trtsafe", "torch.compile")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "entries", nargs="*", default=[*entries, "shapes:minilm:0", "weights:minilm:1", "weights:resnet50:1"]
    )
    parser.add_argument("--peer-python", default=sys.executable, help="the Python for torch.compile")
    parser.add_argument("--other", default="", help="another checkout of trtsafe, for entries such as other:vit:1")
    parser.add_argument("--jobs", type=int, default=1, help="how many fill the caches at once; 0 if they are full")
    parser.add_argument("--worker", choices=("cold", "timed"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.entries[0], options.worker == "timed")

    def command(entry, stage):
        python = options.peer_python if entry.startswith("torch.compile") else sys.executable
        checkout = ["env", f"PYTHONPATH={options.other}"] if entry.startswith("other") else []
        return [*checkout, python, __file__, entry, "--worker", stage]

    print(torch.cuda.get_device_name(), trtsafe.status().versions(), flush=True)
    with ThreadPoolExecutor(options.jobs or 1) as pool:
        list(pool.map(subprocess.run, (command(entry, "cold") for entry in options.entries if options.jobs)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command(entry, "timed"), **pipes) for entry in options.entries]
    waiting = list(filter(is_ready, workers))
    print("From the caches:", flush=True)
    while waiting:
        waiting = list(filter(take_turn, waiting))
    return any(worker.wait() for worker in workers)


if __name__ == "__main__":
    raise SystemExit(main())
