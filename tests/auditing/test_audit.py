"""End-to-end audits of phantom images with planted copies, defects and wrong annotations."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import pytest
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

import endosynth
from endosynth.auditing.audit import audit_dataset, load_audit
from endosynth.auditing.encoders import create_dinov2_encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.galleries import create_sample_gallery
from endosynth.auditing.label_consistency import EmbeddedDataset, check_label_consistency
from endosynth.auditing.results import Audit
from endosynth.data.dataset import Dataset
from endosynth.data.provenance import AnnotateProvenance, UnknownProvenance
from endosynth.preparation.opening import open_images
from endosynth.pretrained.dinov2 import DINOV2_WEIGHTS
from endosynth.training.rng import seed_global_rng


def rotate_pixels(pixels, degrees, zoom):
    matrix = cv2.getRotationMatrix2D((47.5, 47.5), degrees, zoom)
    return cv2.warpAffine(pixels, matrix, (96, 96), flags=cv2.INTER_CUBIC if pixels.ndim == 3 else cv2.INTER_NEAREST)


def tint_and_compress(pixels):
    if pixels.ndim == 2:
        return pixels
    tinted = (pixels * [0.85, 1.0, 1.15]).clip(0, 255).astype(np.uint8)
    return cv2.imdecode(cv2.imencode(".jpg", tinted, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], cv2.IMREAD_COLOR)


COPY_TRANSFORMS = [
    lambda pixels: pixels,
    lambda pixels: pixels[::-1],
    np.rot90,
    tint_and_compress,
    lambda pixels: rotate_pixels(pixels, 25, 1.2),
    lambda pixels: rotate_pixels(pixels, -70, 1.1)[:, ::-1],
]
COPIED_INDICES = list(range(4, 58, 9))
CORRUPTIONS = {
    "blank": np.zeros_like,
    "noise": lambda pixels: np.random.default_rng(0).integers(256, size=pixels.shape, dtype=np.uint8),
    "swapped channels": lambda pixels: pixels[..., ::-1],
    "colour cast": lambda pixels: (pixels * [1, 1, 0.4]).astype(np.uint8),
}
VALID_COUNT = 30


class PlantedAudit(NamedTuple):
    result: Audit
    table: pd.DataFrame  # images.csv, with the planted `case` of each image
    images: Dataset
    directory: Path


def update_info(dataset, **fields):
    return Dataset.create(dataset.root, dataset.info.model_copy(update=fields), dataset.table)


def read_pages(directory):
    return (directory / "report.html").read_text(), (directory / "private.html").read_text()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


@pytest.fixture(scope="module")
def planted(phantom, unseen_phantom, write_dataset, cache, tmp_path_factory):
    """The audit of valid images among which are copies, defects, wrong annotations and a declared edit."""
    train = phantom.split("train")
    unseen = unseen_phantom
    cases = []
    samples = []

    def add_sample(case, image, mask, **row):
        cases.append(case)
        samples.append((image, mask, row))

    for index in range(VALID_COUNT):
        row = unseen.table.iloc[index]
        add_sample("valid", unseen.read_image(index), unseen.read_mask(index), label=row["label"], text=row["text"])
    for index, (defect, corrupt) in enumerate(CORRUPTIONS.items(), start=40):
        label = unseen.table["label"][index]
        add_sample(defect, corrupt(unseen.read_image(index)), unseen.read_mask(index), label=label)
    for index, transform in zip(COPIED_INDICES, COPY_TRANSFORMS, strict=True):
        label = train.table["label"][index]
        add_sample("copy", transform(train.read_image(index)), transform(train.read_mask(index)), label=label)
    for index in (30, 33, 45):  # every third frame is healthy; frame 36 has the same folds as a training frame
        add_sample("wrong mask", unseen.read_image(index), unseen.read_mask(index + 1), label="healthy")
        add_sample("wrong label", unseen.read_image(index + 2), unseen.read_mask(index + 2), label="healthy")
    for case, parent_index in (("declared", 5), ("misdeclared", 40)):
        row = {"label": train.table["label"][5], "origin": "edited", "source": train.table["source"][parent_index]}
        add_sample(case, train.read_image(5), train.read_mask(5), **row)

    images = write_dataset(tmp_path_factory.mktemp("images"), phantom, samples)
    directory = tmp_path_factory.mktemp("audit")
    result = endosynth.audit(images.root, phantom.root, directory, cache=cache)
    return PlantedAudit(result, pd.read_csv(directory / "images.csv").assign(case=cases), images, directory)


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    """A randomly initialized CLIP model whose vocabulary is ten letters."""
    directory = tmp_path_factory.mktemp("clip")
    tokens = ["<|startoftext|>", *"abcdefghij", "<|endoftext|>"]
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_config = vision_config | {"vocab_size": 12, "bos_token_id": 0, "eos_token_id": 11, "pad_token_id": 11}
    with seed_global_rng("clip"):
        model = CLIPModel(CLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=8))
    model.save_pretrained(directory)
    tokenizer = CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    CLIPProcessor(CLIPImageProcessor(), tokenizer).save_pretrained(directory)
    return directory


@pytest.mark.slow
class TestPlantedAudit:
    def test_audit_fails_on_copies(self, planted):
        stored = json.loads((planted.directory / "audit.json").read_text())
        assert not planted.result.passed
        assert stored["passed"] is False

    def test_audit_stores_realism_and_privacy_verdicts(self, planted):
        stored = json.loads((planted.directory / "audit.json").read_text())
        assert (stored["realism_verdict"], stored["privacy_verdict"]) == ("biased-by-copies", "copies-found")

    def test_audit_names_original_of_each_copy(self, planted, phantom):
        copies = planted.table.query("case == 'copy'")
        assert copies["verdict"].tolist() == ["copy"] * len(COPY_TRANSFORMS)
        assert copies["nearest"].tolist() == phantom.split("train").table["file_name"][COPIED_INDICES].tolist()

    def test_audit_keeps_other_patients_with_same_border(self, planted):
        verdicts = planted.table.query("case == 'valid'")["verdict"]
        assert "copy" not in set(verdicts)
        assert (verdicts == "keep").mean() >= 0.9

    def test_audit_flags_wrong_masks_and_labels(self, planted):
        assert set(planted.table.query("case in ('wrong mask', 'wrong label')")["verdict"]) == {"label-mismatch"}

    def test_audit_exempts_only_true_parent(self, planted):
        verdicts = planted.table.set_index("case")["verdict"]
        assert (verdicts["declared"], verdicts["misdeclared"]) == ("derived", "copy")

    def test_audit_names_each_defect(self, planted):
        faulty = planted.table.query("verdict == 'faulty'")
        assert faulty["case"].tolist() == faulty["fault"].tolist() == list(CORRUPTIONS)
        assert planted.result.faults.counts == dict.fromkeys(CORRUPTIONS, 1)

    @pytest.mark.parametrize(("field", "size"), [("realism", 224), ("lesions", 112)])
    def test_audit_describes_encoder_and_counts_of_each_score(self, planted, field, size):
        realism = getattr(planted.result, field)
        report, _ = read_pages(planted.directory)
        assert (realism.encoder, realism.weights) == ("DINOv2-small", DINOV2_WEIGHTS)
        assert f"{size} px" in realism.features
        assert realism.features in report
        assert f"{realism.images} images against {realism.reference_images} test frames" in report
        metric_names = {"frechet", "kid", "precision", "recall", "density", "coverage"}
        assert set(realism.scores) == set(realism.floor) == metric_names

    def test_audit_scores_against_test_split(self, planted, phantom):
        realism = planted.result.realism
        test_count = len(phantom.split("test"))
        assert (realism.images, realism.reference_images) == (len(planted.table), test_count)
        assert 0 < planted.result.lesions.reference_images < test_count
        assert realism.classes
        assert set(realism.classes) <= set(phantom.info.classes)

    def test_audit_finds_prompt_alignment_of_true_prompts(self, planted):
        (alignment,) = planted.result.adherence
        assert alignment.images == VALID_COUNT
        assert alignment.score.low > 0.5
        assert alignment.floor.low > 0.5

    def test_audit_does_not_report_true_annotations_as_shuffled(self, planted):
        assert not any(summary.shuffled for summary in planted.result.consistency.values())

    def test_report_states_caveats_of_scores(self, planted):
        report, _ = read_pages(planted.directory)
        assert "cannot be compared with a published FID" in report
        assert "falls below zero by chance" in report

    def test_report_omits_images_of_unknown_generator(self, planted):
        report, _ = read_pages(planted.directory)
        assert "image/jpeg" not in report

    def test_report_omits_class_names_and_prompts(self, planted, phantom):
        report, private = read_pages(planted.directory)
        stored_page = json.loads((planted.directory / "pages/report.json").read_text())
        assert "t-SNE" in report
        assert "t-SNE" in private
        for name in phantom.info.classes:
            assert name in private
            assert name not in report
            assert name not in json.dumps(stored_page["content"])
        assert not any(text in report for texts in phantom.get_values("text") for text in texts)

    def test_report_omits_real_pixels(self, planted, phantom, cache, tmp_path):
        with_real_pixels = np.flatnonzero(planted.table["case"].isin(["copy", "declared"]))
        subset = planted.images.select([*with_real_pixels, 0, 1, 2, 4, 5]).copy_to(tmp_path / "images")
        images = update_info(subset, trained_on=tuple(phantom.split("train").get_fingerprints()))
        output = audit_dataset(images, phantom, tmp_path / "audit", cache=cache)

        report, private = read_pages(tmp_path / "audit")
        uris = [thumbnail["uri"] for thumbnail in create_sample_gallery(images, range(len(images)))]
        assert all(uri in private for uri in uris)
        assert not any(uri in report for uri in uris[: len(with_real_pixels)])
        assert any(uri in report for uri in uris[len(with_real_pixels) :])
        assert "phantom_0" in private
        assert "phantom_0" not in report
        assert "phantom-0" not in report
        assert output == load_audit(tmp_path / "audit", images, phantom)

    def test_audit_dataset_reuses_audit_of_command(self, planted, phantom):
        output = audit_dataset(planted.images, phantom, planted.directory)
        assert output.result == planted.result
        assert [image.verdict for image in output.image_verdicts] == planted.table["verdict"].tolist()

    def test_load_audit_marks_usable_images(self, planted, phantom):
        verdicts = load_audit(planted.directory, planted.images, phantom).image_verdicts
        assert [image.is_usable for image in verdicts] == planted.table["verdict"].isin(["keep", "derived"]).tolist()

    def test_load_audit_rejects_other_images(self, planted, phantom):
        reversed_images = planted.images.select(np.arange(len(planted.images))[::-1])
        with pytest.raises(endosynth.InputError, match="other images"):
            load_audit(planted.directory, reversed_images, phantom)

    def test_label_check_flags_shuffled_masks(self, planted, phantom, cache, rng):
        images = planted.images
        lesion_indices = [index for index in range(VALID_COUNT) if images.read_mask(index).any()]
        shifted_masks = np.roll(images.table["mask_file_name"].to_numpy(), 1)
        shuffled = replace(images, table=images.table.assign(mask_file_name=shifted_masks))
        encoder = create_dinov2_encoder(patches=True, allow_int8=True)
        agreement, summary = check_label_consistency(
            EmbeddedDataset(shuffled, extract_features(shuffled, encoder, cache)),
            EmbeddedDataset(phantom, extract_features(phantom, encoder, cache)),
            rng,
        )["mask"]
        assert summary.shuffled
        assert (agreement[lesion_indices] < summary.threshold).mean() > 0.6


@pytest.mark.slow
def test_audit_of_real_set_against_itself_fails_despite_zero_distance(phantom, clip_directory, cache, tmp_path):
    result = endosynth.audit(phantom.root, phantom.root, tmp_path, encoders=[f"clip={clip_directory}"], cache=cache)
    for realism in (result.realism, *result.other_encoders):
        assert realism.all_frames.scores["frechet"].value == pytest.approx(0, abs=1e-4)
        assert realism.scores["frechet"].value > 1e-3
    assert [alignment.evaluator.startswith("CLIP") for alignment in result.adherence] == [False, True]
    assert result.verdicts["copy"] == len(phantom)
    assert not result.passed
    report, _ = read_pages(tmp_path)
    assert "copies bias the score" in report
    assert "Fréchet CLIP distance" in report
    assert str(clip_directory) not in report


@pytest.mark.parametrize(
    ("options", "message"), [({"encoders": ["vgg"]}, "no encoder 'vgg'"), ({"scored": 10**6}, "scored")]
)
def test_audit_rejects_invalid_options_before_writing(phantom, tmp_path, options, message):
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.audit(phantom.root, phantom.root, tmp_path / "audit", **options)
    assert not (tmp_path / "audit").exists()


def test_audit_rejects_generator_trained_on_validation_frames(phantom, unseen_phantom, write_dataset, tmp_path):
    samples = [(unseen_phantom.read_image(0), unseen_phantom.read_mask(0), {})]
    images = write_dataset(tmp_path / "images", phantom, samples)
    update_info(images, trained_on=tuple(phantom.split("val").get_fingerprints()[:2]))
    with pytest.raises(endosynth.InputError, match="has seen 2 of the validation and test frames"):
        endosynth.audit(images.root, phantom.root, tmp_path / "audit")


def test_open_images_keeps_provenance_and_parents_of_zipped_set(phantom, write_dataset, tmp_path):
    edited = {"origin": "edited", "source": phantom.table["source"][0]}
    samples = [(phantom.read_image(0), phantom.read_mask(0), row) for row in (edited, edited, {})]
    provenance = UnknownProvenance(generator="cascade", annotate=AnnotateProvenance(trained_on=("c",)))
    images = update_info(
        write_dataset(tmp_path / "images", phantom, samples), trained_on=("a", "b"), made_by=provenance
    )
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "images")
    opened = open_images(Path(archive), tmp_path / "opened", phantom.info)
    assert opened.info.trained_on == ("a", "b")
    assert opened.info.made_by.get_generator().name == "cascade"
    assert opened.info.made_by.get_annotator_fingerprints() == ("c",)
    assert opened.table["source"].tolist() == images.table["source"].tolist()
    assert opened.table["input_name"].tolist() == images.table["file_name"].tolist()


def test_open_images_distinguishes_two_sets_in_one_directory(phantom, write_dataset, tmp_path):
    for index, name in enumerate(("first", "second")):
        write_dataset(tmp_path / "both" / name, phantom, [(phantom.read_image(index), phantom.read_mask(index), {})])
    opened = open_images(tmp_path / "both", tmp_path / "opened", phantom.info)
    assert opened.table["input_name"].tolist() == ["first/images/0000.png", "second/images/0000.png"]
