"""The sentences of the methods section that state how a comparison's models were trained."""

import math

from endosynth.report.text.formatting import JsonObject

_LOSS_DESCRIPTIONS = {
    "segmentation": "the sum of cross-entropy and per-image soft Dice loss",
    "classification": "cross-entropy",
    "triplets": "the sum of the binary cross-entropies of triplets, instruments, verbs and targets",
    "detection": "the sum of a focal loss on center heatmaps, a generalized IoU loss and class cross-entropy",
}


def describe_optimization(result: JsonObject) -> str:
    """State the loss, optimizer and learning rates of one model's result, which must have a `training_setup`."""
    setup = result["training_setup"]
    target = result["architecture"]["target"]
    loss = _LOSS_DESCRIPTIONS[target["task"]]
    if target["task"] == "classification" and not target["single_label"]:
        loss = "binary cross-entropy"
    *pretrained_rates, max_rate = setup["learning_rates"]
    rates = f"a peak learning rate of {max_rate:.2g}"
    if pretrained_rates:
        rates = f"layer-wise peak learning rates from {pretrained_rates[0]:.2g} to {max_rate:.2g}"
    return (
        f"The loss was {loss}, minimized by AdamW (Loshchilov and Hutter, 2019) with a weight decay of "
        f"{setup['weight_decay']:g}, {rates}, warmup and cosine decay."
    )


def describe_augmentation(name: str, augmentation: JsonObject) -> str:
    parts = []
    if augmentation["flips"]:
        parts.append("horizontal and vertical flips")
    elif augmentation["mirror"]:
        parts.append("horizontal flips")
    if augmentation["degrees"]:
        parts.append(f"rotation by up to ±{augmentation['degrees']:g}°")
    if augmentation["zoom"] != 1:
        parts.append(f"scaling by {1 / augmentation['zoom']:.2f} to {augmentation['zoom']:.2f}")
    if augmentation["shift"]:
        parts.append(f"translation by up to {augmentation['shift']:.0%} of the image size")
    if augmentation["color"]:
        factor = math.exp(augmentation["color"])
        parts.append(f"factors of {1 / factor:.2f} to {factor:.2f} on brightness, contrast, saturation and gamma")
        # The range of the channel gains is a quarter as wide on a log scale.
        parts.append(f"a gain of {factor**-0.25:.2f} to {factor**0.25:.2f} on each color channel")
    return f"{name.capitalize()} augmentation was {'; '.join(parts)}."
