"""A run with several generators."""

import json
import re
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import pytest
from feature_memo import disable_feature_memo
from PIL.PngImagePlugin import PngImageFile
from tiny_plans import write_tiny_plan

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.data.decode_cache import get_or_decode
from endosynth.generators.saved_model import Model
from endosynth.io.run_directory import RunDirectory
from endosynth.pretrained import dinov2, dinov2_int8
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.study import run as run_module
from endosynth.study import stages
from endosynth.study.ranking import Ranking, rank_studies
from endosynth.study.refitting import RefitSpec

pytestmark = pytest.mark.slow

GENERATORS = ["pggan:tiny", "pseudosynthetic"]
PLAN = {
    "images": {"count": 6, "mix": "polyp=2,healthy=1"},
    "masks": {"steps": 4, "refine": False},
    "compare": {"steps": 4},
}


@dataclass
class WorkCounter:
    """Counts how often each file is decoded, each input passes through DINOv2, and a generator is loaded."""

    decoded: Counter = field(default_factory=Counter)
    embedded: Counter = field(default_factory=Counter)
    model_load_count: int = 0
    counts_embeddings: bool = True

    def install(self, monkeypatch):
        load_prepare = PngImageFile.load_prepare
        load_model = Model.load

        def count_decoding(image):
            self.decoded[image.filename] += 1
            load_prepare(image)

        def count_dataset_decoding(path, mode, decode_file):
            def decode_and_count():
                previous_count = self.decoded[str(path)]
                pixels = decode_file()
                self.decoded[str(path)] = previous_count + 1  # whether or not `decode_file` uses Pillow
                return pixels

            return get_or_decode(path, mode, decode_and_count)

        def count_embedding(images):
            if self.counts_embeddings:
                self.embedded.update(hash(image.cpu().numpy().tobytes()) for image in images)
            return normalize_imagenet(images)

        def count_model_load(directory):
            self.model_load_count += 1
            return load_model(directory)

        monkeypatch.setattr(PngImageFile, "load_prepare", count_decoding)
        monkeypatch.setattr("endosynth.data.dataset.get_or_decode", count_dataset_decoding)
        for module in (dinov2, dinov2_int8):
            monkeypatch.setattr(module, "normalize_imagenet", count_embedding)
        monkeypatch.setattr(Model, "load", count_model_load)
        # The planner's timings and the private page's overlays embed a small, fixed number of frames.
        for module, name in [(run_module, "plan_study"), (stages, "create_comparison_galleries")]:
            monkeypatch.setattr(module, name, self.exclude_embeddings(getattr(module, name)))

    def exclude_embeddings(self, function):
        def call_uncounted(*arguments):
            with patch.object(self, "counts_embeddings", False):
                return function(*arguments)

        return call_uncounted


@dataclass(frozen=True)
class RankedRun:
    ranking: Ranking
    data: Path
    directory: Path
    work: WorkCounter


@pytest.fixture(scope="module")
def ranked_run(few_frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranked")
    write_tiny_plan(directory / "plan.toml", **PLAN)
    data = few_frames.copy_to(directory / "data").root
    work = WorkCounter()
    with pytest.MonkeyPatch.context() as monkeypatch, disable_feature_memo():
        work.install(monkeypatch)
        ranking = endosynth.run(data, directory / "run", generator=GENERATORS, config=directory / "plan.toml")
    return RankedRun(ranking, data, directory / "run", work)


@pytest.fixture
def rank_with_scores(ranked_run, tmp_path):
    """Rank copies of one study that differ in their validation scores and in whether they copied a real frame."""
    (tmp_path / "generators").symlink_to(ranked_run.directory / "generators")
    template = ranked_run.ranking.generators["pseudosynthetic"]

    def rank_copies(scores, with_copies=(), folds=1):
        studies = {}
        for name, score in scores.items():
            changes = {
                "validation_scores": {"real_plus_synthetic": score},
                "audit": template.audit.model_copy(update={"passed": name not in with_copies}),
                "settings": template.settings.model_copy(update={"folds": folds}),
            }
            studies[name] = template.model_copy(update=changes)
        return rank_studies(studies, RunDirectory(tmp_path))

    return rank_copies


def test_run_decodes_each_file_once(ranked_run):
    decoded = ranked_run.work.decoded
    run_counts = {name: count for name, count in decoded.items() if name.startswith(str(ranked_run.directory))}
    assert set(map(str, (ranked_run.directory / "data").glob("*/*.png"))) < set(run_counts)
    assert set(run_counts.values()) == {1}
    assert {decoded[str(path)] for path in ranked_run.data.glob("images/*.png")} == {1}


def test_run_embeds_each_input_once(ranked_run):
    assert len(ranked_run.work.embedded) > 2 * len(Dataset.open(ranked_run.data))
    assert set(ranked_run.work.embedded.values()) == {1}


def test_run_does_not_reload_trained_generators(ranked_run):
    assert ranked_run.work.model_load_count == 0


def test_generators_share_data_settings_and_real_arms(ranked_run):
    first, second = ranked_run.ranking.generators.values()
    assert first.settings == second.settings
    assert first.data == second.data
    assert first.arms["real_strong"] == second.arms["real_strong"]
    assert [path.parent for path in ranked_run.directory.rglob("prepare.json")] == [ranked_run.directory / "data"]
    # The real-only arms were trained in the shared cache, which is deleted at the end.
    assert not list(ranked_run.directory.rglob("real_strong-0.json"))


def test_results_file_has_best_generators_verdict_and_arms(ranked_run):
    best_study = next(iter(ranked_run.ranking.generators.values()))
    results = json.loads((ranked_run.directory / "results.json").read_text())
    assert results["verdict"] == best_study.verdict
    assert results["arms"] == best_study.model_dump()["arms"]


def test_ranking_report_is_self_contained_and_lists_generators(ranked_run):
    page = (ranked_run.directory / "report.html").read_text()
    assert all(f"{rank}. {name}" in page for rank, name in enumerate(ranked_run.ranking.generators, 1))
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))


@pytest.mark.parametrize("report", ["report.html", "generators/pggan/report.html"])
def test_reports_omit_class_names_and_paths(ranked_run, report):
    page = (ranked_run.directory / report).read_text()
    assert "polyp=" not in page
    assert str(ranked_run.directory) not in page


def test_rank_studies_orders_by_validation_score(rank_with_scores):
    assert rank_with_scores({"pggan": 0.5, "pseudosynthetic": 0.6}).best == "pseudosynthetic"
    assert rank_with_scores({"pggan": 0.6, "pseudosynthetic": 0.5}).best == "pggan"


def test_rank_studies_puts_generator_with_copies_last(rank_with_scores):
    assert rank_with_scores({"pggan": 0.6, "pseudosynthetic": 0.5}, with_copies=["pggan"]).best == "pseudosynthetic"


def test_rank_studies_keeps_plan_order_under_cross_validation(rank_with_scores):
    ranking = rank_with_scores({"pggan": 0.5, "pseudosynthetic": 0.6}, folds=2)
    assert (ranking.best, ranking.ranked_by) == ("pggan", "plan")


def test_single_generator_commands_list_generator_directories(ranked_run, tmp_path):
    message = r"several generators.*pggan.*pseudosynthetic"
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.generate(ranked_run.directory, 1, tmp_path / "generated")
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.predict(ranked_run.directory, ranked_run.data / "images", tmp_path / "predicted")
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.export(ranked_run.directory, tmp_path / "exported")


def test_reader_study_uses_every_generator_of_run(ranked_run, tmp_path):
    result = endosynth.readers.create(ranked_run.directory, tmp_path / "study", design="three-way", use_test=True)
    assert set(result.images) == {"real", "synthetic", "pseudosynthetic"}


def test_run_annotates_only_generators_without_masks(ranked_run):
    generators = ranked_run.directory / "generators"
    images = Dataset.open(generators / "pggan" / "synthetic")
    assert images.info.mask_classes == Dataset.open(ranked_run.data).info.mask_classes
    assert re.search("model-labell?ed", (generators / "pggan" / "report.html").read_text())
    assert not RunDirectory(generators / "pseudosynthetic").unannotated.exists()


def test_refit_reproduces_annotated_images(ranked_run, tmp_path):
    images = Dataset.open(ranked_run.directory / "generators" / "pggan" / "synthetic")
    refitted = RefitSpec.from_dataset(images).refit(Dataset.open(ranked_run.directory / "data"), tmp_path)
    assert refitted.compute_digest() == images.compute_digest()


def test_run_resumes_without_generator_names(ranked_run):
    assert endosynth.run(ranked_run.data, ranked_run.directory) == ranked_run.ranking


def test_run_rejects_other_generators_on_resume(ranked_run):
    with pytest.raises(endosynth.InputError, match="saved: pggan, pseudosynthetic"):
        endosynth.run(ranked_run.data, ranked_run.directory, generator="dcgan")


def test_moved_transform_model_requires_data_option(ranked_run, tmp_path):
    model = shutil.copytree(ranked_run.directory / "generators" / "pseudosynthetic" / "model", tmp_path / "moved")
    with pytest.raises(endosynth.InputError, match="--data"):
        endosynth.generate(model, 2, tmp_path / "out")
    assert (
        endosynth.generate(model, 2, tmp_path / "out", data=ranked_run.directory / "data").origin == "pseudosynthetic"
    )


@pytest.mark.parametrize(
    ("generators", "plan", "message"),
    [
        ("cascade,polyp-ddpm", "", "polyp-ddpm needs masks"),
        ("cascade,dcgan", 'images = {mix = "ulcer=1"}', "'ulcer'"),
        ("dcgan", 'images = {mode = "edited"}', "cannot inpaint"),
        ("cascade,cyclegan", 'generator = {name = "cyclegan", column = "centre"}', "centre"),
        ("cascade:paper", "", "no preset 'paper'"),
    ],
)
def test_run_rejects_incompatible_generator_before_training(few_frames, tmp_path, generators, plan, message):
    without_masks = replace(few_frames, info=few_frames.info.model_copy(update={"mask_classes": ()}))
    data = without_masks.copy_to(tmp_path / "data").root
    (tmp_path / "plan.toml").write_text(plan)
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.run(data, tmp_path / "run", generator=generators, config=tmp_path / "plan.toml")
    assert not list((tmp_path / "run").rglob("model"))
