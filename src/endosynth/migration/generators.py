"""Migration of generator settings, model cards and tensor keys from format version 1."""

from typing import Any

from endosynth.migration.engines import migrate_engine_settings
from endosynth.migration.keys import rename_keys

V1_APPEARANCE_FILE = "looks.safetensors"  # in the checkpoint directory of an unfinished cascade model

_UNET_BLOCK = r"\b((?:encode|decode)\.\d+|further_(?:down|up)\.\d+\.blocks\.\d+)"
_DISCRIMINATOR_HEAD = r"^(auxiliary_modules\.\d+)"

# (regular expression, replacement), applied in this order to the keys of every version 1 tensor file.
TENSOR_RENAMES = (
    # UNet
    (rf"{_UNET_BLOCK}\.first\.", r"\1.conv1."),
    (rf"{_UNET_BLOCK}\.second\.", r"\1.conv2."),
    (r"\b(body|trunk)\.embed\.", r"\1.context_mlp."),
    (r"\b(body|trunk)\.encode\.", r"\1.encoder_blocks."),
    (r"\b(body|trunk)\.decode\.", r"\1.decoder_blocks."),
    (r"\b(body|trunk)\.further_down\.", r"\1.encoder_extras."),
    (r"\b(body|trunk)\.further_up\.", r"\1.decoder_extras."),
    (r"\.attend\.project\.", ".self_attention.to_qkv."),
    (r"\.attend\.merge\.", ".self_attention.to_output."),
    (r"\.read\.ask\.", ".cross_attention.to_query."),
    (r"\.read\.merge\.", ".cross_attention.to_output."),
    (r"\.read\.project\.", ".cross_attention.to_key_value."),
    (r"\.read\.blank$", ".cross_attention.null_key_value"),
    # The cascade's renderer
    (r"\.details\.(\d+)\.first\.", r".detail_blocks.\1.conv1."),
    (r"\.details\.(\d+)\.second\.", r".detail_blocks.\1.conv2."),
    (r"\.details\.(\d+)\.gains\.", r".detail_blocks.\1.style_gain."),
    (r"\.details\.(\d+)\.grain$", r".detail_blocks.\1.noise_strength"),
    # The cascade's discriminator heads
    (rf"{_DISCRIMINATOR_HEAD}\.spread$", r"\1.std"),
    (rf"{_DISCRIMINATOR_HEAD}\.first\.", r"\1.conv1."),
    (rf"{_DISCRIMINATOR_HEAD}\.second\.", r"\1.conv2."),
    (rf"{_DISCRIMINATOR_HEAD}\.layout\.", r"\1.label_conv."),
    (rf"{_DISCRIMINATOR_HEAD}\.verdict\.", r"\1.projection."),
    # The cascade's appearance encoder
    (r"^(generator\.looks\.)?clarity$", r"\1signal_scale"),
    (r"^generator\.looks\.", "generator.appearance."),
    # Copy-paste
    (r"^generator\.has_donors$", "generator.has_movable_lesion"),
    # The condition bank
    (r"^repertoire\.layouts$", "condition_bank.label_maps"),
    (r"^repertoire\.lengths$", "condition_bank.label_map_lengths"),
    (r"^repertoire\.prompts$", "condition_bank.prompt_embeddings"),
)

_MODEL_CARD_RENAMES = {
    "vocabulary": "conditioning",
    "grey": "grayscale",
    "data": "data_directory",
    "files": "file_names",
    "cutouts": "cutout_indices",
}


def migrate_generator_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Migrate the complete or partial settings of any generator."""
    if settings.get("name") in ("copy-paste", None):
        settings = rename_keys(settings, {"collar": "blend_margin"})
    return migrate_engine_settings(settings)


def migrate_model_card(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of `model.json`. Malformed values are left for validation to report."""
    card = rename_keys(content, _MODEL_CARD_RENAMES)
    if isinstance(card.get("settings"), dict):
        card["settings"] = migrate_generator_settings(card["settings"])
    if isinstance(card.get("conditioning"), dict):
        card["conditioning"] = rename_keys(card["conditioning"], {"reads_text": "text_conditioned"})
        card["conditioning"] = {"mask_sampling": "move"} | card["conditioning"]
    return card
