import numpy as np
import pytest

from endosynth.data.dataset import write_png
from endosynth.errors import InputError
from endosynth.generators.conditioning.mask_files import read_mask_file
from endosynth.generators.conditioning.spec import ConditioningSpec


def make_conditioning(*lesion_classes):
    return ConditioningSpec(classes=(), mask_classes=("background", *lesion_classes), text_conditioned=False)


def test_read_mask_file_rejects_unknown_class_id(tmp_path):
    write_png(tmp_path / "mask.png", np.arange(3, dtype=np.uint8).repeat(3).reshape(3, 3))
    with pytest.raises(InputError, match="contains the value 2"):
        read_mask_file(tmp_path / "mask.png", make_conditioning("polyp"), 64)


def test_read_mask_file_rejects_colors_for_several_classes(tmp_path):
    mask = np.zeros((32, 32, 3), np.uint8)
    mask[:8, :, 0] = 255
    mask[-8:, :, 1] = 255
    write_png(tmp_path / "mask.png", mask)
    with pytest.raises(InputError, match=r"is a color image.*1 polyp, 2 snare"):
        read_mask_file(tmp_path / "mask.png", make_conditioning("polyp", "snare"), 32)
