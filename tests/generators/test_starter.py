"""The bundled models."""

import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import HASH_BITS, check_declared_leakage, get_seen_frames
from endosynth.data.phantom import write_phantom
from endosynth.data.provenance import list_credits
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.saved_model import load_model, read_model_card
from endosynth.generators.starters import STARTERS
from endosynth.preparation.cleaning import clean_frame
from endosynth.study.planning.overrides import load_overrides

LICENSE_PHRASES = (
    "Kvasir-SEG (Jha et al., MMM 2020)",
    "research and education only",
    "written permission",
    "must cite it",
)
IMAGE_COUNT = 6


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory):
    """Run `endosynth generate` with downloads disabled and an empty model cache. Return its images and stderr."""
    directory = tmp_path_factory.mktemp("starter")
    cache_directory = str(directory / "hub")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": cache_directory, "HF_HUB_CACHE": cache_directory}
    command = [sys.executable, "-m", "endosynth", "generate", "-n", str(IMAGE_COUNT), "--out", "polyps"]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return Dataset.open(directory / "polyps"), process.stderr


@pytest.fixture(scope="module")
def images(offline_run):
    return offline_run[0]


@pytest.mark.parametrize("name", STARTERS)
def test_starter_is_three_files_of_at_most_25_mb(name):
    file_sizes = {path.name: path.stat().st_size for path in STARTERS[name].directory.iterdir()}
    assert set(file_sizes) == {"model.json", "weights.safetensors", "README.md"}
    assert sum(file_sizes.values()) <= 25_000_000


def test_unknown_starter_name_lists_known_names():
    with pytest.raises(endosynth.InputError, match=f"'starter:liver'. Choose from: {', '.join(STARTERS)}"):
        read_model_card("starter:liver")


@pytest.mark.parametrize("name", STARTERS)
def test_starter_card_has_no_file_names(name):
    assert not re.search(r"\.png|\.jpg|/", (STARTERS[name].directory / "model.json").read_text())


@pytest.mark.parametrize(("name", "max_frame_count"), [("starter:0.1", 880), ("starter", 4600)])
def test_starter_card_has_hashes_of_public_training_data(name, max_frame_count):
    card = read_model_card(name)
    perceptual_hashes = get_seen_frames(card.lineage)
    assert all(record.public and record.train and record.val for record in card.lineage)
    assert len(card.labels) < len(perceptual_hashes) <= max_frame_count
    assert {len(perceptual_hash) for perceptual_hash in perceptual_hashes.values()} == {HASH_BITS // 4}


def test_gi_starter_has_six_classes_and_whole_views():
    model = load_model("starter:gi")
    assert model.classes == ("normal colon", "oesophagitis", "polyp", "pylorus", "ulcerative colitis", "z-line")
    bank = model.condition_bank
    for index in range(0, len(bank.labels), 7):
        view = bank.get_label_map(index) != OUTSIDE_FOV
        assert (view != view[:, ::-1]).mean() < 0.03  # a corner box covers about a tenth of the frame
        assert bool(bank.masks.class_ids[index]) == (bank.labels[index] == ["polyp"])


def test_laparoscopy_starter_generates_a_box_of_each_instrument():
    generator = endosynth.load_generator("starter:laparoscopy")
    samples = generator.sample(len(generator.classes), steps=2)
    assert generator.classes == ("bipolar", "clipper", "grasper", "hook", "irrigator", "scissors", "specimen bag")
    assert [{box.label for box in boxes} for boxes in samples.boxes] == [set(labels) for labels in samples.labels]
    assert {label for labels in samples.labels for label in labels} == set(generator.classes)
    assert "m2cai16" in list_credits(generator.model.card.lineage)[-1]


def test_version_1_plan_keeps_its_parent_and_partial_plan_gets_current_starter(tmp_path):
    plan_path = tmp_path / "study.toml"
    plan_path.write_text('[generator]\nname = "cascade"\nstart_from = "starter"\n')
    assert load_overrides(plan_path).plans[0].generator.start_from == "starter"
    plan_path.write_text(plan_path.read_text() + "[generator.scene]\nwidths = [32, 64, 128]\n")
    assert load_overrides(plan_path).plans[0].generator.start_from == "starter:0.1"


@pytest.mark.slow
def test_starter_generates_polyps_with_masks_offline(images):
    assert images.info.mask_classes == ("background", "polyp")
    assert len(images) == IMAGE_COUNT
    for index in range(IMAGE_COUNT):
        assert images.read_mask(index).any()
        assert images.read_mask(index).shape == images.read_image(index).shape[:2]


@pytest.mark.slow
def test_starter_prints_license_terms_once(offline_run):
    _, stderr = offline_run
    assert all(phrase in stderr for phrase in LICENSE_PHRASES)
    assert stderr.count(read_model_card("starter").lineage[-1].credit.terms) == 1


@pytest.mark.slow
def test_starter_license_terms_appear_in_export(images, tmp_path):
    real = write_phantom(tmp_path / "real", patients=16, frames=1, size=96, seed=0)
    endosynth.audit(images.root, real.root, tmp_path / "audit")
    # Audited against a phantom, every image might be rejected, which is not under test here.
    verdicts_file = tmp_path / "audit" / "images.csv"
    verdicts_file.write_text(re.sub(",(label-mismatch|faulty),", ",keep,", verdicts_file.read_text()))
    export_directory = endosynth.export(images.root, tmp_path / "shared", audit=tmp_path / "audit").path
    for name in ("README.md", "report.html"):
        assert all(phrase in (export_directory / name).read_text() for phrase in LICENSE_PHRASES)
    assert list_credits(Dataset.open(export_directory).info.lineage) == list_credits(images.info.lineage)


@pytest.mark.slow
def test_starter_training_images_are_recognized_in_other_dataset(images, real_data, write_dataset, phantom, tmp_path):
    def write_test_split(paths, directory):
        samples = []
        for path in paths[:10]:
            image = np.array(Image.open(path).convert("RGB"))
            samples.append((clean_frame(image, None, (), 256).image, None, {"split": "test", "origin": "real"}))
        return write_dataset(directory, phantom, samples, masks=False)

    unseen_paths = sorted(real_data.glob("cvc-clinicdb/Original/*"))[::50]
    table = pd.read_csv(real_data / "answers" / "medvqa-gi-labels.csv")
    seen_paths = [real_data / "medvqa-gi" / "images" / name for name in table.query("in_kvasir_seg == 1")["filename"]]
    check_declared_leakage(images, write_test_split(unseen_paths, tmp_path / "unseen"))
    with pytest.raises(endosynth.InputError, match=r"has seen ([6-9]|10) of the test frames"):
        check_declared_leakage(images, write_test_split(seen_paths, tmp_path / "seen"))
