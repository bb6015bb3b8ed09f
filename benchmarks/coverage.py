"""How much of widely deployed architectures `compile` puts on engines, in tiny configurations with random weights.

Each gets eight calls of changing shapes with no examples, and as many more as its parts need. Then it gets eight at new
shapes. Without a GPU, TensorRT-RTX still builds each plan, and its graph runs on the CPU in the engine's place.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import trtsafe
from trtsafe import trees

import diffusers
import numpy as np
import timm
import torch
import torchvision
import transformers
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
AUDIO = {**TEXT, "conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
BLOCKS = {"block_out_channels": (32, 32), "layers_per_block": 1}
HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 1}


def tokens(batch, length):
    mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


def images(size, name="x"):
    return lambda batch, _: {name: torch.randn(batch, 3, size, size)}


def any_images(batch, length):
    return {"x": torch.randn(batch, 3, 32 + 8 * (length % 5), 32 + 8 * (length % 7))}


def sound(batch, length):
    return {"input_values": torch.randn(batch, 37 * length)}


def hugging_face(name, inputs, **config):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**config)), inputs


def from_timm(name, inputs=any_images, **options):
    return lambda: timm.create_model(name, num_classes=10, **options), inputs


def from_torchvision(name, inputs=any_images, **options):
    return lambda: torchvision.models.get_model(name, **options), inputs


def denoising(batch, length):
    latents, text = torch.randn(batch, 4, 8, 8), torch.randn(batch, length, 32)
    return {"sample": latents, "timestep": torch.tensor(500), "encoder_hidden_states": text}


def flux(batch, length):
    given = {"hidden_states": (batch, 16, 4), "encoder_hidden_states": (batch, length, 32), "timestep": (batch,)}
    given.update(pooled_projections=(batch, 32), img_ids=(16, 3), txt_ids=(length, 3))
    return {name: torch.rand(shape) for name, shape in given.items()}


def stable_diffusion_unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    return diffusers.UNet2DConditionModel(cross_attention_dim=32, **BLOCKS, **blocks)


def autoencoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**BLOCKS, **blocks)


def flux_transformer():
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6)}
    return diffusers.FluxTransformer2DModel(in_channels=4, num_single_layers=1, **HEADS, **sizes)


def diffusion_transformer(batch, _):
    labels = torch.randint(1000, (batch,))
    return {"hidden_states": torch.randn(batch, 4, 8, 8), "timestep": labels, "class_labels": labels // 2}


SMALL_WHISPER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
DETECTOR = {"weights_backbone": None, "min_size": 64, "max_size": 64, "num_classes": 3}
MODELS = {
    "ResNet": from_torchvision("resnet18"),
    "MobileNetV3": from_torchvision("mobilenet_v3_small"),
    "ShuffleNetV2": from_torchvision("shufflenet_v2_x0_5"),
    "LR-ASPP": from_torchvision(
        "lraspp_mobilenet_v3_large", lambda *sizes: {"input": any_images(*sizes)["x"]}, weights_backbone=None
    ),
    "RetinaNet": from_torchvision("retinanet_resnet50_fpn", images(64, "images"), **DETECTOR),
    "RAFT": from_torchvision(
        "raft_small",
        lambda batch, _: {**images(128, "image1")(batch, _), **images(128, "image2")(batch, _), "num_flow_updates": 2},
    ),
    "EfficientNet": from_timm("test_efficientnet"),
    "ConvNeXt": from_timm("test_convnext"),
    "RegNet": from_timm("regnety_002"),
    "ViT": from_timm("test_vit", images(32), img_size=32),
    "Swin": from_timm(
        "swin_tiny_patch4_window7_224", images(56), img_size=56, embed_dim=24, depths=(2, 1), num_heads=(2, 2)
    ),
    "BERT": hugging_face("BertModel", tokens, **TEXT),
    "RoBERTa": hugging_face("RobertaModel", tokens, **TEXT),
    "DistilBERT": hugging_face("DistilBertModel", tokens, vocab_size=99, dim=32, n_layers=2, n_heads=2, hidden_dim=64),
    "DeBERTa-v2": hugging_face("DebertaV2Model", tokens, **TEXT, relative_attention=True, position_buckets=8),
    "MPNet": hugging_face("MPNetModel", tokens, **TEXT),
    "ModernBERT": hugging_face("ModernBertModel", tokens, **TEXT, pad_token_id=0),
    "T5's encoder": hugging_face("T5EncoderModel", tokens, vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=2),
    "GPT-2": hugging_face("GPT2Model", tokens, vocab_size=99, n_embd=32, n_layer=2, n_head=2, use_cache=False),
    "Llama": hugging_face("LlamaModel", tokens, **DECODER),
    "Qwen3": hugging_face("Qwen3Model", tokens, **DECODER),
    "CLIP's text": hugging_face("CLIPTextModel", tokens, **TEXT),
    "CLIP's vision": hugging_face("CLIPVisionModel", images(32, "pixel_values"), **VISION, intermediate_size=64),
    "DINOv2": hugging_face("Dinov2Model", images(32, "pixel_values"), **VISION),
    "SegFormer": hugging_face(
        "SegformerForSemanticSegmentation", lambda *sizes: {"pixel_values": any_images(*sizes)["x"]}, depths=[1] * 4
    ),
    "wav2vec2": hugging_face("Wav2Vec2Model", sound, **AUDIO),
    "HuBERT": hugging_face("HubertModel", sound, **AUDIO),
    "Whisper's encoder": (
        lambda: transformers.WhisperModel(transformers.WhisperConfig(max_source_positions=20, **SMALL_WHISPER)).encoder,
        lambda batch, _: {"input_features": torch.randn(batch, 80, 40)},
    ),
    "Stable Diffusion's UNet": (stable_diffusion_unet, denoising),
    "Its autoencoder": (autoencoder, images(16, "sample")),
    "DiT": (lambda: diffusers.DiTTransformer2DModel(sample_size=8, **HEADS), diffusion_transformer),
    "Flux": (flux_transformer, flux),
    "nn.TransformerEncoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2),
        lambda batch, length: {"src": torch.randn(batch, length, 32)},
    ),
}


def error(got, expected):
    pairs = zip(*([tensor.double() for _, tensor in trees.flatten(result)[1]] for result in (got, expected)))
    return max(float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)) for ours, theirs in pairs)


def with_batch_statistics(model, given):
    """Without them, the activations of an untrained network can fade away."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.train().momentum = 1.0
    model(**given)
    model.eval()


def row(name):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import on_the_cpu
    import support

    on_the_cpu.install()
    support.skip_speed_test()
    logging.getLogger("trtsafe").setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    (make, inputs), rng, worst = MODELS[name], np.random.default_rng(0), 0.0
    model = make().eval()
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        with_batch_statistics(model, inputs(8, 20))
    model.to(DEVICE)
    fast = trtsafe.compile(model, precision="fp16", optimization_level=0, progress=False, background=False)

    def call(batch, length):
        nonlocal worst
        given = {
            key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in inputs(batch, length).items()
        }
        worst = max(worst, error(fast(**given), model(**given)))

    for _ in range(4):
        for batch in (2, 3, 4, 5) * 2:
            call(batch, int(rng.integers(12, 32)))
        if trtsafe.report(fast).share_on_engines > 0.9:
            break
    for _ in range(3):
        call(3, 20)
    before = trtsafe.report(fast).engine_calls
    for batch, length in zip(range(6, 14), range(33, 41)):
        call(batch, length)
    report, engines = trtsafe.report(fast), trtsafe.engines(fast)
    reasons = [each for each in report.as_dict()["fallbacks"] if "" in each["calls"] and each["reason"] != "warming_up"]
    how = "One engine" if "" in engines else f"Parts: `{reasons[0]['reason']}`" if engines else "Eagerly"
    figures = {"runs as": how, "new shapes": f"{report.engine_calls - before} of 8", "error": float(f"{worst:.2g}")}
    return {**figures, "weights on engines": report.share_on_engines}, str(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--reports", action="store_true", help="also print each model's report, to stderr")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        os.environ.update(TRTSAFE_CACHE=folder, TRTSAFE_TEST_GRAPHS=folder)
        for name, future in [(name, pool.submit(row, name)) for name in options.models]:
            figures, report = ({"runs as": repr(future.exception())}, "") if future.exception() else future.result()
            print(name, json.dumps(figures), flush=True)
            print(report if options.reports else "", file=sys.stderr, end="\n" * options.reports)


if __name__ == "__main__":
    main()
