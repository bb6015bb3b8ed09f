"""Writes the tables of the README and `docs/benchmarks.md` from `figures.json`.

To replace one benchmark's figures first, name it and pass what it has printed:

    python benchmarks/speed.py | tee speed.log
    python benchmarks/tables.py speed speed.log --run "H100, TensorRT 8.6.0, torch 2.11"
"""

import argparse
import json
import re
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIGURES = ROOT / "benchmarks/figures.json"
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md"]
MODELS = {"minilm": "MiniLM", "vit": "ViT-S/16", "resnet50": "ResNet-50"}
BATCHES = (1, 32)
TRAFFIC = {
    "texts": "MiniLM",
    "autocast": "MiniLM under autocast",
    "buckets": "MiniLM, padded to multiples of 32",
    "clips": "wav2vec2-base",
}
RUNNER_CASES = {
    "a different tensor each call": "A new GPU tensor for each call",
    "GPU tensors": "The same GPU tensor",
    "4 alternating shapes": "4 alternating batch sizes",
    "256 alternating shapes": "256 alternating batch sizes",
    "NumPy": "NumPy arrays",
    "each batch of many": "Per batch of many, with one sync at the end",
}


def ratio(time, baseline):
    return f"{time / baseline:.2f}"


def by_model(results, ours, theirs):
    """Yields each model and batch size, with the figures of two of `speed.py`'s entries."""
    for name, title in MODELS.items():
        for batch in BATCHES:
            yield title, batch, results[f"{ours}:{name}:{batch}"], results[f"{theirs}:{name}:{batch}"]


def headline(results):
    yield "Speedup over `torch.compile`", *(f"Batch {batch}" for batch in BATCHES)
    rows = {}
    for title, _, ours, peer in by_model(results, "trtsafe", "torch.compile"):
        rows.setdefault(title, []).append(ratio(peer["us"], ours["us"]))
    yield from ((title, *speedups) for title, speedups in rows.items())


def speed(results):
    yield "Model", "Batch", "Relative error", "trtsafe, µs", "`torch.compile`, µs", "Speedup", "Eager, µs"
    for title, batch, ours, peer in by_model(results, "trtsafe", "torch.compile"):
        yield title, batch, ours["error"], ours["us"], peer["us"], ratio(peer["us"], ours["us"]), peer["us, eager"]


def guards(results):
    alone = "Its engine alone, µs"
    yield "Model", "Batch", "With the guards, µs", alone, "0.3.0, µs", alone, "Time over 0.3.0's"
    for title, batch, ours, other in by_model(results, "trtsafe", "other"):
        times = (version[key] for version in (ours, other) for key in ("us", "us, its engine"))
        yield title, batch, *times, ratio(ours["us"], other["us"])


def traffic(results):
    yield "Model", "Shapes", "Share on engines", "trtsafe, ms", "`torch.compile`, ms", "Speedup", "Bare TensorRT, ms"
    for name, title in TRAFFIC.items():
        if ours := results.get(f"trtsafe:{name}"):
            means = ours["mean, ms"], results[f"torch.compile:{name}"]["mean, ms"]
            bare = results.get(f"tensorrt:{name}", {}).get("mean, ms")
            yield title, ours["shapes"], ours["on engines"], *means, ratio(*means[::-1]), bare


def service(results):
    names = [name for name in MODELS if f"{name} empty cache" in results]
    yield "", *map(MODELS.get, names)
    for title, start, key in (
        ("First request, ms", "empty cache", "the first, ms"),
        ("Slowest later request, ms", "empty cache", "the slowest other, ms"),
        ("Mean during the build, ms", "empty cache", "mean during the build, ms"),
        ("Eager mean, ms", "empty cache", "eager mean, ms"),
        ("Mean on the engine, ms", "empty cache", "mean in the end, ms"),
        ("Seconds until the engine runs, cold start", "empty cache", "until an engine runs, s"),
        ("Seconds until the engine runs, warm start", "restart", "until an engine runs, s"),
    ):
        yield title, *(results[f"{name} {start}"][key] for name in names)


def runners(results):
    yield "µs", *results
    for case, title in RUNNER_CASES.items():
        yield f"**{title}**", *[None] * len(results)
        for runner in dict.fromkeys(runner for figures in results.values() for runner in figures.get(case, ())):
            yield runner, *(figures.get(case, {}).get(runner) for figures in results.values())


def plain(first, columns, results):
    """One row for each result, with `columns` as a heading for each key."""
    yield first, *columns.values()
    for name, figures in results.items():
        yield name, *map(figures.get, columns)


TABLES = {  # each with the benchmark that it shows
    "headline": ("speed", headline),
    "speed": ("speed", speed),
    "guards": ("guards", guards),
    "service": ("service", service),
    "runners": ("runners", runners),
    "traffic": ("traffic", traffic),
    "coverage": (
        "coverage",
        partial(
            plain,
            "Architecture",
            {"runs as": "Runs as", "new shapes": "New shapes on engines at once", "error": "Relative error"},
        ),
    ),
    "loader": (
        "loader",
        partial(plain, "", {"import": "`import trtsafe`, ms", "choice": "Choosing, ms", "MiB": "Added memory, MiB"}),
    ),
}


def cell(value):
    if not isinstance(value, (int, float)):
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(name, figures):
    benchmark, rows_of = TABLES[name]
    if benchmark not in figures:
        return "This has not been measured."
    heading, *rows = ("| " + " | ".join(map(cell, row)) + " |" for row in rows_of(figures[benchmark]["results"]))
    rule = "|" + "---|" * (heading.count("|") - 1)
    return "\n".join([heading, rule, *rows, "", f"Measured on: {figures[benchmark]['run']}."])


def with_tables(text, figures):
    """Replaces what stands between `<!-- table: NAME -->` and `<!-- end -->`."""
    block = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
    return block.sub(lambda match: f"{match[1]}{table(match[2], figures)}\n{match[3]}", text)


def results_in(output):
    """Reads the lines of the form `NAME {JSON}`. A later line replaces an earlier one with the same name."""
    return {name: json.loads(figures) for name, figures in re.findall(r"^([^{\n]+) (\{\".*\})$", output, re.MULTILINE)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", nargs="?", choices=sorted({benchmark for benchmark, _ in TABLES.values()}))
    parser.add_argument("output", nargs="?", type=Path)
    parser.add_argument("--run", help="the card and the versions")
    options, figures = parser.parse_args(), json.loads(FIGURES.read_text("utf-8"))
    if options.benchmark:
        results = results_in(options.output.read_text("utf-8")) if options.output else None
        if not (results and options.run):
            parser.error("a benchmark needs a file with its results, and --run")
        figures[options.benchmark] = {"run": options.run, "results": results}
    pages = {page: with_tables(page.read_text("utf-8"), figures) for page in PAGES}
    FIGURES.write_text(json.dumps(figures, indent=1) + "\n", "utf-8")
    for page, text in pages.items():
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
