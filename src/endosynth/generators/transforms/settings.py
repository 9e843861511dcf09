"""The settings of `pseudosynthetic` and `copy-paste`."""

from typing import Annotated, Literal

from pydantic import Field

from endosynth.generators.spec import GeneratorSettings

ImageSize = Annotated[int, Field(ge=32, le=2048)]


class PseudosyntheticSettings(GeneratorSettings):
    size: ImageSize = 256
    recipe: Literal["reader-study", "endometriosis"] = "reader-study"  # the study whose augmentations are applied


class CopyPasteSettings(GeneratorSettings):
    size: ImageSize = 256
    zoom: Annotated[float, Field(ge=1, le=2)] = 1.3  # the maximum factor by which a lesion is enlarged or reduced
    # The width of the surrounding tissue that is copied with a lesion, as a fraction of the lesion's radius.
    blend_margin: Annotated[float, Field(gt=0, le=1)] = 0.3
    hosts: Annotated[int, Field(ge=1, le=64)] = 6  # the number of target images tried for each lesion
    places: Annotated[int, Field(ge=1, le=256)] = 12  # the number of positions tried in each target image
