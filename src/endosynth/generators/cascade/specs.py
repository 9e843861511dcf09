"""The registry entry of `cascade`."""

from endosynth.generators.cascade.settings import FEATURE_NETWORKS, CascadeSettings
from endosynth.generators.spec import Capabilities, GeneratorSpec, PretrainedWeights

SPECS = (
    GeneratorSpec(
        name="cascade",
        summary="Low-resolution diffusion, then one-pass super-resolution; designed for a CPU",
        description="A diffusion model (EDM with autoguidance; Karras et al., 2022 and 2024) generated each image at "
        "one eighth of its resolution. A super-resolution network, trained against a projected discriminator "
        "(Sauer et al., 2021) on EfficientNet-B0 and DINO features, added the detail.",
        citation="this project",
        settings_class=CascadeSettings,
        generator_class="endosynth.generators.cascade.generator:Cascade",
        capabilities=Capabilities(
            controls=("labels", "prompts", "masks", "guidance", "steps"),
            generates_masks=True,
            generates_boxes=True,
            methods=("sample", "inpaint"),
        ),
        sizes=(*range(64, 257, 32), 384, 512),
        gpu_settings={
            "size": 512,
            "scene": {"widths": (64, 128, 192), "batch": 128, "learning_rate": 0.01},
            "renderer": {"widths": (64, 128, 192), "batch": 24, "learning_rate": 0.004},
        },
        tiny_settings={
            "size": 64,
            "scene": {"widths": (16, 16, 16), "batch": 4, "steps": 4, "inpainting_steps": 3},
            "renderer": {"widths": (16, 16, 16), "batch": 2, "steps": 4},
        },
        pretrained_weights=[PretrainedWeights.from_timm(name) for name in FEATURE_NETWORKS],
    ),
)
