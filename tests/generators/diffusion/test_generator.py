"""Each diffusion generator learns toy images and follows its conditioning.

The images are stripes with a random phase. Their mean does not depend on the prompt, so the linear denoiser and the
conditional mean cannot follow it; only the network can.
"""

import math
from dataclasses import replace
from functools import cache
from string import ascii_lowercase

import pytest
import torch
from torch.nn import functional as F
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

from endosynth.errors import InputError
from endosynth.generators.base import ValidationCallbacks
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.diffusion.stages import downsample_images
from endosynth.generators.registry import GENERATOR_SPECS, build_generator, parse_generator_settings
from endosynth.pretrained.image_text import ClipModel
from endosynth.pretrained.text_encoders import SENTENCE_ENCODER
from endosynth.schema import deep_merge
from endosynth.training.loop import fit
from endosynth.training.rng import create_rng, seed_global_rng

pytestmark = pytest.mark.slow

STRIPE_PROMPTS = ["folds that run across", "folds that run down"]
TINT_PROMPTS = ["bluish mucosa", "reddish mucosa"]
TEXT_CONDITIONING = ConditioningSpec(classes=(), mask_classes=(), text_conditioned=True)
MASK_CONDITIONING = ConditioningSpec(classes=(), mask_classes=("background", "polyp"), text_conditioned=False)
SMALL_BASE = {"widths": (16, 32), "batch": 12, "steps": 120, "sampling_steps": 12}
SMALL_UPSAMPLER = {"widths": (16, 16), "batch": 2, "steps": 4, "sampling_steps": 3}
SMALL_CASCADE = {"size": 32, "base": SMALL_BASE, "upsampler": SMALL_UPSAMPLER}
SMALL_PRIOR = {"width": 32, "depth": 1, "batch": 32, "steps": 100, "sampling_steps": 8, "learning_rate": 0.005}
FITTED_EMBEDDING = {"model": "fitted", "size": 32, "width": 8, "steps": 40}


def create_tensors(images, label_maps, prompts, conditioning):
    return TrainingTensors(
        images=images.clamp(0, 255).byte(),
        label_maps=label_maps,
        labels=[[] for _ in images],
        prompts=prompts,
        prompt_embeddings={},
        conditioning=conditioning,
        original_shapes=[],
        dataset=None,
    )


def create_stripes(count, seed, size=32):
    """Horizontal stripes at even indices and vertical stripes at odd ones."""
    phases = torch.rand(count, 1, 1, 1, generator=create_rng(seed)) * 2 * math.pi
    images = (128 + 90 * (torch.linspace(0, 4 * math.pi, size)[:, None] + phases).sin()).repeat(1, 3, 1, size)
    images[1::2] = images[1::2].mT.clone()
    prompts = [[STRIPE_PROMPTS[index % 2]] for index in range(count)]
    return create_tensors(images, torch.zeros(count, size, size, dtype=torch.uint8), prompts, TEXT_CONDITIONING)


def create_tinted_stripes(count, seed):
    """Stripes with a blue or red tint. CLIP guidance needs a gradient, and none connects the two orientations."""
    stripes = create_stripes(count, seed)
    order = torch.randperm(count, generator=create_rng(seed, "order"))
    signs = torch.arange(count) % 2 * 2 - 1
    redness = 35 * torch.rand(count, generator=create_rng(seed, "tint")) * signs
    images = stripes.images[order] + (redness[:, None] * torch.tensor([1, 0, -1]))[..., None, None]
    prompts = [[TINT_PROMPTS[index % 2]] for index in range(count)]
    return create_tensors(images, stripes.label_maps, prompts, TEXT_CONDITIONING)


def create_discs(count, seed, size=32):
    """A pale disc on a red background, with the disc as the mask."""
    centers = (torch.rand(count, 2, 1, 1, generator=create_rng(seed)) * 0.6 + 0.2) * size
    grid = torch.stack(torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij"))
    masks = (grid - centers).norm(dim=1) < size / 5
    images = torch.tensor([150, 60, 50]).view(3, 1, 1) + 90 * masks[:, None]
    return create_tensors(images, masks.byte(), [[] for _ in range(count)], MASK_CONDITIONING)


def create_rngs(count):
    return [create_rng("draw", index) for index in range(count)]


def sample_images(generator, data, **overrides):
    conditions = data.sample_conditions(torch.arange(len(data)), create_rng(0))
    return generator.sample(replace(conditions, **overrides), create_rngs(len(data)))


def compute_stripe_strengths(images):
    """Return (n, 2): the fraction of each image's variance between rows and between columns."""
    gray = images.float().mean(1)
    return torch.stack([gray.mean(2).var(1), gray.mean(1).var(1)], 1) / gray.var((1, 2))[:, None]


def compute_redness(images):
    return (images[:, 0].float() - images[:, 2]).mean((1, 2))


def find_pale_pixels(images):
    return images[:, 1] > 105


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    """A small CLIP in the transformers format, trained on the stripe and tint prompts."""
    tokens = ["<|startoftext|>", *ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase), "<|endoftext|>"]
    tokenizer = CLIPTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)}, merges=[])
    processor = CLIPProcessor(CLIPImageProcessor(size=16, crop_size=16), tokenizer)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    end_id = len(tokens) - 1
    config = CLIPConfig(
        text_config={
            **sizes,
            "vocab_size": len(tokens),
            "bos_token_id": 0,
            "eos_token_id": end_id,
            "pad_token_id": end_id,
        },
        vision_config={**sizes, "image_size": 16, "patch_size": 8},
        projection_dim=8,
    )
    with seed_global_rng("clip"):
        model = CLIPModel(config)
    batches = [
        processor(text=prompts, images=list(data.images), padding=True, return_tensors="pt")
        for prompts, data in ((STRIPE_PROMPTS, create_stripes(32, 5)), (TINT_PROMPTS, create_tinted_stripes(32, 5)))
    ]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(60):
        for batch in batches:
            F.cross_entropy(model(**batch).logits_per_image, torch.arange(32) % 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    directory = tmp_path_factory.mktemp("clip")
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def train_case(clip_directory, tmp_path_factory):
    """Return a cached function from a case name to the trained generator and its histories."""
    overrides_by_case = {
        "imagen": SMALL_CASCADE,
        # EDM's scalar preconditioning, as in the paper preset.
        "elucidated-imagen": deep_merge(SMALL_CASCADE, {"base": {"prediction": "edm", "sampling_steps": 8}}),
        "dalle2": SMALL_CASCADE | {"embedding": FITTED_EMBEDDING, "prior": SMALL_PRIOR},
        "dalle2 with CLIP": SMALL_CASCADE | {"embedding": {"model": clip_directory}, "prior": SMALL_PRIOR},
        "clip-guided": SMALL_CASCADE | {"embedding": FITTED_EMBEDDING},
        "clip-guided with CLIP": SMALL_CASCADE | {"embedding": {"model": clip_directory}},
        "polyp-ddpm": {"size": 32, "base": SMALL_BASE | {"patch_size": 4}},
    }

    @cache
    def train(case):
        name = case.split()[0]
        create_data = {"polyp-ddpm": create_discs, "clip-guided": create_tinted_stripes}.get(name, create_stripes)
        train_data = create_data(48, 0)
        settings = parse_generator_settings({"name": name, **overrides_by_case[case]})
        generator = build_generator(settings, train_data.conditioning, 0)
        validation = ValidationCallbacks(preview=lambda *_: None, score=None)
        histories = generator.fit(train_data, create_data(16, 1), tmp_path_factory.mktemp("run"), 0, validation)
        return generator.eval(), histories

    return train


@pytest.mark.parametrize("case", ["imagen", "elucidated-imagen", "dalle2", "dalle2 with CLIP"])
def test_text_to_image_generator_learns_prompted_stripe_orientation(case, train_case):
    generator, histories = train_case(case)
    for stage in {"base", "prior"} & set(histories):
        losses = [loss for _, loss in histories[stage].losses[stage]]
        assert sum(losses[-5:]) < 0.7 * sum(losses[:5])
    strengths, orientations = compute_stripe_strengths(sample_images(generator, create_stripes(16, 2), guidance=2)).max(
        1
    )
    assert strengths.mean() > 0.7
    assert (orientations == torch.arange(16) % 2).float().mean() >= 0.9


@pytest.mark.parametrize("case", ["clip-guided", "clip-guided with CLIP"])
def test_clip_guided_ignores_prompt_at_zero_guidance(case, train_case):
    generator, _ = train_case(case)
    data = create_tinted_stripes(16, 2)
    unguided = sample_images(generator, data, guidance=0)
    assert torch.equal(unguided, sample_images(generator, data, guidance=0, prompts=TINT_PROMPTS[::-1] * 8))
    assert compute_stripe_strengths(unguided).amax(1).mean() > 0.6


@pytest.mark.parametrize("case", ["clip-guided", "clip-guided with CLIP"])
def test_clip_guided_follows_prompted_tint(case, train_case):
    generator, _ = train_case(case)
    data = create_tinted_stripes(16, 2)
    bluish, reddish = (
        compute_redness(sample_images(generator, data, prompts=[prompt] * 16)) for prompt in TINT_PROMPTS
    )
    assert (reddish > bluish).float().mean() >= 0.9
    assert bluish.mean() < -5
    assert reddish.mean() > 5


def test_polyp_ddpm_samples_lesion_inside_mask(train_case):
    generator, _ = train_case("polyp-ddpm")
    data = create_discs(8, 2)
    expected = data.label_maps > 0
    actual = find_pale_pixels(sample_images(generator, data))
    assert (actual & expected).sum() / (actual | expected).sum() > 0.8


def test_polyp_ddpm_inpaints_only_near_region(train_case):
    generator, _ = train_case("polyp-ddpm")
    new_lesions = create_discs(8, 2)
    targets = create_discs(8, 3)
    regions = new_lesions.label_maps > 0
    conditions = new_lesions.sample_conditions(torch.arange(8), create_rng(0))
    conditions = replace(conditions, label_maps=new_lesions.label_maps | targets.label_maps)
    inpainted = generator.inpaint(targets.images, regions, conditions, create_rngs(8))
    is_far = (F.max_pool2d(regions[:, None].float(), 9, 1, 4) == 0).expand_as(inpainted)
    assert find_pale_pixels(inpainted)[regions].float().mean() > 0.8
    assert torch.equal(inpainted[is_far], targets.images[is_far])


def test_upsampler_trained_on_crops_follows_low_resolution_input():
    upsampler = {"widths": (16, 16), "batch": 8, "steps": 150, "crop_size": 16, "patch_size": 2, "sampling_steps": 8}
    settings = parse_generator_settings({"name": "imagen", "size": 32, "base_size": 8, "upsampler": upsampler})
    generator = build_generator(settings, TEXT_CONDITIONING, 0)
    empty_label_maps = torch.zeros(48, 32, 32, dtype=torch.uint8)
    train = generator.precompute_data(replace(create_discs(48, 0), label_maps=empty_label_maps))
    generator.calibrate(train)
    real = create_discs(8, 2).images / 127.5 - 1
    conditioning = generator._create_conditioning([[]] * 8, [""] * 8)

    @torch.no_grad()
    def compute_error():
        low_resolution = downsample_images(real, 8)
        images = generator.upsampler.sample(
            empty_label_maps[:8], conditioning, create_rngs(8), low_resolution=low_resolution
        )
        return (images - real).abs().mean()

    untrained_error = compute_error()
    stage = generator.create_training_stages(train)["upsampler"]
    fit(stage.model.create_training_task("upsampler", stage.sample_batch), 150, 0)
    assert compute_error() < 0.7 * untrained_error


def test_clip_similarities_match_transformers(clip_directory):
    images = create_stripes(6, 2, size=16).images
    processor = CLIPProcessor.from_pretrained(clip_directory)
    batch = processor(text=STRIPE_PROMPTS, images=list(images), padding=True, return_tensors="pt")
    expected = CLIPModel.from_pretrained(clip_directory)(**batch).logits_per_image
    embedding = ClipModel(clip_directory)
    features = embedding.encode_pairs(images, [STRIPE_PROMPTS] * 6)
    actual = (
        embedding.logit_scale * embedding.project_images(features.images) @ embedding.project_texts(features.texts).T
    )
    assert torch.allclose(actual.cpu(), expected, atol=0.1)
    assert actual.argmax(1).tolist() == [0, 1] * 3


@pytest.mark.parametrize("name", ["imagen", "elucidated-imagen", "dalle2", "polyp-ddpm"])
def test_paper_preset_trains_one_step_per_stage(name, clip_directory):
    # Small encoders replace the published ones, which are a gigabyte each.
    small_encoders = {
        "imagen": {"text_encoder": "google-t5/t5-small"},
        "elucidated-imagen": {"text_encoder": "google-t5/t5-small"},
        "dalle2": {"embedding": {"model": clip_directory}},
        "polyp-ddpm": {},
    }
    paper_settings = deep_merge(GENERATOR_SPECS[name].paper_settings, small_encoders[name])
    batch_overrides = {stage: {"batch": 1} for stage in ("prior", "base", "upsampler") if stage in paper_settings}
    settings = parse_generator_settings({"name": name, **deep_merge(paper_settings, batch_overrides)})
    create_data = create_discs if name == "polyp-ddpm" else create_stripes
    data = create_data(2, 0, settings.size)
    generator = build_generator(settings, data.conditioning, 0)
    train = generator.precompute_data(data)
    generator.calibrate(train)
    stages = generator.create_training_stages(train)
    assert set(stages) == set(batch_overrides)
    for stage_name, (model, sample_batch) in stages.items():
        initial_weights = [weight.clone() for weight in model.network.head.parameters()]
        fit(model.create_training_task(stage_name, sample_batch), 1, 0)
        assert not any(map(torch.equal, initial_weights, model.network.head.parameters()))


@pytest.mark.parametrize(
    ("name", "encoder", "message"),
    [
        ("imagen", "{empty}", "{empty} cannot be loaded"),
        ("imagen", "{clip}", "not a t5"),
        ("dalle2", "{empty}", '(?s){empty} cannot be loaded.*model = "fitted"'),
        ("clip-guided", SENTENCE_ENCODER, "not a clip"),
    ],
)
def test_generator_reports_encoder_that_cannot_be_loaded(name, encoder, message, clip_directory, tmp_path):
    encoder = encoder.format(empty=tmp_path, clip=clip_directory)
    overrides = {"text_encoder": encoder} if name == "imagen" else {"embedding": {"model": encoder}}
    with pytest.raises(InputError, match=message.format(empty=tmp_path)):
        build_generator(parse_generator_settings({"name": name, **overrides}), TEXT_CONDITIONING, 0)


def test_generator_without_class_conditioning_adds_labels_to_prompts(monkeypatch):
    data = replace(create_stripes(2, 0), labels=[["bile_duct"], ["folds,null_verb,null_target"]])
    settings = parse_generator_settings({"name": "imagen", "classes": False, **SMALL_CASCADE})
    generator = build_generator(settings, TEXT_CONDITIONING, 0)
    expected = [f"bile duct, {STRIPE_PROMPTS[0]}", STRIPE_PROMPTS[1]]
    assert generator.precompute_data(data).tensors.prompts == [[prompt] for prompt in expected]

    encode_prompts = generator._encode_prompts
    encoded_prompts = []

    def record_prompts(prompts):
        encoded_prompts.append(prompts)
        return encode_prompts(prompts)

    monkeypatch.setattr(generator, "_encode_prompts", record_prompts)
    sample_images(generator, data, steps=2)
    assert encoded_prompts == [expected]
