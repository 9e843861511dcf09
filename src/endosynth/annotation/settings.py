"""The settings of `annotate`."""

from typing import Literal

from pydantic import Field

from endosynth.schema import FrozenModel

DEFAULT_SAM_MODEL = "facebook/sam-vit-base"
DEFAULT_SEGMENTER_STEPS = 300

ShapeMode = Literal["likeliest", "all"]


class AnnotateSettings(FrozenModel):
    """The `[masks]` table of `study.toml`. Each field is a parameter of `annotate`, and is documented there."""

    shapes: ShapeMode | None = None
    refine: bool = True
    healthy: tuple[str, ...] = ()
    sam: str = DEFAULT_SAM_MODEL
    size: int | None = Field(default=None, ge=32, le=4096)
    steps: int = Field(default=DEFAULT_SEGMENTER_STEPS, ge=1)
    synthetic: bool = False
    split: bool = True
    seed: int = Field(default=0, ge=0)
