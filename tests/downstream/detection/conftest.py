import pytest

from endosynth.data.boxes import compute_mask_boxes, format_boxes
from endosynth.data.dataset import Dataset


@pytest.fixture(scope="session")
def box_phantom(phantom, tmp_path_factory):
    """The phantom with boxes instead of masks. Its first box class is unused."""
    copy = phantom.copy_to(tmp_path_factory.mktemp("boxes") / "data")
    masks = map(copy.read_mask, range(len(copy)))
    cells = [format_boxes(compute_mask_boxes(mask, ("background", "polyp"))) for mask in masks]
    info = copy.info.model_copy(update={"mask_classes": (), "box_classes": ("snare", "polyp")})
    return Dataset.create(copy.root, info, copy.table.assign(boxes=cells, mask_file_name=""))
