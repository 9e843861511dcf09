import numpy as np
import pytest

from endosynth.annotation.sam import MaskPrediction, Sam, SamImageEmbedding


@pytest.fixture(scope="session")
def polyps(unseen_phantom):
    """Four frames with a polyp."""
    return unseen_phantom.select(unseen_phantom.table["label"] == "polyp").select(range(4))


@pytest.fixture
def write_unmasked(polyps, write_dataset, tmp_path):
    """Return a function that writes the first polyp frames without their masks, one for each given table row."""

    def write_frames(*rows, name="unmasked"):
        samples = [(polyps.read_image(index), None, row) for index, row in enumerate(rows)]
        return write_dataset(tmp_path / name, polyps, samples, masks=False)

    return write_frames


@pytest.fixture
def sam_prompts(monkeypatch):
    """Replace SAM with a stub that fills each prompt's box. Returns the list of prompts that the stub has received."""
    prompts = []

    def fill_box(embedding, prompt):
        prompts.append(prompt)
        height, width = embedding.image.shape[:2]
        box = prompt.box or (0, 0, 0.1, 0.1)
        left, top, right, bottom = np.round(np.multiply(box, [width, height, width, height])).astype(int)
        region = np.zeros((height, width), bool)
        region[top:bottom, left:right] = True
        return MaskPrediction(region, float(region.mean()))

    monkeypatch.setattr(Sam, "__init__", lambda *_: None)
    monkeypatch.setattr(Sam, "encode_image", lambda _, image: SamImageEmbedding(None, image, None))
    monkeypatch.setattr(SamImageEmbedding, "predict_mask", fill_box)
    return prompts
