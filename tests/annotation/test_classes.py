import pytest

from endosynth.annotation.classes import MaskClasses, NegativeLabelMatcher

MATCHER = NegativeLabelMatcher(["polyp"], overrides={"z": True, "normalvariant": False})


@pytest.mark.parametrize(
    "label", ["Non-Polyp", "no polyps", "Normal Z-line", "healthy", "no_pathology", "No findings", "Z"]
)
def test_matcher_accepts_negative_label(label):
    assert MATCHER.is_negative_label(label)


@pytest.mark.parametrize(
    "label", ["polyp", "non-neoplastic", "non-polypoid lesion", "abnormal", "nodule", "normal variant", ""]
)
def test_matcher_rejects_lesion_label(label):
    assert not MATCHER.is_negative_label(label)


def test_matcher_finds_negative_frames_by_labels_or_text(write_unmasked):
    dataset = write_unmasked(
        {"text": "An image with no polyps."}, {"label": "polyp|healthy"}, {"text": "A polyp with no text."}
    )
    assert list(MATCHER.find_negative_frames(dataset)) == [True, False, False]


@pytest.mark.parametrize(
    ("existing_names", "new_names", "expected"),
    [
        (("background", "tool", "polyp"), ["Polyp", "", "ulcer"], ("background", "tool", "polyp", "ulcer")),
        (("background", "lesion"), ["polyp"], ("background", "lesion")),
        ((), [""], ("background", "lesion")),
    ],
)
def test_mask_classes_preserve_existing_ids(existing_names, new_names, expected):
    assert MaskClasses.from_names(existing_names, new_names).names == expected
