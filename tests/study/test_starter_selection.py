import logging
from dataclasses import replace

import pytest

from endosynth.generators.saved_model import read_model_card
from endosynth.study import starter_selection
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.starter_fit import StarterFit

pytestmark = pytest.mark.slow


@pytest.fixture
def real(few_frames):
    return replace(few_frames, info=few_frames.info.model_copy(update={"phantom": False}))


@pytest.fixture
def select_parent(monkeypatch):
    """Return a function that gives the selected `start_from`, if "starter:gi" alone has the given fit."""
    monkeypatch.setattr(starter_selection, "AUTOMATIC_STARTERS", ("starter:gi",))

    def select_with_fit(real, fit, **options):
        monkeypatch.setattr(starter_selection, "measure_starter_fit", lambda *_: fit)
        overrides = load_overrides(allow_several=True, **options)
        return starter_selection.apply_automatic_starter(real, overrides).plans[0].generator.start_from

    return select_with_fit


def test_fitting_starter_is_selected_and_its_terms_are_logged(select_parent, real, caplog):
    with caplog.at_level(logging.INFO, "endosynth"):
        assert select_parent(real, StarterFit(0.6, 0.95), start_from="auto") == "starter:gi"
    assert "--from scratch" in caplog.text
    assert read_model_card("starter:gi").lineage[-1].credit.terms in caplog.text


@pytest.mark.parametrize(
    ("gi_fit", "laparoscopy_fit", "expected"),
    [
        (StarterFit(0.72), StarterFit(0.8), "starter:laparoscopy"),
        (StarterFit(0.5, 0.95), StarterFit(0.6), "starter:gi"),
    ],
)
def test_most_similar_fitting_starter_is_selected(real, monkeypatch, gi_fit, laparoscopy_fit, expected):
    fits = {"starter:gi": gi_fit, "starter:laparoscopy": laparoscopy_fit}
    monkeypatch.setattr(starter_selection, "measure_starter_fit", lambda name, _: fits[name])
    overrides = starter_selection.apply_automatic_starter(real, load_overrides(allow_several=True, start_from="auto"))
    assert overrides.plans[0].generator.start_from == expected


def test_unfitting_starter_is_not_selected(select_parent, real):
    assert not select_parent(real, StarterFit(0.6, 0.7))


@pytest.mark.parametrize("options", [{"start_from": "scratch"}, {"generator": "dcgan"}, {"generator": "cascade,dcgan"}])
def test_starter_is_not_selected_against_options(select_parent, real, options):
    assert not select_parent(real, StarterFit(0.9, 0.95), **options)


def test_starter_that_has_seen_a_frame_is_skipped(select_parent, real):
    fingerprints = [next(iter(read_model_card("starter").lineage[0].train)), *real.get_fingerprints()[1:]]
    seen = replace(real, table=real.table.assign(fingerprint=fingerprints))
    assert not select_parent(seen, StarterFit(0.9, 0.95))


def test_fit_is_not_measured_on_test_split(real, monkeypatch):
    measured_splits = set()

    def record_splits(starter, frames):
        measured_splits.update(frames.table["split"])
        return StarterFit(0.0)

    monkeypatch.setattr(starter_selection, "measure_starter_fit", record_splits)
    starter_selection.apply_automatic_starter(real, load_overrides(allow_several=True, start_from="auto"))
    assert measured_splits == {"train", "val"}
