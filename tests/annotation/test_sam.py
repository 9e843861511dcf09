import numpy as np
import pytest
import torch

from endosynth.annotation.prompts import Point, Prompt
from endosynth.annotation.pseudo_labels import refine_with_sam
from endosynth.annotation.sam import MaskPrediction, Sam, SamImageEmbedding, remove_small_regions

PROMPT = Prompt(box=(0.125, 0.25, 0.5, 0.75), points=(Point(0.375, 0.5),))


@pytest.fixture(scope="module")
def tiny_sam_directory(tmp_path_factory):
    """A randomly initialized SAM with a native size of 96 px."""
    from transformers import SamConfig, SamImageProcessor, SamModel

    directory = tmp_path_factory.mktemp("sam")
    torch.manual_seed(0)
    config = SamConfig(
        vision_config={
            "hidden_size": 32,
            "mlp_dim": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "window_size": 4,
            "image_size": 96,
            "global_attn_indexes": [1],
            "initializer_range": 0.2,
        },
        prompt_encoder_config={"image_size": 96},
        mask_decoder_config={"mlp_dim": 32},
    )
    SamModel(config).save_pretrained(directory)
    processor = SamImageProcessor(size={"longest_edge": 96}, pad_size={"height": 96, "width": 96}, image_std=[1, 2, 3])
    processor.save_pretrained(directory)
    return directory


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_sam_matches_transformers_at_native_size(polyps, tiny_sam_directory):
    from transformers import SamImageProcessor, SamModel, SamProcessor

    image = polyps.read_image(0)
    processor = SamProcessor(SamImageProcessor.from_pretrained(tiny_sam_directory))
    inputs = processor(image, input_boxes=[[[12, 24, 48, 72]]], input_points=[[[36, 48]]], return_tensors="pt")
    with torch.no_grad():
        expected = SamModel.from_pretrained(tiny_sam_directory).eval()(**inputs).pred_masks[0, 0].numpy()
    logits, _ = Sam(str(tiny_sam_directory), 1024).encode_image(image).predict_candidates(PROMPT)
    np.testing.assert_allclose(logits, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.slow
def test_sam_runs_at_reduced_size(polyps, tiny_sam_directory):
    logits, _ = Sam(str(tiny_sam_directory), 80).encode_image(polyps.read_image(0)).predict_candidates(PROMPT)
    assert logits.shape == (3, 20, 20)


def test_remove_small_regions_keeps_large_components_and_holes():
    expected = np.zeros((40, 60), bool)
    expected[5:35, 5:35] = True
    expected[5:25, 40:55] = True
    expected[10:30, 10:25] = False
    noisy = expected.copy()
    noisy[38, 58] = True
    noisy[7, 30] = False
    assert np.array_equal(remove_small_regions(noisy), expected)


@pytest.mark.usefixtures("sam_prompts")
@pytest.mark.parametrize(("thickness", "is_replaced"), [(17, True), (4, False)])
def test_refine_with_sam_replaces_mask_only_at_high_iou(polyps, thickness, is_replaced):
    l_shape = np.zeros((96, 96), bool)
    l_shape[10:30, 10 : 10 + thickness] = True
    l_shape[10 : 10 + thickness, 10:30] = True
    refined = refine_with_sam(MaskPrediction(l_shape, 0.5), SamImageEmbedding(None, polyps.read_image(0), None))
    assert refined.region.sum() == (400 if is_replaced else l_shape.sum())
