"""The published diffusion models, expressed as settings of one implementation."""

from collections.abc import Iterator

from endosynth.generators.diffusion.settings import (
    FITTED_EMBEDDING,
    ClipGuidedSettings,
    Dalle2Settings,
    DiffusionSettings,
    EdmSettings,
    ImagenSettings,
)
from endosynth.generators.spec import Capabilities, GeneratorSpec, PretrainedWeights
from endosynth.schema import deep_merge

_PACKAGE = "endosynth.generators.diffusion"
_TEXT_TO_IMAGE = Capabilities(required_inputs=("prompts",), controls=("labels", "prompts", "guidance", "steps"))
_SIZES = (64, 96, 128, 192, 256)

_TINY_STAGE = {"widths": (16, 16), "batch": 4, "steps": 4, "sampling_steps": 3}
_TINY_SETTINGS = {"size": 64, "base": _TINY_STAGE, "upsampler": {**_TINY_STAGE, "batch": 2, "crop_size": 32}}
_TINY_EMBEDDING = {"model": FITTED_EMBEDDING, "steps": 4, "size": 32, "width": 8}
# On a GPU, the validation loss of a few hundred frames turns upward while the samples are still blurred.
_GPU_CHECKPOINTS = {"checkpoint_tolerance": 0.5}
_GPU_STAGE = {**_GPU_CHECKPOINTS, "patch_size": 2, "depth": 2, "learning_rate": 0.01}
# With a few dozen steps, the DDPM sampler loses much of the variance of fine detail, and DPM-Solver++ does not.
_GPU_SOLVER = {"sampler": "dpm-solver", "edm": {"sigma_min": 0.01, "sigma_max": 40}}
_GPU_BASE = {**_GPU_STAGE, "widths": (128, 256, 256), "attention_levels": 2, "batch": 64}
_GPU_UPSAMPLER = {
    **_GPU_STAGE,
    "widths": (96, 192),
    "batch": 32,
    "max_noise_level": 0.06,
    "sampling_noise_level": 0.015,
}
_GPU_SETTINGS = {
    "base": {**_GPU_BASE, **_GPU_SOLVER, "sampling_steps": 48},
    "upsampler": {**_GPU_UPSAMPLER, **_GPU_SOLVER, "sampling_steps": 32},
}
_GPU_EDM_SETTINGS = {
    "base": {**_GPU_BASE, "sampling_steps": 32, "edm": {"sigma_min": 0.01, "churn_noise": 1}},
    "upsampler": {**_GPU_UPSAMPLER, "sampling_steps": 16, "edm": {"sigma_min": 0.04, "churn": 4, "churn_noise": 1}},
}
# P2 weighting then starts below a noise level of 0.2 instead of 1, because the texture of tissue has low contrast.
_GPU_P2 = {"base": {"p2_k": 25}}
_GPU_EMBEDDING = {"size": 224, "width": 128}

_IMAGEN_STAGE = {"p2_gamma": 0.5, "threshold_quantile": 0.95}
_ELUCIDATED_STAGE = {
    **_IMAGEN_STAGE,
    "schedule": "edm",
    # Train on higher noise levels than EDM, because the prompt matters most there, and sample over a narrower range
    # to save steps. A briefly trained model leaves residual noise, which churn_noise < 1 compensates for.
    "edm": {"sigma_min": 0.04, "sigma_max": 25, "p_mean": -0.3, "p_std": 1.3, "churn": 8, "churn_noise": 0.85},
}

# As in the published code: Adam, noise prediction and no pixel unshuffle.
_PAPER_BASELINE = {
    "optimiser": "adam",
    "learning_rate": 1e-4,
    "patch_size": 1,
    "depth": 2,
    "noise_scale": 1,
    "prediction": "noise",
}
_PAPER_STAGE = {**_PAPER_BASELINE, "widths": (32, 64, 128, 256), "condition_dropout": 0.1, "sampling_steps": 1000}
_PAPER_UPSAMPLER = {**_PAPER_STAGE, "crop_size": 256, "max_noise_level": 1, "sampling_noise_level": 0.2}
_PAPER_IMAGEN = {
    "size": 256,
    "base_size": 64,
    "text_encoder": "google/t5-v1_1-base",
    "classes": False,
    "guidance": 5,
    "base": _PAPER_STAGE,
    "upsampler": _PAPER_UPSAMPLER,
}
_PAPER_EDM = {"prediction": "edm", "sampling_steps": 32, "edm": EdmSettings().model_dump()}


def _list_text_encoder_weights(settings: ImagenSettings) -> Iterator[PretrainedWeights]:
    name = settings.text_encoder
    yield PretrainedWeights(name, "endosynth.pretrained.text_encoders:load_t5", (name,))


def _list_embedding_weights(settings: ClipGuidedSettings | Dalle2Settings) -> Iterator[PretrainedWeights]:
    name = settings.embedding.model
    if name != FITTED_EMBEDDING:  # a fitted one uses ResNet-18 and MiniLM, which `download` always fetches
        yield PretrainedWeights(name, "endosynth.pretrained.image_text:load_clip", (name,))


SPECS = (
    GeneratorSpec(
        name="imagen",
        summary="Text to image: cascaded diffusion conditioned on a frozen T5 encoder",
        description="A base and an upsampling diffusion model generated each frame from its prompt, encoded by a "
        "frozen T5 (Imagen, Saharia et al., 2022), with a cosine schedule, P2 weighting (Choi et al., 2022), "
        "classifier-free guidance and dynamic thresholding.",
        citation="Saharia et al. (2022)",
        capabilities=_TEXT_TO_IMAGE,
        settings_class=ImagenSettings,
        generator_class=f"{_PACKAGE}.imagen:Imagen",
        sizes=_SIZES,
        default_settings={"base": {**_IMAGEN_STAGE, "condition_dropout": 0.1}, "upsampler": _IMAGEN_STAGE},
        gpu_settings=deep_merge(_GPU_SETTINGS, _GPU_P2),
        paper_settings=_PAPER_IMAGEN,
        tiny_settings=_TINY_SETTINGS,
        pretrained_weights=_list_text_encoder_weights,
    ),
    GeneratorSpec(
        name="elucidated-imagen",
        summary="Imagen with EDM's preconditioning and stochastic sampler",
        description="A base and an upsampling diffusion model generated each frame from its prompt, encoded by a "
        "frozen T5 (Imagen, Saharia et al., 2022), with the preconditioning, noise levels and stochastic sampler of "
        "EDM (Karras et al., 2022), P2 weighting (Choi et al., 2022), classifier-free guidance and dynamic "
        "thresholding.",
        citation="Karras et al. (2022)",
        capabilities=_TEXT_TO_IMAGE,
        settings_class=ImagenSettings,
        generator_class=f"{_PACKAGE}.imagen:Imagen",
        sizes=_SIZES,
        default_settings={
            "base": {**_ELUCIDATED_STAGE, "condition_dropout": 0.1, "sampling_steps": 18},
            "upsampler": deep_merge(
                _ELUCIDATED_STAGE, {"sampling_steps": 7, "edm": {"sigma_min": 0.12, "sigma_max": 5, "churn_noise": 0.7}}
            ),
        },
        gpu_settings=deep_merge(_GPU_EDM_SETTINGS, _GPU_P2),
        paper_settings=deep_merge(_PAPER_IMAGEN, {"base": _PAPER_EDM, "upsampler": _PAPER_EDM}),
        tiny_settings=_TINY_SETTINGS,
        pretrained_weights=_list_text_encoder_weights,
    ),
    GeneratorSpec(
        name="dalle2",
        summary="Text to image: a diffusion prior over image embeddings, and a decoder",
        description="A diffusion prior sampled an image embedding for each prompt, and a base and an upsampling "
        "diffusion model decoded it to a frame with classifier-free guidance (DALL-E 2, Ramesh et al., 2022).",
        citation="Ramesh et al. (2022)",
        capabilities=_TEXT_TO_IMAGE,
        settings_class=Dalle2Settings,
        generator_class=f"{_PACKAGE}.dalle2:Dalle2",
        sizes=_SIZES,
        default_settings={"base": {"condition_dropout": 0.1}},
        gpu_settings={
            **_GPU_SETTINGS,
            "embedding": _GPU_EMBEDDING,
            "embedding_noise": 0.5,
            # A few principal components hold most of an embedding's variance, so they need higher noise levels.
            "prior": {
                **_GPU_CHECKPOINTS,
                "width": 512,
                "depth": 3,
                "batch": 128,
                "learning_rate": 5e-4,
                "noise_scale": 4,
            },
        },
        paper_settings={
            "size": 224,
            "base_size": 128,
            "classes": False,
            "prior": {"width": 512, "depth": 6, "learning_rate": 1e-4, "sampling_steps": 64},
            "base": _PAPER_STAGE,
            "upsampler": {**_PAPER_UPSAMPLER, "condition_dropout": 0},
        },
        tiny_settings={
            **_TINY_SETTINGS,
            "embedding": _TINY_EMBEDDING,
            "prior": {"width": 16, "batch": 4, "steps": 4, "sampling_steps": 3},
        },
        pretrained_weights=_list_embedding_weights,
    ),
    GeneratorSpec(
        name="clip-guided",
        summary="Diffusion without text conditioning, guided by image-text similarity",
        description="A base diffusion model generated each frame, guided by the gradient of its similarity to the "
        "prompt in an image-text embedding (CLIP guidance, Nichol et al., 2022). A second model upsampled it.",
        citation="Nichol et al. (2022)",
        capabilities=_TEXT_TO_IMAGE,
        settings_class=ClipGuidedSettings,
        generator_class=f"{_PACKAGE}.clip_guided:ClipGuided",
        sizes=_SIZES,
        default_settings={"base": {"sampling_steps": 24}, "guidance": 7},
        gpu_settings={**_GPU_SETTINGS, "embedding": _GPU_EMBEDDING},
        tiny_settings={**_TINY_SETTINGS, "embedding": _TINY_EMBEDDING},
        pretrained_weights=_list_embedding_weights,
    ),
    GeneratorSpec(
        name="polyp-ddpm",
        summary="Mask to image: a single pixel-space diffusion model",
        description="A pixel-space denoising diffusion model (Ho et al., 2020), conditioned on the mask, generated "
        "each frame, with a cosine schedule and an L1 loss (Polyp-DDPM, Dorjsembe et al., 2024).",
        citation="Dorjsembe et al. (2024)",
        capabilities=Capabilities(
            required_inputs=("masks",),
            controls=("labels", "masks", "steps"),
            generates_masks=True,
            methods=("sample", "inpaint"),
        ),
        settings_class=DiffusionSettings,
        generator_class=f"{_PACKAGE}.generator:PixelDiffusion",
        sizes=_SIZES,
        default_settings={
            "base": {
                "widths": (32, 48, 64, 96),
                "patch_size": 4,
                "batch": 8,
                "noise_scale": 1.5,
                "autoguidance": 1.35,
                "loss": "l1",
                "train_timesteps": 250,
                "flip_axis_count": 3,
            },
        },
        gpu_settings={
            "size": 256,
            "base": {
                **_GPU_BASE,
                **_GPU_SOLVER,
                "widths": (64, 128, 256, 256),
                "batch": 32,
                "sampling_steps": 48,
                "autoguidance": 1.15,
            },
        },
        paper_settings={
            "size": 256,
            "classes": False,
            "base": {
                **_PAPER_BASELINE,
                "widths": (64, 64, 128, 128, 256, 256),
                "attention_levels": 2,
                "batch": 32,
                "sampling_steps": 250,
            },
        },
        tiny_settings={"size": 64, "base": _TINY_STAGE},
    ),
)
