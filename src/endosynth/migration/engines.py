"""Format version 1 to 2 for the diffusion, GAN and Stable Diffusion generators: settings keys and tensor names."""

from typing import Any

from endosynth.migration.keys import rename_keys

V1_STARTER = "starter:0.1"  # the model that was named "starter"

_TOP_LEVEL = ""  # the section name of keys that are not in any section

_DIFFUSION_STAGE_RENAMES = {
    "attending": "attention_levels",
    "block": "patch_size",
    "candidates": "candidate_count",
    "dropout": "condition_dropout",
    "levels": "train_timesteps",
    "low_noise": "sampling_noise_level",
    "mirrors": "flip_axis_count",
    "most_noise": "max_noise_level",
    "threshold": "threshold_quantile",
    "window": "crop_size",
}
_DIFFUSION_RENAMES = dict.fromkeys(("prior", "base", "upsampler"), _DIFFUSION_STAGE_RENAMES)
_GAN_RENAMES = {
    _TOP_LEVEL: {
        "blocks": "residual_blocks",
        "haste": "phase_length_decay",
        "history": "image_pool_size",
        "latent": "latent_dim",
        "residual": "predict_residual",
        "transposed": "transposed_convolutions",
        "whiten": "whiten_colors",
        "widest": "max_width",
    },
    "training": {
        "average_span": "ema_span",
        "critic_rate": "critic_learning_rate",
        "decay": "decay_fraction",
        "mirror": "horizontal_flip",
        "shift": "max_shift",
    },
}
_STABLE_DIFFUSION_RENAMES = {
    "training": {"timesteps": "timestep_distribution"},
    "prior": {"images": "image_count"},
}
# Generator name -> settings section -> version 1 key -> version 2 key.
_RENAMES_BY_GENERATOR = {
    **dict.fromkeys(("imagen", "elucidated-imagen", "dalle2", "clip-guided", "polyp-ddpm"), _DIFFUSION_RENAMES),
    **dict.fromkeys(("pggan", "dcgan", "cyclegan"), _GAN_RENAMES),
    **dict.fromkeys(("stable-diffusion", "dreambooth-lora"), _STABLE_DIFFUSION_RENAMES),
}

# (pattern, replacement) pairs. They apply to saved models and to training checkpoints, whose key prefixes differ.
TENSOR_RENAMES = (
    # Diffusion
    (r"\.base\.sketcher\.usual$", ".base.mean_regressor.input_mean"),
    (r"\.base\.sketcher\.slopes$", ".base.mean_regressor.weight"),
    (r"\.preconditioning\.axes$", ".preconditioning.color_axes"),
    (r"\.network\.narrow\.", ".network.token_projection."),
    (r"\.network\.enter\.", ".network.input_projections."),
    (r"\.network\.places$", ".network.position_embedding"),
    (r"^generator\.(text_)?direction\.centre$", "generator.text_normalizer.mean"),
    (r"^generator\.image_direction\.centre$", "generator.image_normalizer.mean"),
    # GANs
    (r"\.palette\.mean$", ".color_whitening.mean"),
    (r"\.palette\.mixing$", ".color_whitening.coloring_matrix"),
    (r"\.palette\.unmixing$", ".color_whitening.whitening_matrix"),
    (r"^generator\.referee\.weights$", "generator.label_classifier.weight"),
    (r"^generator\.referee\.bias$", "generator.label_classifier.bias"),
    (r"^generator\.referee\.bars$", "generator.label_classifier.thresholds"),
    (r"^generator\.referee\.reliable$", "generator.label_classifier.is_reliable"),
    (r"^((?:generator\.network|network|ema_model|best)\.[01])\.(encode|decode)\.", r"\1.\2r."),
    (r"^auxiliary_modules\.verdicts\.", "auxiliary_modules.head."),
    (r"^(auxiliary_modules\.1\.[01])\.seen$", r"\1.stored_count"),
)


def migrate_engine_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Return a generator's complete or partial settings with version 2 keys.

    `content["name"]` selects the renames. The settings of any other generator are returned unchanged.
    """
    renames_by_section = _RENAMES_BY_GENERATOR.get(str(content.get("name")), {})
    migrated = rename_keys(content, renames_by_section.get(_TOP_LEVEL, {}))
    for section, renames in renames_by_section.items():
        if isinstance(migrated.get(section), dict):
            migrated[section] = rename_keys(migrated[section], renames)
    scene = migrated.get("scene")
    if content.get("name") == "cascade" and isinstance(scene, dict) and "widths" in scene:  # complete settings
        migrated = {"lesion_weight": 0.0} | migrated  # the value for settings that lack the key
        sampler = {"sigma_range": [0.03, 16.0], "sampling_steps": 12, "churn": 1.0, "guidance": 2.0} | scene
        migrated["scene"] = {"inpainting_steps": sampler["sampling_steps"]} | sampler
        migrated["renderer"] = {"discriminator": "small"} | migrated.get("renderer", {})
        if migrated.get("start_from") == "starter":
            migrated["start_from"] = V1_STARTER
    return migrated
