"""Small pipelines of real libraries, with random weights."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tiny_diffusion(diffusers):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 64), **blocks)
    scheduler = diffusers.DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1)
    pipe = diffusers.StableDiffusionPipeline(vae.eval(), None, None, unet.eval(), scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def save_lora(diffusers, peft, folder, seed, layers):
    unet = tiny_diffusion(diffusers).unet
    torch.manual_seed(seed)
    unet.add_adapter(peft.LoraConfig(r=4, target_modules=layers, init_lora_weights=False))
    weights = {name: 1.5 * weight for name, weight in peft.get_peft_model_state_dict(unet).items()}
    diffusers.StableDiffusionPipeline.save_lora_weights(
        folder, unet_lora_layers=weights, weight_name=f"{seed}.safetensors"
    )


def untrained_yolo(ultralytics):
    """Its norms are fitted to noise, since with their first values every activation dies out."""
    torch.manual_seed(0)
    yolo = ultralytics.YOLO("yolo11n.yaml")
    for norm in (part for part in yolo.model.modules() if isinstance(part, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        torch.nn.init.constant_(norm.weight, 0.2)
    with torch.no_grad():
        yolo.model.train()(torch.rand(4, 3, 256, 256))
    yolo.model.eval()
    return yolo
