"""Compares engines with torch: a pretrained ResNet-18 in fp16 and int8, on random crops of your photographs."""

import argparse
import json
from pathlib import Path

import trtsafe

import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

BATCH, BATCHES = 32, 16
CROP = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, scale=(0.3, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def batches(photos):
    crops = torch.stack([CROP(photos[index % len(photos)]) for index in range(BATCH * BATCHES)])
    return crops.cuda().split(BATCH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of pictures")
    parser.add_argument("--weights", help="timm/resnet18.a1_in1k's model.safetensors; default: download it")
    parser.add_argument("--optimization-level", type=int)
    options = parser.parse_args()
    if not options.weights:
        from huggingface_hub import hf_hub_download

        options.weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = torchvision.models.resnet18()  # timm's has the same layers and names
    model.load_state_dict(load_file(options.weights))
    model.eval().cuda().requires_grad_(False)

    torch.manual_seed(0)
    photos = [Image.open(path).convert("RGB") for path in sorted(options.photos.iterdir())]
    calibration, held_out = batches(photos), batches(photos)
    expected = torch.cat([model(batch) for batch in held_out])
    print(f"{torch.cuda.get_device_name()}: {len(expected)} crops of {len(photos)} photographs")
    for precision, extra in (("fp16", {}), ("int8", {"calibration": calibration})):
        level = options.optimization_level
        engine = trtsafe.build(model, [held_out[0]], precision=precision, optimization_level=level, **extra)
        got = torch.cat(list(engine.map(held_out)))
        figures = {
            "error": float((got - expected).norm() / expected.norm()),
            "top-1": f"{(got.argmax(1) == expected.argmax(1)).float().mean():.1%}",
            "MB": len(engine.plan) / 1e6,
        }
        print(precision, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
