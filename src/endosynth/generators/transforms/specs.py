"""The registry entries of `pseudosynthetic` and `copy-paste`."""

from endosynth.generators.spec import Capabilities, GeneratorSpec
from endosynth.generators.transforms.settings import CopyPasteSettings, PseudosyntheticSettings

_SIZES = tuple(range(64, 513, 32))

SPECS = (
    GeneratorSpec(
        name="pseudosynthetic",
        summary="Traceable flips, rotations, crops and color changes of real images",
        description="Random geometric transforms and color changes or sharpening were applied to real training images. "
        "Each image records its source image and the operations that reproduce it.",
        citation="Ioanovici et al. (2025)",
        settings_class=PseudosyntheticSettings,
        generator_class="endosynth.generators.transforms.pseudosynthetic:Pseudosynthetic",
        capabilities=Capabilities(
            controls=("labels",), generates_masks=True, methods=("transform",), origin="pseudosynthetic"
        ),
        sizes=_SIZES,
        paper_settings={"size": 256, "recipe": "reader-study"},
        tiny_settings={"size": 64},
    ),
    GeneratorSpec(
        name="copy-paste",
        summary="Real lesions blended into other images; the baseline to beat",
        description="Real lesions were rotated, scaled and pasted into other training images where the tissue matched "
        "best, relit to match their new surroundings (Farbman et al., 2011), and alpha-blended.",
        citation="Ghiasi et al. (2021)",
        settings_class=CopyPasteSettings,
        generator_class="endosynth.generators.transforms.copy_paste:CopyPaste",
        capabilities=Capabilities(
            required_inputs=("masks",),
            controls=("labels",),
            generates_masks=True,
            methods=("transform",),
            origin="edited",
        ),
        sizes=_SIZES,
        tiny_settings={"size": 64, "hosts": 2, "places": 4},
    ),
)
