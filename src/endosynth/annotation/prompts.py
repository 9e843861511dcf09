"""SAM prompts: the boxes and points that locate objects in a frame."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from endosynth.data.boxes import read_boxes
from endosynth.data.dataset import Dataset

type Box = tuple[float, float, float, float]  # left, top, right, bottom

FULL_FRAME: Box = (0, 0, 1, 1)


class Point(NamedTuple):
    x: float
    y: float
    is_foreground: bool = True


@dataclass(frozen=True)
class Prompt:
    """The prompt for one object. Coordinates are fractions of the frame's width and height."""

    label: str = ""
    box: Box | None = None
    points: tuple[Point, ...] = ()
    is_approximate: bool = False  # the object may extend beyond `box`

    def get_allowed_region(self, height: int, width: int) -> np.ndarray:
        """Return a boolean array (height, width) of the pixels that the object can occupy."""
        left, top, right, bottom = self.box if self.box and not self.is_approximate else FULL_FRAME
        x = np.arange(width)
        y = np.arange(height)[:, None]
        return (x + 1 > left * width) & (x < right * width) & (y + 1 > top * height) & (y < bottom * height)


type PromptsByFrame = dict[int, list[Prompt]]  # by the frame's index in the dataset


def read_stored_boxes(dataset: Dataset) -> PromptsByFrame:
    """Return the boxes in the dataset's `boxes` column. Frames without boxes are omitted."""
    return {
        index: [Prompt(box.label, (box.left, box.top, box.right, box.bottom)) for box in boxes]
        for index, boxes in enumerate(read_boxes(dataset))
        if boxes
    }
