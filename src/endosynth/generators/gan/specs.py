"""The GAN generators. Where a study omits a setting, `paper_settings` takes it from the method's original paper."""

from collections.abc import Iterator

from endosynth.generators.cascade.settings import VIT_FEATURE_NETWORK
from endosynth.generators.gan.settings import CycleganSettings, DcganSettings, LatentGanSettings, PgganSettings
from endosynth.generators.spec import Capabilities, GeneratorSpec, PretrainedWeights

_TINY_TRAINING = {"steps": 4, "batch": 2}
# Disables the augmentation, learning rate decay and EMA that this project adds to the published methods.
_PAPER_TRAINING = {"horizontal_flip": False, "max_shift": 0, "decay_fraction": 0, "ema_span": 0}
_GPU_MAX_SHIFT = 0.125  # a GPU run is long enough for the critic to overfit a few hundred images
_GPU_FEATURE_CRITIC_WEIGHT = 3


def _set_learning_rates(learning_rate: float) -> dict[str, float]:
    return {"learning_rate": learning_rate, "critic_learning_rate": learning_rate}


def _list_feature_critic_weights(settings: LatentGanSettings) -> Iterator[PretrainedWeights]:
    if settings.feature_critic_weight:
        yield PretrainedWeights.from_timm(VIT_FEATURE_NETWORK)


SPECS = (
    GeneratorSpec(
        name="pggan",
        summary="A GAN grown progressively from 4 px",
        description="A progressively grown GAN (Karras et al., 2018), with faded-in layers, equalized learning rates "
        "and minibatch standard deviation, was trained with the WGAN-GP loss.",
        citation="Karras et al. (2018)",
        capabilities=Capabilities(controls=("labels",)),
        settings_class=PgganSettings,
        generator_class="endosynth.generators.gan.pggan:Pggan",
        sizes=(32, 64, 128, 256, 512),
        default_settings={
            "training": {
                "objective": "wasserstein",
                "learning_rate": 0.008,
                "critic_learning_rate": 0.016,
                "betas": (0, 0.99),
                "decay_fraction": 0.2,
            }
        },
        gpu_settings={
            "size": 256,
            "width": 24,
            "max_width": 256,
            "phase_length_decay": 0.5,  # half of the steps are at full size
            "feature_critic_weight": _GPU_FEATURE_CRITIC_WEIGHT,
            "training": {
                "batch": 24,
                "learning_rate": 0.005,
                "critic_learning_rate": 0.006,
                "max_shift": _GPU_MAX_SHIFT,
            },
        },
        paper_settings={
            "size": 512,
            "latent_dim": 512,
            "whiten_colors": False,
            "phase_length_decay": 1,
            "width": 32,
            "max_width": 512,
            "batch_halvings": 5,  # from 512 to 16
            "training": {
                **_PAPER_TRAINING,
                "steps": 125_781,  # six million images in total
                "batch": 16,
                **_set_learning_rates(0.001),
                "ema_span": 0.008,  # about 1,000 steps at the end of training, as in Karras et al.
            },
        },
        tiny_settings={"size": 32, "latent_dim": 16, "max_width": 16, "training": _TINY_TRAINING},
        pretrained_weights=_list_feature_critic_weights,
    ),
    GeneratorSpec(
        name="dcgan",
        summary="One convolutional GAN per class",
        description="A deep convolutional GAN (Radford et al., 2016) was trained for each class.",
        citation="Radford et al. (2016)",
        capabilities=Capabilities(controls=("labels",), single_label=True),
        settings_class=DcganSettings,
        generator_class="endosynth.generators.gan.dcgan:Dcgan",
        sizes=(32, 64, 96, 128, 160, 192, 224, 256),
        default_settings={"training": {"learning_rate": 4e-4, "critic_learning_rate": 1e-3, "betas": (0, 0.99)}},
        gpu_settings={
            "size": 128,
            "width": 64,
            "critic_width": 32,
            "feature_critic_weight": _GPU_FEATURE_CRITIC_WEIGHT,
            "training": {"batch": 32, "critic_learning_rate": 6e-4, "max_shift": _GPU_MAX_SHIFT},
        },
        paper_settings={
            "size": 224,
            "width": 64,
            "max_width": 1024,
            "whiten_colors": False,
            "transposed_convolutions": True,
            "critic_width": 32,
            "critic_norm": "batch",
            "training": {
                **_PAPER_TRAINING,
                "steps": 14_045,  # 200 epochs of the study's 17,977 training frames, divided between its two classes
                "batch": 128,
                **_set_learning_rates(2e-4),
                "betas": (0.5, 0.999),
            },
        },
        tiny_settings={"size": 32, "width": 8, "critic_width": 8, "training": _TINY_TRAINING},
        pretrained_weights=_list_feature_critic_weights,
    ),
    GeneratorSpec(
        name="cyclegan",
        summary="Translates real frames between two classes or centers",
        description="Real training frames were translated between two domains by a CycleGAN (Zhu et al., 2017), "
        "trained on unpaired frames with least-squares adversarial and cycle-consistency losses. A translation "
        "received the target label only if a classifier fitted on real training frames confirmed the class change, "
        "kept the source label if its class was clearly unchanged, and was otherwise discarded.",
        citation="Zhu et al. (2017)",
        capabilities=Capabilities(
            required_inputs=("two classes or centres",),
            controls=("labels",),
            generates_masks=True,
            methods=("transform",),
            origin="edited",
        ),
        settings_class=CycleganSettings,
        generator_class="endosynth.generators.gan.cyclegan:Cyclegan",
        sizes=(64, 96, 128, 192, 256),
        default_settings={"training": {"objective": "least-squares", "batch": 1, **_set_learning_rates(5e-4)}},
        gpu_settings={
            "size": 256,
            "width": 64,
            "residual_blocks": 9,
            "critic_width": 64,
            "training": {"batch": 4, **_set_learning_rates(2e-4)},
        },
        paper_settings={
            "size": 256,
            "width": 64,
            "residual_blocks": 9,
            "predict_residual": False,
            "critic_width": 64,
            "critic_norm": "instance",
            "identity_weight": 5,
            "training": {
                **_PAPER_TRAINING,
                "steps": 200_000,  # 200 epochs of 1,000 frames
                "batch": 1,
                **_set_learning_rates(2e-4),
                "decay_fraction": 0.5,
                "horizontal_flip": True,
            },
        },
        tiny_settings={
            "size": 32,
            "width": 4,
            "residual_blocks": 1,
            "critic_width": 4,
            "carry_masks": False,
            "training": _TINY_TRAINING,
        },
    ),
)
