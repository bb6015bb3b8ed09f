"""Real libraries' own pipelines, with one new line each."""

import copy
import os

import trtsafe

import numpy as np
import pytest
import torch
from pipelines import save_lora, tiny_diffusion, untrained_yolo
from support import relative_error
from torch import nn
from twins import DEVICE, assert_agree, served

pytestmark = [pytest.mark.child, pytest.mark.gpu_if_any]
os.environ["YOLO_OFFLINE"] = "true"
WORDS = "the quick brown fox jumps over a lazy dog while engines run on any graphics card that is near".split()  # noqa: SIM905
OPTIONS = {"precision": "fp16", "optimization_level": int(os.environ.get("TRTSAFE_TEST_LEVEL", "0"))}


@pytest.fixture(autouse=True)
def nothing_is_built_in_this_process(builds):
    yield
    assert builds == []


def show(fast):
    print(trtsafe.report(fast))


@pytest.mark.parametrize("what", ["the model", "its transformer"])
def test_sentence_transformers_on_mixed_lengths(what):
    library = pytest.importorskip("sentence_transformers")
    model, rng = (
        library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE),
        np.random.default_rng(0),
    )
    if what == "the model":
        fast = trtsafe.compile(model, **OPTIONS)
    else:
        fast = copy.deepcopy(model)
        fast[0] = trtsafe.compile(fast[0], **OPTIONS)

    def encode_new_texts():
        for _ in range(26):
            texts = [" ".join(rng.choice(WORDS, rng.integers(2, 18))) for _ in range(4)]
            assert relative_error(fast.encode(texts), model.encode(texts)) < 0.01
            trtsafe.wait(fast)

    for _ in range(4):
        encode_new_texts()
    with served(fast, 0.9):
        encode_new_texts()
    assert len(trtsafe.engines(fast)) == 1
    show(fast)


def test_diffusers_with_two_schedulers_and_two_loras(tmp_path):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    save_lora(diffusers, peft, tmp_path, 1, ["to_q", "to_v", "to_out.0"])
    save_lora(diffusers, peft, tmp_path, 2, ["conv1", "to_v"])
    plain, pipe, prompts = tiny_diffusion(diffusers), tiny_diffusion(diffusers), torch.randn(2, 1, 7, 32, device=DEVICE)
    pipe.unet = trtsafe.compile(pipe.unet, **OPTIONS)
    pipe.vae = trtsafe.compile(pipe.vae, **OPTIONS)

    def image(each):
        return each(
            prompt_embeds=prompts[0],
            negative_prompt_embeds=prompts[1],
            num_inference_steps=10,
            guidance_scale=2,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images

    def after(change, warm_ups=2):
        for each in (plain, pipe):
            change(each)
        expected = image(plain)
        for _ in range(warm_ups):
            assert_agree(image(pipe), expected, 0.01)
            trtsafe.wait(nn.ModuleList([pipe.unet, pipe.vae]))
        with served(pipe.unet, 0.9), served(pipe.vae):
            assert_agree(image(pipe), expected, 0.01)
        return expected

    def euler(each):
        each.scheduler = diffusers.EulerDiscreteScheduler.from_config(each.scheduler.config)

    after(lambda each: None, warm_ups=4)
    images = [
        after(euler),
        after(lambda each: each.load_lora_weights(tmp_path, weight_name="1.safetensors", adapter_name="one")),
        after(lambda each: each.load_lora_weights(tmp_path, weight_name="2.safetensors", adapter_name="two")),
        after(lambda each: each.set_adapters("one")),
    ]
    assert min(relative_error(one, other) for one, other in zip(images, images[1:])) > 0.03
    after(lambda each: each.set_adapters("two"), warm_ups=3)
    count = len(trtsafe.engines(pipe.unet))
    for name in ("one", "two"):
        after(lambda each, name=name: each.set_adapters(name), warm_ups=0)
    assert (trtsafe.wait(pipe.unet, 0), len(trtsafe.engines(pipe.unet))) == (True, count)
    show(pipe.unet), show(pipe.vae)


def tiny_bert(transformers):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    return transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)).eval().to(DEVICE)


def test_peft_saves_and_disables_its_adapter(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["query", "value"], r=4, lora_alpha=64, init_lora_weights=False)
    model = peft.get_peft_model(tiny_bert(transformers), lora).eval()
    batch = {"input_ids": torch.randint(1, 99, (2, 8), device=DEVICE)}
    fast = trtsafe.compile(model, batch, optimization_level=0)
    for name, module in (("model", model), ("fast", fast)):
        module.save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("model", "fast")}) == 1
    with torch.no_grad():
        with served(fast):
            adapted = fast(**batch)
        with fast.disable_adapter(), model.disable_adapter():
            assert_agree(fast(**batch), model(**batch))
            assert relative_error(adapted[0], model(**batch)[0]) > 0.01
        assert_agree(fast(**batch), adapted)


def test_transformers_saves_it_whole_and_follows_its_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, ids = tiny_bert(transformers), torch.randint(1, 99, (2, 8), device=DEVICE)
    fast = trtsafe.compile(model, [ids], optimization_level=0)
    fast.save_pretrained(tmp_path)
    torch.testing.assert_close(
        transformers.AutoModel.from_pretrained(tmp_path).to(DEVICE).state_dict(), model.state_dict()
    )
    fast.config.output_hidden_states = True
    assert (len(fast(ids).hidden_states), model(ids).hidden_states) == (3, None)


@pytest.mark.parametrize("what", ["the model", "its encoder"])
def test_whisper_within_a_pipeline(what):
    transformers = pytest.importorskip("transformers")
    plain, pipe = (
        transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=DEVICE) for _ in range(2)
    )
    if what == "the model":
        pipe.model = trtsafe.compile(pipe.model, **OPTIONS)
    else:
        pipe.model.model.encoder = trtsafe.compile(pipe.model.model.encoder, **OPTIONS)

    def transcribe(seed):
        pitches = np.random.default_rng(seed).uniform(200, 900, 20).repeat(4000)
        sound = np.sin(np.cumsum(pitches) * 2 * np.pi / 16000).astype("float32") / 4
        options = {"max_new_tokens": 6, "language": "en", "num_beams": 1}
        assert pipe(sound, generate_kwargs=options) == plain(sound, generate_kwargs=options)

    for seed in range(4):
        transcribe(seed)
        trtsafe.wait(pipe.model)
    with served(pipe.model.model.encoder):
        for seed in range(4, 7):
            transcribe(seed)
    assert list(trtsafe.engines(pipe.model)) == ["model.encoder"]
    show(pipe.model)


@pytest.mark.parametrize("with_examples", [True, False])
def test_generate_gives_the_models_tokens(with_examples):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval().to(DEVICE), torch.randint(1, 99, (1, 7), device=DEVICE)
    fast = trtsafe.compile(model, [ids] if with_examples else None, **OPTIONS)
    for _ in range(5):
        assert torch.equal(fast.generate(ids, max_new_tokens=20), model.generate(ids, max_new_tokens=20))
    assert (trtsafe.wait(fast, 0), len(trtsafe.engines(fast))) == (True, with_examples)


def test_timms_forward_features():
    model, x = (
        pytest.importorskip("timm").create_model("test_vit").eval().to(DEVICE),
        torch.randn(1, 3, 160, 160, device=DEVICE),
    )
    fast = trtsafe.compile(model, **OPTIONS)
    for _ in range(4):
        fast.forward_features(x)
        trtsafe.wait(fast)
    with served(fast, 0.5), torch.no_grad():
        assert_agree(fast.forward_features(x), model.forward_features(x), 0.01)
    assert "blocks" in trtsafe.engines(fast)
    show(fast)


@pytest.mark.parametrize("order", ["in turns", "one after another"])
def test_yolo_on_several_image_sizes(order):
    ultralytics = pytest.importorskip("ultralytics")
    plain, yolo, rng = untrained_yolo(ultralytics), untrained_yolo(ultralytics), np.random.default_rng(0)
    yolo.model = trtsafe.compile(yolo.model, **OPTIONS)
    sizes = [(240, 320), (320, 200), (300, 300)]

    def detect(size):
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        options = {"imgsz": 320, "conf": 1e-6, "iou": 1.0, "max_det": 50, "verbose": False, "device": DEVICE}
        ours, theirs = (each.predict(image, **options)[0].boxes for each in (yolo, plain))
        assert len(ours) == 50
        assert_agree(ours.conf, theirs.conf, 0.01)
        assert torch.cdist(ours.xyxy, theirs.xyxy).amin(1).median() < 0.5

    for size in sizes * 7 if order == "in turns" else [size for size in sizes for _ in range(14)] + sizes * 2:
        detect(size)
        fast = yolo.predictor.model.model  # the predictor works on a copy
        trtsafe.wait(fast)
    with served(fast, 0.9):
        for size in sizes * 4:
            detect(size)
    assert len(trtsafe.engines(fast)) <= 2
    show(fast)
