"""What the check costs for a right fp16 engine: MiniLM on 128 tokens, at a usual batch and at ten times that.

Memory is the most that the check holds on the host at once, as a multiple of one call's outputs. The second start is
another `build` with the same data, which exports the model and finds its plan and verdict in the cache.
"""

import json
import os
import tempfile
import time
import tracemalloc
from unittest import mock

import trtsafe
from trtsafe.builder import candidate

import torch
import transformers


def measure(batch):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval().cuda()
    ids = torch.randint(1000, 20000, (batch, 128), device="cuda")
    examples, real, figures = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, candidate.check, {}
    with torch.no_grad():
        output_bytes = sum(tensor.numel() * 4 for tensor in model(**examples).values())

    def measured(run, reference, cases, *rest):
        runs = []
        start = time.perf_counter()
        real(run, lambda *arguments: runs.append(None) or reference(*arguments), cases, *rest)
        figures.update({"cases": len(cases), "runs of the model": len(runs), "seconds": time.perf_counter() - start})
        tracemalloc.start()
        verdict = real(counted(run), counted(reference), cases, *rest)
        figures["memory"] = tracemalloc.get_traced_memory()[1] / output_bytes
        tracemalloc.stop()
        return verdict

    with mock.patch.object(candidate, "check", measured):
        figures["error"] = trtsafe.build(model, examples, precision="fp16").check.worst
    start = time.perf_counter()
    trtsafe.build(model, examples, precision="fp16")
    figures["warm start, s"] = time.perf_counter() - start
    return {name: float(f"{value:.3g}") for name, value in figures.items()}


def counted(function):
    """tracemalloc sees only the memory that NumPy has allocated."""
    return lambda *arguments: [output.copy() for output in function(*arguments)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRTSAFE_CACHE"]:
        print(torch.cuda.get_device_name())
        for size in (32, 320):
            print(size, json.dumps(measure(size)), flush=True)
