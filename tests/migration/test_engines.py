import re

import pytest

from endosynth.generators.registry import parse_generator_settings
from endosynth.migration.engines import TENSOR_RENAMES, migrate_engine_settings

# For each generator family: every renamed key in version 1, and the same settings in version 2.
SETTINGS_PAIRS = [
    (
        {
            "name": "dalle2",
            "prior": {"candidates": 3, "dropout": 0.2},
            "base": {"attending": 0, "block": 1, "levels": 50, "mirrors": 2, "threshold": 0.9},
            "upsampler": {"window": 32, "most_noise": 0.5, "low_noise": 0.1},
        },
        {
            "name": "dalle2",
            "prior": {"candidate_count": 3, "condition_dropout": 0.2},
            "base": {
                "attention_levels": 0,
                "patch_size": 1,
                "train_timesteps": 50,
                "flip_axis_count": 2,
                "threshold_quantile": 0.9,
            },
            "upsampler": {"crop_size": 32, "max_noise_level": 0.5, "sampling_noise_level": 0.1},
        },
    ),
    (
        {"name": "pggan", "haste": 2, "latent": 8, "whiten": False, "widest": 16},
        {"name": "pggan", "phase_length_decay": 2, "latent_dim": 8, "whiten_colors": False, "max_width": 16},
    ),
    (
        {"name": "dcgan", "transposed": True, "training": {"average_span": 0.1, "critic_rate": 0.2, "decay": 0.3}},
        {
            "name": "dcgan",
            "transposed_convolutions": True,
            "training": {"ema_span": 0.1, "critic_learning_rate": 0.2, "decay_fraction": 0.3},
        },
    ),
    (
        {"name": "cyclegan", "blocks": 3, "history": 5, "residual": False, "training": {"mirror": False, "shift": 0.1}},
        {
            "name": "cyclegan",
            "residual_blocks": 3,
            "image_pool_size": 5,
            "predict_residual": False,
            "training": {"horizontal_flip": False, "max_shift": 0.1},
        },
    ),
    (
        {"name": "dreambooth-lora", "base": "model", "prior": {"images": 2}, "training": {"timesteps": "uniform"}},
        {
            "name": "dreambooth-lora",
            "base": "model",
            "prior": {"image_count": 2},
            "training": {"timestep_distribution": "uniform"},
        },
    ),
]


@pytest.mark.parametrize(("version_1", "version_2"), SETTINGS_PAIRS)
def test_migrate_engine_settings_renames_keys_to_valid_ones(version_1, version_2):
    assert migrate_engine_settings(version_1) == version_2
    parse_generator_settings(version_2)


@pytest.mark.parametrize("settings", [{}, {"name": "cascade", "history": 1}, *(pair[1] for pair in SETTINGS_PAIRS)])
def test_migrate_engine_settings_keeps_other_settings_unchanged(settings):
    assert migrate_engine_settings(settings) == settings


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("generator.base.sketcher.slopes", "generator.base.mean_regressor.weight"),
        ("best.preconditioning.axes", "best.preconditioning.color_axes"),
        ("generator.prior.network.places", "generator.prior.network.position_embedding"),
        ("generator.direction.centre", "generator.text_normalizer.mean"),
        ("generator.image_direction.centre", "generator.image_normalizer.mean"),
        ("ema_model.0.palette.unmixing", "ema_model.0.color_whitening.whitening_matrix"),
        ("generator.referee.bars", "generator.label_classifier.thresholds"),
        ("generator.network.1.decode.0.bias", "generator.network.1.decoder.0.bias"),
        ("auxiliary_modules.verdicts.4.bias", "auxiliary_modules.head.4.bias"),
        ("auxiliary_modules.1.0.seen", "auxiliary_modules.1.0.stored_count"),
        ("generator.looks.axes", "generator.looks.axes"),
        ("network.body.encode.0.first.bias", "network.body.encode.0.first.bias"),
    ],
)
def test_tensor_renames_change_only_engine_keys(key, expected):
    for pattern, replacement in TENSOR_RENAMES:
        key = re.sub(pattern, replacement, key)
    assert key == expected
