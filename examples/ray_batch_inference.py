"""Batch inference on Ray, with one engine in each actor: `python ray_batch_inference.py MODEL.engine`."""

import argparse
import itertools
from collections import deque

import trtsafe

import numpy as np
import ray


class Worker:
    def __init__(self, engine):
        self.engine = engine  # it arrives as a plan, and goes to this actor's GPU at the first call

    def infer(self, batch):
        return self.engine(batch)


def infer_all(engine, batches, actors, gpus_each=1, worker=Worker):
    """Yields the results in order, with at most two batches waiting for each actor."""
    stored = ray.put(engine)
    pool = [ray.remote(worker).options(num_gpus=gpus_each).remote(stored) for _ in range(actors)]
    pending = deque()
    for actor, batch in zip(itertools.cycle(pool), batches):
        pending.append(actor.infer.remote(batch))
        if len(pending) >= 2 * actors:
            yield ray.get(pending.popleft())
    yield from map(ray.get, pending)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=argparse.FileType("rb"), help="a plan with one input of fixed shape")
    engine = trtsafe.Engine(parser.parse_args().engine.read())  # unlike `load`, this leaves the GPU alone
    ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        parser.exit(1, "This Ray cluster has no GPU.\n")
    (spec,) = engine.inputs
    batches = (np.random.default_rng(seed).random(spec.shape).astype(spec.dtype) for seed in range(100))
    print(f"{sum(1 for _ in infer_all(engine, batches, gpus))} batches on {gpus} GPUs")


if __name__ == "__main__":
    main()
