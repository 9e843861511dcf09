"""Full fine-tuning and DreamBooth-LoRA, on a miniature checkpoint."""

import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import CLIPConfig, CLIPImageProcessor

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.generators.conditioning.masks import get_foreground
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.registry import build_generator, get_capabilities
from endosynth.generators.stable_diffusion.dreambooth import ADAPTER_FILE
from endosynth.generators.stable_diffusion.finetuning import StableDiffusion
from endosynth.generators.stable_diffusion.loading import create_miniature_components, load_pipeline
from endosynth.generators.stable_diffusion.settings import MINIATURE_BASE
from endosynth.training.rng import create_rng, seed_global_rng

pytestmark = pytest.mark.slow

COLORS = {"pale": (230, 190, 150), "red": (200, 70, 70)}
BILE = (220, 230, 40)
INK = (30, 60, 200)


class ExportedModel(NamedTuple):
    generator: StableDiffusion
    data: TrainingTensors
    directory: Path
    tensors: dict


def create_overrides(base, *, size, steps, learning_rate, **other_overrides):
    return {
        "base": str(base),
        "size": size,
        "subject": "",
        "guidance": 1,
        "sampling_steps": 6,
        "training": {"steps": steps, "batch": 8, "learning_rate": learning_rate, "gradient_checkpointing": False},
        **other_overrides,
    }


def create_rngs(count):
    return [create_rng(index) for index in range(count)]


def create_conditions(data, count, **overrides):
    return replace(data.sample_conditions(torch.arange(count), create_rng(0)), **overrides)


def sample_images(generator, data, **overrides):
    return generator.sample(create_conditions(data, 8, **overrides), create_rngs(8))


def build_untrained(generator):
    return build_generator(generator.settings, generator.conditioning, 0)


@pytest.fixture(scope="module")
def two_color_dataset(write_toy_dataset):
    return write_toy_dataset(COLORS)


@pytest.fixture(scope="module")
def finetuned(write_checkpoint, two_color_dataset, fit_generator, tmp_path_factory):
    """A miniature that is fine-tuned on the two colors."""
    overrides = create_overrides(write_checkpoint("plain"), size=16, steps=140, learning_rate=5e-3)
    generator, data, _ = fit_generator("stable-diffusion", two_color_dataset, overrides)
    directory = tmp_path_factory.mktemp("finetuned")
    return ExportedModel(generator, data, directory, generator.export_weights(directory))


@pytest.fixture(scope="module")
def adapted(finetuned, write_toy_dataset, fit_generator, tmp_path_factory):
    """The fine-tuned miniature with an adapter that is trained on a third color."""
    prior = {"prompt": "red", "image_count": 4}
    overrides = create_overrides(finetuned.directory / "pipeline", size=16, steps=70, learning_rate=1e-2, prior=prior)
    generator, data, _ = fit_generator("dreambooth-lora", write_toy_dataset({"blue": (130, 110, 220)}), overrides)
    directory = tmp_path_factory.mktemp("adapted")
    return ExportedModel(generator, data, directory, generator.export_weights(directory))


def test_finetuning_learns_to_follow_prompt(finetuned, compute_color_error):
    generator, data, _, _ = finetuned
    real = data.images[:8]
    errors = compute_color_error(sample_images(generator, data), real)
    assert errors.mean() < compute_color_error(sample_images(build_untrained(generator), data), real).mean() / 2
    swapped = sample_images(generator, data, prompts=["red", "pale"] * 4, labels=[["red"], ["pale"]] * 4)
    assert (errors < compute_color_error(swapped, real)).all()


def test_finetuning_trains_epsilon_checkpoint_to_predict_noise(write_checkpoint, two_color_dataset, fit_generator):
    overrides = create_overrides(write_checkpoint("plain", "epsilon"), size=16, steps=60, learning_rate=5e-3)
    generator, _, _ = fit_generator("stable-diffusion", two_color_dataset, overrides)
    noise = torch.randn(4, 4, 4, 4, generator=create_rng(0))
    prompt_embeddings, _ = generator.pipeline.encode_prompt("red", "cpu", 4, False)
    prediction = generator.pipeline.unet(noise, 999, prompt_embeddings).sample  # at timestep 999 the input is all noise
    assert (prediction - noise).square().mean() < 0.3


def test_restore_weights_does_not_need_base_checkpoint(finetuned):
    generator, data, directory, tensors = finetuned
    restored = build_generator(generator.settings.model_copy(update={"base": "missing"}), generator.conditioning, 0)
    restored.restore_weights(directory, tensors)
    assert torch.equal(sample_images(restored, data), sample_images(generator, data))
    assert {path.suffix for path in directory.rglob("*.*")} <= {".json", ".safetensors", ".txt"}


def test_restore_weights_detects_changed_weights(finetuned, tmp_path):
    shutil.copytree(finetuned.generator.settings.base, tmp_path / "pipeline")
    with pytest.raises(InputError, match="have changed since training"):
        build_untrained(finetuned.generator).restore_weights(tmp_path, finetuned.tensors)


def test_adapter_learns_new_prompt(finetuned, adapted, compute_color_error):
    real = adapted.data.images[:8]
    adapted_error = compute_color_error(sample_images(adapted.generator, adapted.data), real).mean()
    base_error = compute_color_error(sample_images(finetuned.generator, adapted.data), real).mean()
    assert adapted_error < base_error / 2


def test_prior_preservation_reduces_drift_of_class_prompt(finetuned, adapted, fit_generator, compute_color_error):
    base = adapted.generator.settings.base
    overrides = create_overrides(base, size=16, steps=70, learning_rate=1e-2, prior={"weight": 0})
    without_prior, _, _ = fit_generator("dreambooth-lora", adapted.data.dataset, overrides)

    def sample_red(generator):
        return sample_images(generator, finetuned.data, prompts=["red"] * 8, labels=[["red"]] * 8)

    original = sample_red(finetuned.generator)
    drift_with_prior = compute_color_error(sample_red(adapted.generator), original).mean()
    drift_without_prior = compute_color_error(sample_red(without_prior), original).mean()
    assert drift_with_prior < drift_without_prior / 2


@pytest.mark.usefixtures("float32")
def test_adapter_loads_in_plain_diffusers(adapted):
    pipeline = StableDiffusionPipeline.from_pretrained(adapted.generator.settings.base)
    before = pipeline("blue", 16, 16, 6, guidance_scale=1, generator=create_rng(0), output_type="pt").images
    pipeline.load_lora_weights(adapted.directory / "adapter")
    after = pipeline("blue", 16, 16, 6, guidance_scale=1, generator=create_rng(0), output_type="pt").images
    assert (after - before).abs().mean() > 0.05
    assert torch.allclose(after, adapted.generator._run_pipeline(["blue"], [create_rng(0)]), atol=1e-3)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda weights: {name.replace("attn1", "attention"): weight for name, weight in weights.items()},
        lambda weights: dict(list(weights.items())[1:]),
        lambda weights: {name: weight[:1].clone() for name, weight in weights.items()},
    ],
    ids=["renamed", "missing", "wrong_shape"],
)
def test_restore_weights_rejects_mismatched_adapter(adapted, corrupt, tmp_path):
    (tmp_path / "adapter").mkdir()
    save_file(corrupt(load_file(adapted.directory / ADAPTER_FILE)), tmp_path / ADAPTER_FILE)
    with pytest.raises(InputError, match=r"pytorch_lora_weights\.safetensors does not match"):
        build_untrained(adapted.generator).restore_weights(tmp_path, adapted.tensors)


def test_build_prompts_adds_missing_labels(finetuned):
    labels = [["Non_polyp", "red"], ["red"]]
    conditions = create_conditions(finetuned.data, 2, labels=labels, prompts=["a non-polyp frame", "with no text"])
    assert finetuned.generator._build_prompts(conditions) == ["red, a non-polyp frame", "red, with no text"]


def test_inpainting_adapter_generates_each_mask_class(
    write_checkpoint, two_color_dataset, write_dataset, fit_generator, tmp_path
):
    """The base checkpoint is trained with the two class colors swapped, so only the adapter can make them right."""
    info = two_color_dataset.info.model_copy(update={"classes": (), "mask_classes": ("background", "bile", "tattoo")})

    def write_half_masked_dataset(name, class_colors):
        half_masks = [np.repeat(np.uint8([class_id, 0]), 128).reshape(16, 16) for class_id in (1, 2)]
        masks = [np.rot90(mask, turns) for mask in half_masks for turns in range(4)]
        samples = [(np.uint8([COLORS["red"], *class_colors])[mask], mask, {}) for mask in masks]
        return write_dataset(tmp_path / name, replace(two_color_dataset, info=info), samples)

    overrides = create_overrides(write_checkpoint("small-inpainting"), size=16, steps=200, learning_rate=5e-3)
    base, _, _ = fit_generator("stable-diffusion", write_half_masked_dataset("swapped", [INK, BILE]), overrides)
    base.export_weights(tmp_path)
    overrides = create_overrides(
        tmp_path / "pipeline", size=16, steps=80, learning_rate=1e-2, inpainting=True, prior={"weight": 0}
    )
    generator, data, _ = fit_generator("dreambooth-lora", write_half_masked_dataset("correct", [BILE, INK]), overrides)

    two_class_map = data.label_maps[[1]] + data.label_maps[[7]]
    label_maps = torch.cat([data.label_maps[[0, 5]], two_class_map])
    conditions = create_conditions(data, 3, label_maps=label_maps)
    backgrounds = torch.tensor(COLORS["red"]).byte()[:, None, None].expand(3, 3, 16, 16)
    inpainted = generator.inpaint(backgrounds, label_maps > 0, conditions, create_rngs(3))
    for image, label_map in zip(inpainted.movedim(1, -1).float(), label_maps, strict=True):
        for class_id in label_map[label_map > 0].unique():
            distances = (image[label_map == class_id].mean(0) - torch.tensor([BILE, INK])).norm(dim=1)
            assert distances.argmin() + 1 == class_id


def test_inpainting_generates_lesion_only_inside_mask(write_checkpoint, write_toy_dataset, fit_generator, tmp_path):
    dataset = write_toy_dataset({"red": COLORS["red"]}, {"bile": BILE})
    overrides = create_overrides(write_checkpoint("small-inpainting"), size=32, steps=140, learning_rate=5e-3)
    base, _, _ = fit_generator("stable-diffusion", dataset, overrides)
    base.export_weights(tmp_path)
    overrides = create_overrides(
        tmp_path / "pipeline", size=32, steps=2, learning_rate=1e-4, inpainting=True, prior={"image_count": 1}
    )
    generator, data, _ = fit_generator("dreambooth-lora", dataset, overrides)
    assert get_capabilities(generator.settings).methods == ("inpaint",)

    conditions = create_conditions(data, 8)
    regions = get_foreground(conditions.label_maps)
    healthy_dataset = write_toy_dataset({"red": COLORS["red"]})
    healthy = torch.from_numpy(np.stack([healthy_dataset.read_image(index) for index in range(8)])).permute(0, 3, 1, 2)
    inpainted = generator.inpaint(healthy, regions, conditions, create_rngs(8))
    untrained = build_untrained(base).inpaint(healthy, regions, conditions, create_rngs(8))

    def compute_error(images):
        return (images.movedim(1, -1)[regions].float() - torch.tensor(BILE)).norm(dim=1).mean()

    assert compute_error(inpainted) < 0.75 * min(compute_error(untrained), compute_error(healthy))
    assert set(generator._build_prompts(conditions, regions)) == {"bile, red"}
    is_far = (F.max_pool2d(regions.float(), 7, 1, 3) == 0)[:, None]
    assert torch.equal(inpainted * is_far, healthy * is_far)


def test_sample_does_not_use_safety_checker(write_checkpoint, two_color_dataset, fit_generator):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with seed_global_rng(0):
        checker = StableDiffusionSafetyChecker(CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=8))
    checker.concept_embeds_weights.fill_(-2)  # flags every image
    base = write_checkpoint("with-checker", safety_checker=checker, feature_extractor=CLIPImageProcessor())
    assert not StableDiffusionPipeline.from_pretrained(base)("red", 16, 16, 1, output_type="np").images.any()
    generator, data, _ = fit_generator("stable-diffusion", two_color_dataset, {"base": str(base)}, "tiny")
    assert (sample_images(generator, data).flatten(1).float().mean(1) > 10).all()


def test_sample_rejects_nan_output(finetuned):
    generator = build_untrained(finetuned.generator)
    generator.pipeline.vae.decoder.conv_out.bias.fill_(float("nan"))
    with pytest.raises(InputError, match="NaN"):
        sample_images(generator, finetuned.data)


def test_memory_saving_settings_preserve_training_result(two_color_dataset, fit_generator):
    def train_adapter(precision, gradient_checkpointing):
        training = {"steps": 2, "precision": precision, "gradient_checkpointing": gradient_checkpointing}
        overrides = {"size": 16, "training": training}
        generator, _, histories = fit_generator("dreambooth-lora", two_color_dataset, overrides, "tiny")
        assert generator.pipeline.unet.is_gradient_checkpointing == gradient_checkpointing
        weights = torch.cat([weight.flatten() for weight in generator._get_adapter_weights().values()])
        _, first_loss = histories["training"].losses["denoising"][0]
        return weights, first_loss

    weights, loss = train_adapter("float32", gradient_checkpointing=True)
    weights_without_checkpointing, _ = train_adapter("float32", gradient_checkpointing=False)
    mixed_precision_weights, mixed_precision_loss = train_adapter("bfloat16", gradient_checkpointing=True)
    assert torch.allclose(weights, weights_without_checkpointing, atol=1e-6)
    assert mixed_precision_weights.dtype == torch.float32
    assert mixed_precision_loss != loss
    assert mixed_precision_loss == pytest.approx(loss, rel=0.05)


@pytest.mark.parametrize("name", ["stable-diffusion", "dreambooth-lora"])
def test_paper_preset_trains_one_step_at_512_px(name, write_checkpoint, two_color_dataset, fit_generator):
    """Uses the miniature with a VAE that downsamples 32 times, and 8-bit Adam only if it is installed."""
    with seed_global_rng(0):
        vae = AutoencoderKL.from_config(
            create_miniature_components(inpainting=False)["vae"].config,
            block_out_channels=(2,) * 6,
            down_block_types=("DownEncoderBlock2D",) * 6,
            up_block_types=("UpDecoderBlock2D",) * 6,
        )
    overrides = {
        "base": str(write_checkpoint("deep", "epsilon", vae=vae)),
        "sampling_steps": 1,
        "training": {"steps": 1, "batch": 1},
    }
    if find_spec("bitsandbytes") is None:
        overrides["training"]["optimiser"] = "adamw"
    if name == "dreambooth-lora":
        overrides["prior"] = {"image_count": 1}
    generator, data, _ = fit_generator(name, two_color_dataset.select([0]), overrides, "paper")
    assert data.images.shape[-1] == 512
    assert not torch.equal(generator._compute_unet_digest(), build_untrained(generator)._compute_unet_digest())


def test_generate_with_inpainting_checkpoint_writes_edited_images_and_masks(write_checkpoint, phantom, tmp_path):
    config = tmp_path / "plan.toml"
    config.write_text(
        f"[generator]\nname = 'dreambooth-lora'\npreset = 'tiny'\nsize = 64\nbase = '{write_checkpoint('inpainting')}'"
    )
    endosynth.train(phantom.root, tmp_path / "model", config=config)
    generated = Dataset.open(endosynth.generate(tmp_path / "model", 2, tmp_path / "generated").path)
    assert set(generated.table["origin"]) == {"edited"}
    assert all(generated.get_values("source"))
    assert generated.read_mask(0).any() and generated.read_mask(1).any()


def test_fp16_variant_is_finetuned_in_float32_and_restored(two_color_dataset, fit_generator, tmp_path):
    """Stable Diffusion 1.5's inpainting checkpoint has safetensors files only in this variant."""
    pipeline = load_pipeline(MINIATURE_BASE, inpainting=False).to(torch.float16)
    pipeline.save_pretrained(tmp_path / "base", variant="fp16")
    overrides = {"base": str(tmp_path / "base"), "variant": "fp16", "size": 16, "training": {"steps": 1}}
    generator, _, _ = fit_generator("stable-diffusion", two_color_dataset, overrides, "tiny")
    assert generator.pipeline.unet.dtype == generator.pipeline.text_encoder.dtype == torch.float32
    build_untrained(generator).restore_weights(tmp_path, generator.export_weights(tmp_path))
