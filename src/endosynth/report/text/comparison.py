"""Display names of a comparison's metrics, arms and models, and the wording of its verdict."""

from endosynth.report.text.conclusions import Conclusion
from endosynth.report.text.formatting import JsonObject, format_estimate, get_group_noun

BASELINE_ARM = "real_strong"
TREATMENT_ARM = "real_plus_synthetic"
STARTER_WEIGHT_MODELS = (("dinov2-middle", "segmentation"), ("multilayer", "classification"))

METRIC_NAMES = {
    "dice": "Dice",
    "iou": "IoU",
    "hd95": "HD95",
    "lesion_sensitivity": "Lesion sensitivity",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "specificity": "Specificity",
    "f1": "F1",
    "auc": "AUC",
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "sensitivity": "Sensitivity",
    "false_alarms_per_frame": "False alarms",
    **{f"ap_{component}": f"AP {component.upper()}" for component in ("ivt", "i", "v", "t", "iv", "it")},
}
# All other metrics are fractions, displayed in percent.
METRIC_UNITS = {"psnr": "dB", "hd95": "px", "false_alarms_per_frame": "per 100 frames"}
SUPPLEMENTARY_METRICS = ("psnr", "ssim")  # of masks; only for comparison with papers that report them
ARM_NAMES = {
    "real_half": "Half of the real frames, strong",
    "real_none": "Real, no augmentation",
    "real_classic": "Real, classic augmentation",
    "real_light": "Real, light augmentation",
    BASELINE_ARM: "Real, strong augmentation",
    "real_plus_pseudo": "Real + pseudo-labeled, strong",
    TREATMENT_ARM: "Real + synthetic, strong",
    "real_plus_synthetic_plus_pseudo": "Real + synthetic + pseudo-labeled",
    "synthetic_only": "Synthetic only, strong",
}
BASELINE_DESCRIPTIONS = {
    "real_none": "real frames without augmentation",
    "real_classic": "classic augmentation alone",
    "real_light": "light augmentation alone",
    BASELINE_ARM: "strong augmentation alone",
    "real_plus_pseudo": "self-training alone",
}
_DECODER_NAMES = {
    "unet": "U-Net",
    "fpn": "FPN",
    "pspnet": "PSPNet",
    "linknet": "LinkNet",
    "manet": "MANet",
    "unetplusplus": "UNet++",
    "deeplabv3": "DeepLabv3",
    "deeplabv3plus": "DeepLabv3+",
    "pan": "PAN",
    "upernet": "UPerNet",
    "segformer": "SegFormer’s decoder",
    "dpt": "DPT",
    "rendezvous": "Rendezvous",
}
_QUESTION = "Do they help?"


def format_arm_name(arm: str) -> str:
    if arm in ARM_NAMES:
        return ARM_NAMES[arm]
    percent = arm.split("_")[2]  # an arm of the sweep over synthetic ratios: real_plus_PERCENT...
    return f"Real + {percent}% synthetic, strong"


def format_metric_heading(metric: str) -> str:
    return f"{METRIC_NAMES[metric]}, {METRIC_UNITS.get(metric, '%')}".removesuffix(", ")


def get_metric_scale(metric: str) -> int:
    """Return the factor that converts a stored value of `metric` to its displayed unit."""
    return 1 if metric in METRIC_UNITS and metric != "false_alarms_per_frame" else 100


def format_trial(trial: JsonObject) -> str:
    """Describe a hyperparameter trial: its mix of image sources, its learning rate scale and its schedule."""
    parts = [f"{percent:.3g}% {source}" for source, percent in trial["mix"].items()]
    if trial["learning_rate_scale"] != 1 or not parts:
        parts.append(f"learning rates × {trial['learning_rate_scale']:g}")
    if trial["schedule"] == "first":
        parts.append("no generated images in the last steps")
    return ", ".join(parts)


def _supports_starter_weights(architecture: JsonObject) -> bool:
    return (architecture["name"], architecture["target"]["task"]) in STARTER_WEIGHT_MODELS


def format_model_name(architecture: JsonObject) -> str:
    name = architecture["name"]
    encoder = architecture["encoder"]
    if name == "probe":
        return "a small head on frozen DINOv2-small features"
    if name == "multilayer" and architecture["target"]["task"] == "detection":
        return "a small head on the features of several frozen DINOv2-small layers"
    if name == "multilayer":
        return "a small transformer on the features of several frozen DINOv2-small layers"
    if name == "dinov2-middle":
        return "DINOv2-small with fine-tuned middle blocks"
    if name == "dinov2":
        return "fine-tuned DINOv2-small"
    if name in _DECODER_NAMES:
        return f"{_DECODER_NAMES[name]} with a {encoder} encoder"
    if architecture["head"] == "two-layer":
        return f"{encoder or name} with a two-layer head"
    return encoder or name


def list_model_results(results: JsonObject) -> list[JsonObject]:
    """Return the results of every model, starting with the one that decides the verdict."""
    return [results, *results["other_models"].values()]


def describe_usefulness(results: JsonObject, data: JsonObject) -> Conclusion:
    """Put the verdict of a comparison into words."""
    metric = results["metric"]
    if metric is None:
        detail = "The data has no masks and fewer than two classes, so there is no task to train a model on."
        return Conclusion(_QUESTION, "", "Not tested.", detail)

    baseline = results["arms"][results["baseline_arm"]][metric]
    test_set = _describe_test_set(results, data)
    if TREATMENT_ARM not in results["arms"]:
        detail = (
            f"No synthetic images were added to the real ones. On real frames alone, {METRIC_NAMES[metric]} is "
            f"{format_estimate(baseline, '.1f', 100)}%, on {test_set}."
        )
        return Conclusion(_QUESTION, "", "Not tested.", detail)

    status, headline = {
        "helps": ("good", "Yes, they help."),
        "hurts": ("bad", "No, they hurt."),
        "no gain": ("unsure", f"No gain: {results['settings']['margin'] * 100:g} points or more is ruled out."),
        "inconclusive": ("unsure", "Inconclusive: a gain is neither shown nor ruled out."),
    }[results["verdict"]]
    gain = format_estimate(results["gain"], "+z.1f", 100)
    detail = (
        f"{METRIC_NAMES[metric]} changes by {gain} points from the {baseline['value']:.1%} of "
        f"{BASELINE_DESCRIPTIONS[results['baseline_arm']]}, on {test_set}."
    )
    if results["settings"].get("starter_weights") and _supports_starter_weights(results["architecture"]):
        detail += " This includes pretraining on images that the bundled starter model generated."
    if results["positive_control"]:
        detail += f" {describe_positive_control(results)}"
    if results["settings"]["seeds"] < 3:
        detail += " A verdict needs at least three seeds."
    elif results.get("required_size"):  # stored pages of format version 1 lack the key
        size = results["required_size"]
        detail += (
            f" If the true gain is the observed one, about {size['test_groups']:,} test {get_group_noun(data)} and "
            f"{size['seeds']} seeds would settle it with 80% power."
        )
    return Conclusion(_QUESTION, status, headline, detail)


def describe_positive_control(results: JsonObject) -> str:
    """State what the generated images are worth in real frames, or that the comparison is insensitive to data."""
    control = results["positive_control"]
    cost = f"Halving the real frames costs {format_estimate(control['halving_cost'], 'z.1f', 100)} points"
    if control["equivalent_frames"]:
        frames = format_estimate(control["equivalent_frames"], "+z,.0f")
        return f"{cost}. Extrapolating from that, the generated images are worth {frames} real frames."
    if control["is_sensitive"]:
        return f"{cost}."
    if results["verdict"] in ("helps", "hurts"):
        return f"{cost}, which is too uncertain to express the change in real frames."
    return (
        f"{cost}, which is not detectable, so this comparison could not have been expected to show a gain from more "
        "data. Use a larger budget or more test groups."
    )


def _describe_test_set(results: JsonObject, data: JsonObject) -> str:
    frame_count = results["image_counts"]["test"]
    description = f"{frame_count:,} test frames from {results['test_group_count']:,} unseen {get_group_noun(data)}"
    model_labeled_count = results["model_labeled_mask_count"]
    if model_labeled_count:
        description += f" ({model_labeled_count:,} of their masks are model-labeled, so this is agreement with a model)"
    return description
