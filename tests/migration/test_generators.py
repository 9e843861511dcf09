import re

import pytest

from endosynth.generators.registry import parse_generator_settings
from endosynth.generators.saved_model import ModelCard
from endosynth.migration.generators import TENSOR_RENAMES, migrate_generator_settings, migrate_model_card

V1_CARD = {
    "settings": {"name": "copy-paste", "size": 64, "collar": 0.5, "hosts": 3},
    "vocabulary": {"classes": ["polyp"], "mask_classes": [], "reads_text": True},
    "seed": 0,
    "phantom": False,
    "grey": True,
    "history": {},
    "data": "../frames",
    "files": ["images/0.png"],
    "trained_on": ["0123"],
    "labels": [["polyp"]],
    "prompts": [[]],
    "cutouts": [0],
}


def rename_tensor(key):
    for pattern, replacement in TENSOR_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def test_migrate_model_card_keeps_every_value():
    card = ModelCard.model_validate(migrate_model_card(V1_CARD))
    assert card.settings == parse_generator_settings(
        {"name": "copy-paste", "size": 64, "blend_margin": 0.5, "hosts": 3}
    )
    assert card.conditioning.text_conditioned
    assert card.grayscale
    assert (card.data_directory, card.file_names, card.cutout_indices) == ("../frames", ("images/0.png",), (0,))


def test_migrate_model_card_is_idempotent():
    assert migrate_model_card(migrate_model_card(V1_CARD)) == migrate_model_card(V1_CARD)


@pytest.mark.parametrize("settings", [{}, {"scene": {"steps": 3}}, {"name": "external", "collar": 1}])
def test_migrate_generator_settings_keeps_other_settings(settings):
    assert migrate_generator_settings(settings) == settings


@pytest.mark.parametrize(
    ("v1_key", "expected"),
    [
        ("generator.scene.main.body.encode.0.first.bias", "generator.scene.main.body.encoder_blocks.0.conv1.bias"),
        (
            "best.network.body.further_up.1.blocks.0.second.bias",
            "best.network.body.decoder_extras.1.blocks.0.conv2.bias",
        ),
        ("network.body.further_down.2.read.blank", "network.body.encoder_extras.2.cross_attention.null_key_value"),
        ("ema_model.details.2.grain", "ema_model.detail_blocks.2.noise_strength"),
        ("auxiliary_modules.4.verdict.weight", "auxiliary_modules.4.projection.weight"),
        ("generator.looks.clarity", "generator.appearance.signal_scale"),
        ("clarity", "signal_scale"),
        ("repertoire.layouts", "condition_bank.label_maps"),
    ],
)
def test_tensor_renames_convert_v1_key(v1_key, expected):
    assert rename_tensor(v1_key) == expected


@pytest.mark.parametrize("key", ["network.0.encode.1.weight", "head.read.0.weight", "body.patch_embed.proj.weight"])
def test_tensor_renames_ignore_other_networks(key):
    assert rename_tensor(key) == key
