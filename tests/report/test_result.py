"""What a notebook displays of results and progress, and therefore stores in its file."""

import html
import logging
import re
import shutil
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_type_hints

import pytest

import endosynth
from endosynth import progress
from endosynth.annotation.annotate import Annotation
from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.io.records import read_record
from endosynth.report.result import Result
from endosynth.study.comparison_stage import ComparisonReport
from endosynth.study.ranking import Ranking

JPEG_URI = "data:image/jpeg"
COMMAND_NAMES = [
    *(
        name
        for name in endosynth.__all__
        if name.islower() and not name.startswith(("register_", "load_", "generators", "readers"))
    ),
    "readers.create",
    "readers.analyze",
]

logger = logging.getLogger("endosynth.tests")


def get_notebook_output(result):
    """Return both representations that IPython stores in a notebook."""
    texts = []
    result._repr_pretty_(SimpleNamespace(text=texts.append), False)
    return result._repr_html_() + "".join(texts)


def get_private_output(result):
    return html.unescape(result.private()._repr_html_())


def find_jpeg_uris(page):
    return set(re.findall(rf'{JPEG_URI}[^"&]+', page))


def assert_images_are_private(result, directory):
    output = get_notebook_output(result)
    assert JPEG_URI not in output
    assert ".private()" in output
    assert str(directory) not in output
    assert JPEG_URI in get_private_output(result)


def log_and_track():
    logger.info("[red]<b>Okafor")
    return list(progress.track(range(3), "Counting"))


@pytest.fixture(scope="module")
def study_result(phantom, finished_run, tmp_path_factory):
    """The result of a run whose output directory is named after a person."""
    return endosynth.run(phantom.root, shutil.copytree(finished_run, tmp_path_factory.mktemp("run") / "Jane Okafor"))


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_command_returns_result_with_summary(name):
    function = attrgetter(name)(endosynth)
    return_type = get_type_hints(function)["return"]
    for result_type in get_args(return_type) or [return_type]:
        assert issubclass(result_type, Result)
        assert result_type.__str__ is not Result.__str__
    assert function.__wrapped__
    assert name.partition(".")[0] in dir(endosynth)


def test_generator_list_displays_one_row_per_generator():
    result = endosynth.generators()
    assert result._repr_html_().count("<tr>") == 1 + len(result.generators)


def test_study_result_displays_shareable_report(study_result, finished_run, phantom):
    output = get_notebook_output(study_result)
    assert all(text in output for text in ("Do they help?", "<table", "data:image/svg+xml"))
    assert find_jpeg_uris(output) == find_jpeg_uris((finished_run / "report.html").read_text())
    assert not any(text in output for text in ("Jane Okafor", *phantom.info.classes, "<body", "<html"))


def test_study_result_displays_real_frames_only_in_private_view(study_result, finished_run):
    private = get_private_output(study_result)
    assert private.startswith("<iframe sandbox ")
    assert find_jpeg_uris(private) == find_jpeg_uris((finished_run / "private.html").read_text())
    assert find_jpeg_uris(private) - find_jpeg_uris(get_notebook_output(study_result))


def test_results_display_without_output_directory(study_result, finished_run):
    comparison = read_record(finished_run / "comparison/results.json", ComparisonReport)
    ranking = Ranking(
        ranked_by="kid",
        best="cascade",
        verdict=study_result.verdict,
        arms=study_result.arms,
        validation={},
        data=study_result.data,
        generators={"cascade": study_result},
    )
    assert "Copies and labels" in get_notebook_output(study_result.audit)
    assert "Real, strong augmentation" in get_notebook_output(comparison)
    assert "<td>1. cascade" in get_notebook_output(ranking)


def test_study_result_displays_after_directory_is_deleted(study_result, tmp_path):
    output = get_notebook_output(study_result.model_copy().set_output_directory(tmp_path / "deleted"))
    assert "Do they help?" in output
    assert not find_jpeg_uris(output)


@pytest.mark.slow
def test_prepare_result_hides_class_and_file_names(phantom, tmp_path):
    source = tmp_path / "source"
    for index, row in enumerate(phantom.table.drop_duplicates("group").head(8).itertuples()):
        for subdirectory, file_name in (("images", row.file_name), ("masks", row.mask_file_name)):
            (source / subdirectory).mkdir(parents=True, exist_ok=True)
            shutil.copy(phantom.root / file_name, source / subdirectory / f"Okafor{index}.png")
    (source / "classes.txt").write_text("background\n<i>Smith\n")
    lines = [f"images/Okafor{index}.png,Okafor{index},<b>Jones{index % 2}" for index in range(8)]
    (source / "list.csv").write_text("\n".join(["file,patient,label", *lines]))

    result = endosynth.prepare(source, tmp_path / "Okafor")
    assert result.mask_classes[1] == "<i>Smith"
    assert "Mask class 1" in get_notebook_output(result)
    for page in (get_notebook_output(result), (result.path / "report.html").read_text()):
        assert not any(text in page for text in ("Okafor", "Smith", "Jones", JPEG_URI))
    assert all(text in get_private_output(result) for text in ("&lt;i&gt;Smith", "&lt;b&gt;Jones", JPEG_URI))


@pytest.mark.slow
def test_generate_result_displays_starter_images(tmp_path):
    assert len(find_jpeg_uris(get_notebook_output(endosynth.generate(n=1, out=tmp_path)))) == 1


@pytest.mark.slow
def test_export_result_displays_images_and_verify_hides_file_names(phantom, unseen_phantom, write_dataset, tmp_path):
    real = phantom.select(phantom.table[::2].groupby("split").head(5).index).copy_to(tmp_path / "real")
    samples = [(unseen_phantom.read_image(index), None, {}) for index in range(3)]
    images = write_dataset(tmp_path / "images", phantom, samples, masks=False)
    trained_on = tuple(real.split("train").get_fingerprints())
    Dataset.create(images.root, DatasetInfo(trained_on=trained_on, made_by={"generator": "gan"}), images.table)
    exported = endosynth.export(images.root, tmp_path / "export", real=real.root)
    assert find_jpeg_uris(get_notebook_output(exported))
    path = shutil.copy(exported.path / "images/000000.png", tmp_path / "Okafor.png")
    assert "Okafor" not in get_notebook_output(endosynth.verify(path))


def test_generate_result_hides_unaudited_images(finished_run, tmp_path):
    result = endosynth.generate(finished_run, 2, tmp_path)
    assert_images_are_private(result, tmp_path)
    assert "&lt;colon&gt;" in result._repr_html_()


def test_train_result_hides_previews(finished_run, tmp_path):
    model_directory = shutil.copytree(finished_run / "model", tmp_path / "model")
    result = endosynth.train(finished_run / "data", model_directory, config=finished_run / "study.toml")
    assert_images_are_private(result, tmp_path)


def test_predict_result_hides_previews(phantom, finished_run, tmp_path):
    result = endosynth.predict(finished_run, phantom.root / phantom.table["file_name"][0], tmp_path)
    assert_images_are_private(result, tmp_path)


def test_reader_study_result_hides_images(finished_run, tmp_path):
    assert_images_are_private(endosynth.readers.create(finished_run, tmp_path / "readers", per_class=2), tmp_path)


def test_annotate_result_hides_images(phantom):
    counts = dict.fromkeys(("model_labelled", "model_labelled_in_test", "given", "from_label", "missing"), 0)
    result = Annotation(path=Path("Okafor"), images=1, mask_classes=(), by_method={}, **counts)
    assert_images_are_private(result.set_output_directory(phantom.root), phantom.root)


@pytest.mark.slow
def test_reader_analysis_hides_readers_and_notes(tmp_path):
    rows = [
        f"Okafor{reader},{image},{truth},{truth},<b>waxy"
        for reader in "AB"
        for image, truth in enumerate(["real", "fake"] * 2)
    ]
    (tmp_path / "answers.csv").write_text("\n".join(["reader,image,truth,answer,note", *rows]))
    result = endosynth.readers.analyze(tmp_path / "answers.csv")
    output = get_notebook_output(result)
    assert "All 8 answers" in output
    assert not any(text in output for text in ("Okafor", "waxy"))
    assert "&lt;b&gt;waxy" in get_private_output(result)


def test_notebook_listener_clears_messages_and_progress_bars(monkeypatch, capsys):
    outputs = []

    def record_output(content, raw=False):
        outputs.append(content)

    handle = SimpleNamespace(display=record_output, update=record_output)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(DisplayHandle=lambda: handle))
    monkeypatch.setattr(progress, "_REFRESHES_PER_SECOND", float("inf"))
    with pytest.raises(endosynth.InputError), progress.listening(progress.Notebook()), progress.default_listener():
        assert log_and_track() == [0, 1, 2]
        live_output = outputs[-1]._repr_mimebundle_((), ())["text/html"]
        raise endosynth.InputError
    assert "[red]&lt;b&gt;Okafor" in live_output
    assert "Counting" in live_output
    assert outputs[-1] == {"text/plain": ""}
    assert not capsys.readouterr().err


def test_default_listener_prints_messages_verbatim(capsys):
    with progress.default_listener():
        log_and_track()
    assert capsys.readouterr() == ("", "[red]<b>Okafor\n")


def test_base_listener_prints_nothing(capsys):
    with progress.listening(progress.Listener()), progress.default_listener():
        log_and_track()
    assert capsys.readouterr() == ("", "")
