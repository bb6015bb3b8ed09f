"""Runs a benchmark's entries, such as `trtsafe:vit:1`, in a process each, and gives them the GPU in turns.

Each entry runs twice. The first processes fill the caches. The second ones start together, and call `wait` before each
piece of timed work, so that drift in the host's speed affects all alike.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trtsafe

import torch


def cache_for(*arguments):
    """Each entry has its own, or it could load another's engine, whose range covers its shapes."""
    return Path(tempfile.gettempdir(), "trtsafe-benchmarks", "-".join(map(str, arguments)))


def work(entry, kinds, is_timed):
    def wait():
        """Returns at this process's next turn. While the caches are being filled, it returns False at once."""
        if is_timed:
            print("ready", flush=True)
            input()
        return is_timed

    kind, *arguments = entry.split(":")
    os.environ["TRTSAFE_CACHE"] = str(cache_for(*arguments))
    with torch.no_grad():
        print(entry, json.dumps(kinds[kind](*arguments, wait)), flush=True)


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


def main(description, kinds, entries):
    """`kinds` has a function for the first part of each entry, which takes the other parts and `wait`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("entries", nargs="*", default=entries)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python for torch.compile")
    parser.add_argument("--other", default="", help="a checkout of version 0.3.0, for the entries that begin `other:`")
    parser.add_argument("--jobs", type=int, default=1, help="how many fill the caches at once; 0 if they are full")
    parser.add_argument("--worker", choices=("cold", "timed"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.entries[0], kinds, options.worker == "timed")

    def command(entry, stage):
        python = options.peer_python if entry.startswith("torch.compile") else sys.executable
        checkout = ["env", f"PYTHONPATH={options.other}"] if entry.startswith("other") else []
        return [*checkout, python, sys.argv[0], entry, "--worker", stage]

    print(torch.cuda.get_device_name(), trtsafe.status().versions(), flush=True)
    for is_other in (False, True) if options.jobs else ():  # the other checkout needs this one's timing cache
        to_fill = (entry for entry in options.entries if entry.startswith("other") == is_other)
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(subprocess.run, (command(entry, "cold") for entry in to_fill)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command(entry, "timed"), **pipes) for entry in options.entries]
    waiting = list(filter(is_ready, workers))
    print("From the caches:", flush=True)
    while waiting:
        waiting = list(filter(take_turn, waiting))
    return any(worker.wait() for worker in workers)
