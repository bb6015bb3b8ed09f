"""`trtsafe.compile` without examples, beside `torch.compile` with `reduce-overhead` and fixed shapes, in fp16.

It gives the seconds until the first compiled result, and the median microseconds of a call with its wait. Besides the
default entries, `other:vit:1` times a checkout of version 0.3.0, and `weights:vit:1` times refits.
"""

import copy
import logging
import os
import statistics
import tempfile
import time

import trtsafe

import numpy as np
import torch
import workers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "resnet50": "resnet50.a1_in1k",
}
CALLS = [f"{name}:{batch}" for name in NAMES for batch in (1, 32)]
TURNS, SECONDS_PER_TURN = 10, 0.12
CHECKSUM_BYTES = 32  # at the start of each file in trtsafe's cache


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


def inputs(name, batch, seed):
    rng, batch = np.random.default_rng(seed), int(batch)
    if name == "minilm":
        return tokens(rng, batch, 128)
    coarse = torch.tensor(rng.standard_normal((batch, 3, 14, 14), np.float32), device=DEVICE)
    return {"x": torch.nn.functional.interpolate(coarse, 224, mode="bilinear")}


def in_half(batch):
    return {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in batch.items()}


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


def other(name, batch, wait):
    """Version 0.3.0 builds from this one's timing cache, so that TensorRT picks the same tactics for equal layers."""
    from trtsafe.builder import cache
    from trtsafe.runtime import driver

    os.environ["TRTSAFE_CACHE"] = str(workers.cache_for("other", name, batch))
    for file in workers.cache_for(name, batch).rglob("*.timing"):
        cache.write(cache.key(driver.device(0), []) + ".timing", file.read_bytes()[CHECKSUM_BYTES:])
    return ours(name, batch, wait)


def peer(name, batch, wait):
    model = pretrained(name).half()
    arguments = in_half(inputs(name, batch, 1))
    is_timed, start = wait(), time.perf_counter()
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    seconds_of(lambda: compiled(**arguments))
    figures = {"first result, s": round(time.perf_counter() - start, 2), "torch": torch.__version__}
    if is_timed:
        calls = {"us": lambda: compiled(**arguments), "us, eager": lambda: model(**arguments)}
        figures.update(microseconds(calls, wait))
    return figures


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


if __name__ == "__main__":
    kinds = {"trtsafe": ours, "other": other, "torch.compile": peer, "weights": weights}
    raise SystemExit(
        workers.main(__doc__, kinds, [f"{kind}:{call}" for call in CALLS for kind in ("trtsafe", "torch.compile")])
    )
