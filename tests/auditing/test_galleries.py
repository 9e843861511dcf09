import base64
import io

import numpy as np
import pytest
from PIL import Image

from endosynth.auditing.galleries import create_private_galleries
from endosynth.auditing.privacy.matches import MatchedRegions
from endosynth.auditing.verdicts import ImageVerdict
from endosynth.report.rendering import render_template


@pytest.mark.slow
def test_private_page_shows_every_copy_at_full_size_with_its_region(phantom, write_dataset, tmp_path):
    copy_count = 30  # more than the other galleries show
    samples = [(np.zeros((300, 400, 3), np.uint8), None, {})] * copy_count
    frames = write_dataset(tmp_path, phantom, samples, masks=False)
    verdicts = [
        ImageVerdict(name, "copy", name, similarity=0.9, fault="", agreements={}, parents=(), rare_prompt=False)
        for name in frames.table["file_name"]
    ]
    square = np.array([[0.1, 0.1], [0.4, 0.1], [0.4, 0.4], [0.1, 0.4]])
    galleries = create_private_galleries(frames, frames, verdicts, [MatchedRegions(square, square + 0.5)] * copy_count)

    for thumbnail, expected_box in zip(galleries["copies"], [(40, 30, 160, 120), (240, 180, 360, 270)], strict=False):
        image = Image.open(io.BytesIO(base64.b64decode(thumbnail["uri"].partition(",")[2])))
        assert image.size == (400, 300)
        assert image.convert("L").point(lambda value: value > 100).getbbox() == pytest.approx(expected_box, abs=3)
    data = frames.summarize().model_dump()
    page = render_template("private.html", galleries=galleries, data=data, audit=None, subgroup_aliases=[])
    assert page.count(galleries["copies"][0]["uri"]) == page.count(galleries["copies"][1]["uri"]) == copy_count
