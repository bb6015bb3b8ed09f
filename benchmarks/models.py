"""Real models through `trtsafe.compile` in fp16, each within the program that uses it.

For each: the build's seconds, the error on data that the build never saw, and the median microseconds of one call at
batch 1, beside torch in fp16. `--torch-compile` times `torch.compile` instead of trtsafe, and needs no TensorRT.
"""

import argparse
import copy
import json
import statistics
import time
import traceback
from functools import partial

import trtsafe

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXTS = [
    "The cat sat on the mat, and would not be moved.",
    "Engines run fast.",
    "A third, somewhat longer sentence than those, about nothing in particular.",
]
BUILD = {"precision": "fp16"}
LENGTHS = {"*": ((1, 1), (1, 32), (32, 256))}


def error(got, expected):
    got, expected = (torch.as_tensor(it).double().cpu() for it in (got, expected))
    return float(f"{(got - expected).norm() / expected.norm():.2g}")


def picture(seed, size=(640, 480)):
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, "skyblue")
    for _ in range(12):
        corner, colour = rng.integers(0, size), tuple(rng.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).ellipse([*corner, *(corner + rng.integers(20, size[1] // 2))], colour)
    return image


# Each gives a model, one call's arguments at batch 1, build's options, and a trial of the compiled one.


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)

    def trial(fast):
        unseen = tokenizer(TEXTS[1:], padding=True, return_tensors="pt").to(DEVICE)
        fast(**unseen)  # torch serves the first call at a shape
        return {"error": error(fast(**unseen)[0], model(**unseen)[0])}

    return model, dict(tokenizer(TEXTS[:1], return_tensors="pt").to(DEVICE)), {"shapes": LENGTHS}, trial


def detr():
    name = "facebook/detr-resnet-50"
    model, processor = (
        transformers.DetrForObjectDetection.from_pretrained(name),
        transformers.DetrImageProcessor.from_pretrained(name),
    )

    # On drawn shapes some of its queries are so unstable that fp16 moves them by a third, and the check refuses.
    seen, unseen = (processor(it, return_tensors="pt").to(DEVICE) for it in load_sample_images().images)

    def trial(fast):
        halves = {name: halved(tensor) for name, tensor in unseen.items()}
        results = fast(**unseen), model(**unseen), copy.deepcopy(model).half()(**halves)
        (got,), (expected,), (in_half,) = (
            processor.post_process_object_detection(it, 0, [(427, 640)]) for it in results
        )
        figures = {key: error(got[key], expected[key]) for key in ("boxes", "scores")}
        worst = (got["scores"] - expected["scores"]).abs().argmax()
        rest = torch.arange(100, device=DEVICE) != worst
        figures["scores but for the worst query"] = error(got["scores"][rest], expected["scores"][rest])
        return {
            **figures,
            "error": figures["scores"],
            "scores in torch's fp16": error(in_half["scores"], expected["scores"]),
        }

    return model, dict(seen), {}, trial


def whisper():
    name = "openai/whisper-tiny"
    whole = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval().to(DEVICE)
    extractor, encoder = transformers.WhisperFeatureExtractor.from_pretrained(name), whole.model.encoder

    def melody(seed):
        pitches = np.random.default_rng(seed).uniform(200, 900, 20).repeat(4000)
        sound = np.sin(np.cumsum(pitches) * 2 * np.pi / 16000) / 4
        return extractor(sound, sampling_rate=16000, return_tensors="pt").input_features.to(DEVICE)

    def trial(fast):
        expected = whole.generate(melody(1), max_new_tokens=20, language="en")
        whole.model.encoder = fast
        whole.generate(melody(2), max_new_tokens=2, language="en")
        same = torch.equal(whole.generate(melody(1), max_new_tokens=20, language="en"), expected)
        return {"same tokens": same, "error": error(fast(input_features=melody(1))[0], encoder(melody(1))[0])}

    return encoder, {"input_features": melody(0)}, {}, trial


class FromFrames(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.net.pretrained_cfg[name]) * 255)

    def forward(self, frames):
        return self.net(((frames - self.mean) / self.std).permute(0, 3, 1, 2))


def resnet():
    model, frames = FromFrames(), [np.array(picture(seed, (224, 224)))[None] for seed in range(33)]

    def trial(fast):
        got = np.concatenate(list(trtsafe.engines(fast)[""].map(frames[1:])))
        return {"error": error(got, model(torch.tensor(np.concatenate(frames[1:]), device=DEVICE)))}

    return model, {"frames": torch.tensor(frames[0], device=DEVICE)}, {}, trial


def ssdlite():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    first, second = ([torchvision.transforms.functional.to_tensor(picture(seed)).to(DEVICE)] for seed in (0, 1))
    return (
        model,
        {"images": first},
        {},
        lambda fast: {"scores": error(fast(images=second)[0]["scores"], model(second)[0]["scores"])},
    )


def t5():
    name = "google-t5/t5-small"
    model, tokenizer = (
        transformers.T5EncoderModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    first, second = (
        dict(tokenizer([text * 9], max_length=32, truncation=True, return_tensors="pt").to(DEVICE))
        for text in TEXTS[::2]
    )

    def trial(fast):
        engine = trtsafe.engines(fast)[""]
        by_hand = trtsafe.build(model, first, keep_fp32=["*layer_norm"], **BUILD)
        engines = {"repaired": engine, "keep_fp32": by_hand}
        times = microseconds({key: lambda it=it: it(second) for key, it in engines.items()})
        return {"error": error(fast(**second)[0], model(**second)[0]), "kept": len(engine.check.kept_fp32), **times}

    return model, first, {}, trial


MODELS = {each.__name__: each for each in (minilm, detr, whisper, resnet, ssdlite, t5)}


def microseconds(calls, seconds=0.7):
    """They take short turns, so that drift hits all alike."""
    times = {name: [] for name in calls}
    while min(map(len, times.values())) < 40 or sum(map(sum, times.values())) < seconds * len(calls):
        for name, call in calls.items():
            for step in range(25):
                start = time.perf_counter()
                call()
                torch.cuda.synchronize()
                times[name] += [time.perf_counter() - start] if step >= 5 else []
    return {name: round(statistics.median(values) * 1e6, 1) for name, values in times.items()}


def halved(value):
    if isinstance(value, list):
        return list(map(halved, value))
    return value.half() if value.is_floating_point() else value


def measure(name, with_torch_compile, layers):
    torch.manual_seed(0)
    model, arguments, options, trial = MODELS[name]()
    half, halves = copy.deepcopy(model.eval().to(DEVICE)).half(), {key: halved(it) for key, it in arguments.items()}
    if with_torch_compile:
        compiled = torch.compile(half, mode="reduce-overhead")
        compiled(**halves)
        return microseconds({"torch.compile": lambda: compiled(**halves)})
    start = time.perf_counter()
    fast = trtsafe.compile(model, arguments, **BUILD, **options)
    engines = trtsafe.engines(fast)
    figures = {"build, seconds": round(time.perf_counter() - start), "engines": list(engines), **trial(fast)}
    calls = {"trtsafe": lambda: fast(**arguments)}
    if "" in engines:
        figures["error in the check"] = float(f"{engines[''].check.worst:.2g}")
        engine, tensors = engines[""], [arguments[spec.name] for spec in engines[""].inputs]
        calls["its engine alone"] = lambda: engine(*tensors)
        if layers:
            slowest = trtsafe.benchmark(engine, seconds=0.05, warm_up=0.05, layers=layers).as_dict()["results"][0]
            figures["slowest layers"] = [(layer["name"][:90], round(layer["share"], 2)) for layer in slowest["layers"]]
    figures.update({**microseconds({"eager": lambda: half(**halves)}), **microseconds(calls)})
    return {**figures, "calls in torch": trtsafe.report(fast).torch_calls}


def generating():
    """A model that generates stays in torch. This is what it then costs to have compiled it."""
    config = transformers.GPT2Config(n_layer=6, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval().to(DEVICE), torch.arange(1, 9, device=DEVICE)[None]
    modules = {"trtsafe": trtsafe.compile(model, **BUILD), "eager": model}
    calls = {name: partial(module.generate, ids, max_new_tokens=8) for name, module in modules.items()}
    return {"same tokens": torch.equal(*(call() for call in calls.values())), **microseconds(calls)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=[*MODELS, "generate"])
    parser.add_argument("--optimization-level", type=int)
    parser.add_argument("--torch-compile", action="store_true")
    parser.add_argument("--layers", type=int, default=0, help="list this many of each engine's slowest")
    options, failed = parser.parse_args(), False
    BUILD["optimization_level"] = options.optimization_level
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "transformers", transformers.__version__)
    for name in options.model or [*MODELS, "generate"]:
        try:
            with torch.no_grad():
                figures = generating() if name == "generate" else measure(name, options.torch_compile, options.layers)
                print(name, json.dumps(figures), flush=True)
        except Exception:  # the others are still worth their time
            failed = traceback.print_exc() or True
    raise SystemExit(failed)
