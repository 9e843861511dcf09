import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.sharing.text_filter import TextFilter, replace_unapproved_text


@pytest.mark.parametrize(
    "text",
    [
        "polyp",
        "Non-Polyp",
        "normal-z-line",
        "Barrett's esophagus",
        "ulcerative-colitis-grade-1-2",
        "Mayo 2",
        "CalotTriangleDissection",
        "grasper,retract,cystic_duct",
        "an image with 2 polyps of type Paris IIa",
        "polyp of size 11-20mm",
        "3",
    ],
)
def test_text_filter_allows_clinical_terms(text):
    assert TextFilter().is_allowed(text)


@pytest.mark.parametrize(
    "text",
    [
        "Alpha_Test_19610312",
        "adenoma of Jane Roe",
        "polyp MRN 4711",
        "polyp 483920",
        "polyp 12.03.61",
        "polyp J.R.",
        "Hooker",
        "Colonna",
        "Brown",
        "Mayo",
        "White_12",
        "polyp 山田",
        "polyp ١٩٦١",
    ],
)
def test_text_filter_rejects_names_dates_and_record_numbers(text):
    assert not TextFilter().is_allowed(text)


@given(st.integers(min_value=100), st.sampled_from(["", " ", "_", "-"]))
def test_text_filter_rejects_any_long_number(number, separator):
    assert not TextFilter().is_allowed(f"polyp{separator}{number}")


def test_text_filter_approves_word_anywhere_but_phrase_only_whole():
    text_filter = TextFilter(["Pólipo", "Jane Roe sign"])
    texts = ["small pólipo", "jane roe sign", "polyp of Jane Roe"]
    assert [text_filter.is_allowed(text) for text in texts] == [True, True, False]


def test_replace_unapproved_text_keeps_class_ids_and_avoids_existing_names(tmp_path):
    info = DatasetInfo(classes=("Roe", "polyp", "Poe"), mask_classes=("background", "Doe", "class 1"))
    rows = [
        {"label": "Roe|polyp", "text": "a polyp|polyp of Roe", "boxes": json.dumps([["Doe", 0, 0, 1, 1]])},
        {"label": "Unlisted", "text": "", "boxes": ""},
    ]
    dataset, replacements = replace_unapproved_text(Dataset.create(tmp_path, info, rows), TextFilter())
    assert dataset.info.mask_classes == ("background", "class 2", "class 1")
    assert dataset.info.classes == ("class 3", "polyp", "class 4")
    assert dataset.table[["label", "text", "boxes"]].to_numpy().tolist() == [
        ["class 3|polyp", "a polyp|prompt 2", '[["class 2", 0.0, 0.0, 1.0, 1.0]]'],
        ["class 5", "", ""],
    ]
    assert replacements["prompt 2"] == "polyp of Roe"
