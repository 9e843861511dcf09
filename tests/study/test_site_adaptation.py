"""Unlabeled frames in generator training and inpainting, and images from a bundled parent. No network is trained."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from endosynth.auditing.privacy.copy_check import append_excluded_frames, check_copies
from endosynth.data.dataset import MODEL_LABELED, Dataset, DatasetInfo
from endosynth.data.leakage import check_declared_leakage, find_known_frames, hash_frames
from endosynth.data.origins import find_parent_indices
from endosynth.data.unlabeled import UNLABELED_DIRECTORY, open_unlabeled_frames
from endosynth.errors import InputError
from endosynth.generators.cascade.generator import Cascade
from endosynth.generators.conditioning.bank import SampleSpec
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, compute_foreground_fraction
from endosynth.generators.generation.generate import generate_dataset
from endosynth.generators.generation.parent_sampler import ParentSampler
from endosynth.generators.generation.request import GenerationRequest
from endosynth.generators.registry import apply_preset, parse_generator_settings
from endosynth.generators.starters import STARTERS, Starter
from endosynth.study import unlabeled_frames
from endosynth.study.planning import parent_images
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.planning.training import PlanDraft
from endosynth.study.refitting import RefitSpec
from endosynth.study.train import train_generator
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.slow

TINY_SETTINGS = apply_preset({"name": "cascade", "preset": "tiny"})
CHILD_SETTINGS = parse_generator_settings(TINY_SETTINGS | {"start_from": "starter", "max_unlabelled": 10})
# Of the unlabeled frames: 0 is linked to a test group, 1 gets an uncertain mask, and 2 to 5 are trained on.
USED_FRAMES = [f"{UNLABELED_DIRECTORY}/images/{index:04d}.png" for index in range(2, 6)]


@pytest.fixture(scope="module", autouse=True)
def training_sets():
    """Skip the optimization, and return the list of the training sets that it was called with."""
    recorded = []

    def record_training_set(_, train_data, *__):
        recorded.append(train_data)
        return {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cascade, "fit", record_training_set)
        yield recorded


@pytest.fixture(scope="module", autouse=True)
def segmenter_training_sets(unseen_phantom):
    """Substitute a segmenter that knows the masks, and return the list of the datasets that it was fitted to."""
    recorded = []
    index_by_image = {unseen_phantom.read_image(index).tobytes(): index for index in range(6)}

    def predict_map(image):
        index = index_by_image[image.tobytes()]
        foreground = np.full(image.shape[:2], 0.6) if index == 1 else (unseen_phantom.read_mask(index) == 1) * 1.0
        return np.stack([1 - foreground, foreground])

    def fit_segmenter(train, *_):
        recorded.append(train)
        return SimpleNamespace(predict_probability_maps=lambda images: list(map(predict_map, images)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unlabeled_frames, "fit_segmenter", fit_segmenter)
        yield recorded


@pytest.fixture(scope="module", autouse=True)
def starter(training_sets, unseen_phantom, tmp_path_factory):
    """A bundled model with prompts, and the classes "healthy" and "polyp"."""
    frames = unseen_phantom.select(range(20, 90))
    settings = parse_generator_settings(TINY_SETTINGS)
    model = train_generator(frames, settings, 0, tmp_path_factory.mktemp("parent"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STARTERS, "starter", Starter(model.directory))
        yield


@pytest.fixture(scope="module")
def real(few_frames, unseen_phantom, write_dataset, tmp_path_factory):
    info = few_frames.info.model_copy(update={"phantom": False})
    real = replace(few_frames, info=info, table=few_frames.table.assign(text="")).copy_to(tmp_path_factory.mktemp("r"))
    test_frame = real.split("test").table.iloc[0]
    samples = [
        (
            unseen_phantom.read_image(index),
            None,
            {
                "origin": "real",
                "split": "",
                "group": "",
                "source": test_frame["source"],  # two inputs can have the same relative path
                "fingerprint": f"unlabeled-{index}",
                "centre": "",
                "quality": "",
                "linked_groups": "" if index else test_frame["group"],
                "cluster": f"cluster-{index}",
            },
        )
        for index in range(6)
    ]
    write_dataset(real.root / UNLABELED_DIRECTORY, SimpleNamespace(info=DatasetInfo()), samples, masks=False)
    return real


@pytest.fixture(scope="module")
def child(real, tmp_path_factory):
    return train_generator(real, CHILD_SETTINGS, 0, tmp_path_factory.mktemp("child"))


def change_classes(real, **names):
    return replace(real, info=real.info.model_copy(update=names))


def choose_parent_percent(real, **sections):
    overrides = load_overrides({"generator": {"start_from": "starter"}} | sections)
    return parent_images.choose_parent_percent(real, [PlanDraft.from_overrides(real, overrides.values[0]).plan])


def test_training_adds_confident_unlinked_frames(
    real, unseen_phantom, training_sets, segmenter_training_sets, tmp_path
):
    model = train_generator(real, CHILD_SETTINGS, 0, tmp_path)
    train = real.split("train")
    frames = training_sets[-1].dataset
    assert list(frames.table["file_name"]) == [*train.table["file_name"], *USED_FRAMES]
    assert list(frames.table["label"][-4:]) == list(unseen_phantom.table["label"][2:6])
    assert np.array_equal(frames.read_mask(len(frames) - 1), unseen_phantom.read_mask(5))
    assert segmenter_training_sets[-1].table.equals(train.table)
    assert model.card.lineage[-1].train.keys() == set(frames.get_fingerprints())
    assert len(model.condition_bank.encoded_label_maps) == len(model.card.labels) == len(train)


def test_refit_without_test_center_skips_frames_of_unknown_center(real, child, training_sets, tmp_path):
    images = generate_dataset(child, GenerationRequest(count=2, parent_percent=50), tmp_path / "images")
    fold = replace(real, table=real.table.assign(centre=real.table["split"]))
    refitted = RefitSpec.from_dataset(images).refit(fold, tmp_path / "fold", holds_out_center=True)
    assert len(training_sets[-1]) == len(real.split("train"))
    assert list(refitted.table["model"]) == ["parent", ""]


def test_small_train_split_is_repeated(real):
    combined = unlabeled_frames.combine_training_frames(real.select([0]), real.select([1] * 8))
    assert list(combined.table["file_name"]).count(real.table["file_name"][0]) == 4


def test_trainable_unlabeled_frame_matches_only_by_fingerprint(real):
    """`prepare` has decided which groups it is linked to, so a similar perceptual hash is not a leak."""
    test = real.split("test").select([0])
    (test_hash,) = hash_frames(test).values()
    assert not find_known_frames(test, {"unlabeled-2": test_hash}, real).any()
    assert find_known_frames(test, {"unlabeled-0": test_hash}, real).all()


def test_edited_images_declare_unlabeled_sources(real, child, tmp_path):
    images = generate_dataset(child, GenerationRequest(count=16, mode="edited"), tmp_path, real_dataset=real)
    hosted = images.select(images.table["mask_origin"] == MODEL_LABELED)
    assert len(hosted)
    assert set(hosted.table["source"]) <= set(USED_FRAMES)
    assert set(hosted.table["origin"]) == {"edited"}
    assert set(open_unlabeled_frames(real).get_fingerprints()[2:]) <= set(images.info.trained_on)
    check_declared_leakage(images, real)

    searched = append_excluded_frames(real)
    assert not check_copies(hosted, searched, find_parent_indices(hosted, searched)).is_copy.any()
    assert check_copies(hosted, searched, [[]] * len(hosted)).is_copy.any()


def test_parent_generates_each_class_with_labels_of_data(real, tmp_path):
    names = {"healthy": "Non-Polyp", "polyp": "Polyps"}
    table = real.table.assign(label=real.table["label"].map(names), mask_file_name="")
    classified = Dataset(real.root, DatasetInfo(classes=tuple(names.values())), table)
    model = train_generator(classified, CHILD_SETTINGS, 0, tmp_path / "model")
    images = generate_dataset(model, GenerationRequest(count=16, parent_percent=50), tmp_path / "images")
    counts = images.table.groupby(["label", "model"]).size()
    assert len(counts) == 4
    assert counts.between(3, 5).all()
    assert not images.info.mask_classes

    sampler = ParentSampler.create(model, 100)
    view = model.condition_bank.get_label_map(0)
    for parent_label, label in names.items():
        spec = sampler.convert_spec(0, SampleSpec(view, [label], ""), create_rng(0))
        assert spec.labels == [parent_label]
        assert (spec.label_map == 1).any() == (parent_label == "polyp")


def test_parent_lesion_has_view_and_area_of_data(child):
    label_map = np.zeros((64, 64), np.uint8)
    label_map[:, :20] = OUTSIDE_FOV
    label_map[28:38, 36:46] = 1
    sampler = ParentSampler.create(child, 100)
    for index in range(4):
        converted = sampler.convert_spec(index, SampleSpec(label_map, ["polyp"], ""), create_rng(index)).label_map
        assert np.array_equal(converted == OUTSIDE_FOV, label_map == OUTSIDE_FOV)
        assert not np.array_equal(converted, label_map)
        assert 0.6 < compute_foreground_fraction(converted) / compute_foreground_fraction(label_map) < 1.7


def test_parent_sampler_rejects_changed_parent(child):
    with pytest.raises(InputError, match="has changed since"):
        ParentSampler.create(replace(child, card=child.card.model_copy(update={"parent": "0"})), 50)


def test_planner_uses_unlabeled_frames_only_when_fine_tuning(real):
    def get_max_unlabeled(**generator):
        values = load_overrides({"generator": generator}).values[0]
        return PlanDraft.from_overrides(real, values).plan.generator.max_unlabelled

    assert get_max_unlabeled(start_from="starter") == unlabeled_frames.DEFAULT_MAX_UNLABELED
    assert get_max_unlabeled(start_from="starter", max_unlabelled=0) == get_max_unlabeled() == 0


def test_planner_uses_parent_only_for_its_classes(real):
    assert choose_parent_percent(real) == 50
    assert choose_parent_percent(real, images={"parent_percent": 0}) == 0
    assert choose_parent_percent(change_classes(real, mask_classes=("background", "ulcer"))) == 0
    other_classes = change_classes(real, classes=("healthy", "polyp", "ulcer"))
    assert choose_parent_percent(other_classes) == 0
    with pytest.raises(InputError, match="lacks a class"):
        choose_parent_percent(other_classes, images={"parent_percent": 25})


@pytest.mark.parametrize(("polyp_auc", "expected"), [(0.95, 50), (0.6, 0), (None, 0)])
def test_planner_measures_whether_unnamed_class_is_lesion_of_parent(real, monkeypatch, polyp_auc, expected):
    monkeypatch.setattr(parent_images, "measure_polyp_auc", lambda _: polyp_auc)
    assert choose_parent_percent(change_classes(real, mask_classes=("background", "lesion"))) == expected
