"""Answers collected elsewhere. Every reader here is simulated, or rebuilt from a paper's counts."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from endosynth import InputError
from endosynth.readers import analyze
from endosynth.readers.analysis.answer_file import read_answer_file
from endosynth.readers.design import CLASSES
from endosynth.report.reader_pages import render_shareable_page
from endosynth.report.text.readers import describe_reader_study

COLONOSCOPY_CONFUSION = {
    "residents": [[105, 21, 18], [31, 78, 35], [30, 28, 86]],
    "seniors": [[76, 21, 15], [30, 54, 28], [19, 22, 71]],
}


def expand_confusion_matrix(counts, classes, group="", images=8):
    for truth, row in zip(classes, counts, strict=True):
        for number, answer in enumerate(np.repeat(classes, row)):
            reader, image = divmod(number, images)
            yield {
                "reader": f"{group}{reader}",
                "image": f"{truth}{image}",
                "truth": truth,
                "answer": answer,
                "group": group,
            }


def simulate_answers(reader_count, per_class, called_real, seed=0):
    """`called_real` gives the probability for "real", and for each generator."""
    rng = np.random.default_rng(seed)
    return [
        {
            "reader": reader,
            "image": f"{source}{image}",
            "truth": source if source in CLASSES else "synthetic",
            "generator": "" if source in CLASSES else source,
            "answer": "real" if rng.random() < probability else "synthetic",
        }
        for reader in range(reader_count)
        for source, probability in called_real.items()
        for image in range(per_class)
    ]


@pytest.fixture(scope="module")
def write_answers(tmp_path_factory):
    def write_table(rows):
        path = tmp_path_factory.mktemp("answers") / "answers.csv"
        path.write_text(rows if isinstance(rows, str) else pd.DataFrame(rows).to_csv(index=False), encoding="utf-8")
        return path

    return write_table


def to_percent(estimate):
    return round(100 * estimate["value"], 1)


@pytest.mark.slow
def test_analyze_reproduces_colonoscopy_paper_without_torch(write_answers):
    path = write_answers(
        [
            row
            for group, counts in COLONOSCOPY_CONFUSION.items()
            for row in expand_confusion_matrix(counts, CLASSES, group)
        ]
    )
    command = [sys.executable, "-X", "importtime", "-m", "endosynth", "readers", "analyze", path, "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.split()[-1] for line in process.stderr.splitlines()}
    result = json.loads(process.stdout)
    assert {key: round(100 * value, 1) for key, value in result["accuracy"].items()} == {
        "value": 61.2,
        "low": 57.7,
        "high": 64.6,
    }
    assert set(result["fleiss_kappa"]) == {"value", "low", "high"}
    chi_square_tests = {test["compares"]: test for test in result["tests"] if test["method"] == "chi-square"}
    assert [round(chi_square_tests["accuracy between groups"][key], 2) for key in ("statistic", "p")] == [0.38, 0.54]
    per_class = [chi_square_tests[f"answers to {truth} images between groups"]["statistic"] for truth in CLASSES]
    assert np.round(per_class, 2).tolist() == [0.93, 1.18, 0.63]
    assert [to_percent(row["sensitivity"]) for row in result["per_class"]] == [70.7, 51.6, 61.3]
    assert [to_percent(row["precision"]) for row in result["per_class"]] == [62.2, 58.9, 62.1]
    assert (to_percent(result["sensitivity"]), to_percent(result["specificity"])) == (70.7, 78.5)
    assert {row["name"]: row["confusion"] for row in result["by_group"]} == COLONOSCOPY_CONFUSION
    assert result["real_or_not"] == [[181, 75], [110, 402]]


def test_analyze_reproduces_laparoscopy_paper(write_answers):
    result = analyze(
        write_answers(list(expand_confusion_matrix([[341, 354], [492, 253]], ["real", "synthetic"], images=30)))
    ).shareable()
    assert (to_percent(result["sensitivity"]), to_percent(result["false_positive_rate"])) == (49.1, 66.0)


@pytest.mark.parametrize(
    ("reader_count", "per_class", "called_real", "verdict", "status"),
    [
        (20, 50, {"real": 0.8, "synthetic": 0.8}, "indistinguishable", "good"),
        (3, 4, {"real": 0.5, "synthetic": 0.5}, "inconclusive", "unsure"),  # neither different nor equivalent
        (1, 500, {"real": 0.5, "synthetic": 0.5}, "inconclusive", "unsure"),
        (8, 30, {"real": 0.8, "synthetic": 0.3}, "distinguishable", "bad"),
        (8, 30, {"real": 0.3, "synthetic": 0.8}, "distinguishable", "bad"),
        (30, 100, {"real": 0.55, "synthetic": 0.47}, "barely distinguishable", "good"),
        (20, 50, {"real": 0.5, "caught": 0.1, "too real": 0.9}, "indistinguishable", "unsure"),
        (5, 50, {"real": 1, "synthetic": 1}, "inconclusive", "unsure"),
        (5, 50, {"real": 1, "synthetic": 0}, "distinguishable", "bad"),
    ],
)
def test_analyze_decides_verdict(write_answers, reader_count, per_class, called_real, verdict, status):
    results = analyze(write_answers(simulate_answers(reader_count, per_class, called_real)))
    assert (results.headline.verdict, describe_reader_study(results.shareable()).status) == (verdict, status)


def test_primary_endpoint_excludes_pseudosynthetic_images(write_answers):
    results = analyze(write_answers(simulate_answers(4, 10, {"real": 1, "pseudosynthetic": 1, "synthetic": 0})))
    assert (results.headline.balanced_accuracy.value, results.specificity.value) == (1, 0.5)


def test_primary_endpoint_clusters_on_patients(write_answers):
    rows = pd.DataFrame(simulate_answers(6, 40, {"real": 1, "synthetic": 0.5}))
    rows["patient"] = rows["image"].str[-1].where(rows["truth"] == "real", "")
    rows.loc[rows["patient"].isin(list("01234")), "answer"] = "synthetic"
    clustered, unclustered = (
        analyze(write_answers(table)).headline.balanced_accuracy for table in (rows, rows.drop(columns="patient"))
    )
    assert clustered.high - clustered.low > 1.4 * (unclustered.high - unclustered.low)


@pytest.fixture(scope="module")
def two_generator_results(write_answers, tmp_path_factory):
    """The results and the output directory of a study in which readers detect every GAN image, and no other."""
    rows = pd.DataFrame(simulate_answers(12, 4, {"real": 0.7, "gan": 0, "diffusion": 1}))
    rows["site"] = np.where(rows["image"].str[-1] < "2", "antrum", "pylorus")
    rows["note"] = np.where((rows["image"] == "gan1") & (rows["reader"] == 3), "<b>waxy</b>", "")
    output_directory = tmp_path_factory.mktemp("results")
    return analyze(write_answers(rows), output_directory), output_directory


def test_analyze_compares_generators(two_generator_results):
    results, _ = two_generator_results
    assert {row.name: row.correct for row in results.by_generator} == {"diffusion": 0, "gan": 48}
    assert next(test.p for test in results.tests if test.method == "Wilcoxon") < 0.001


def test_analyze_scores_each_site(two_generator_results):
    results, _ = two_generator_results
    assert [(row.name, row.answers) for row in results.by_site] == [("antrum", 72), ("pylorus", 72)]


def test_analyze_lists_detected_images_with_notes(two_generator_results):
    results, _ = two_generator_results
    expected = {"gan0": [], "gan1": ["<b>waxy</b>"], "gan2": [], "gan3": []}
    assert {row.image: row.notes for row in results.caught} == expected


def test_notes_appear_only_in_private_page(two_generator_results):
    _, output_directory = two_generator_results
    assert "&lt;b&gt;waxy" in (output_directory / "private.html").read_text()
    assert not re.search("waxy|gan1", (output_directory / "report.html").read_text())


@pytest.mark.parametrize(
    ("reader_count", "synthetic_called_real", "caveat"), [(1, 0, "one reader"), (6, 1, "Every answer is “real”")]
)
def test_analyze_explains_undefined_agreement(write_answers, reader_count, synthetic_called_real, caveat):
    results = analyze(
        write_answers(simulate_answers(reader_count, 10, {"real": 1, "synthetic": synthetic_called_real}))
    )
    assert (results.fleiss_kappa, results.icc) == (None, {})
    assert caveat in results.caveats[0]


def test_perfect_agreement_has_nonzero_interval(write_answers):
    results = analyze(write_answers(simulate_answers(6, 10, {"real": 1, "synthetic": 0})))
    assert results.fleiss_kappa.low < results.fleiss_kappa.value == results.icc["2,1"].value == 1


@pytest.fixture(scope="module")
def rated_answers():
    """Answers whose confidence and texture rating follow a latent score that is higher for real images."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(simulate_answers(8, 20, {"real": 1, "synthetic": 0}))
    scores = rng.normal(np.where(rows["truth"] == "real", 0.6, -0.6))
    return rows.assign(
        answer=np.where(scores > 0, "real", "synthetic"),
        confidence=np.minimum(1 + (2 * abs(scores)).astype(int), 5),
        rating_texture=np.round(3 + scores).clip(1, 5),
        rating_color=rng.integers(1, 6, len(rows)),
        seconds=np.where(rows["truth"] == "real", 4, 6),
    )


@pytest.fixture(scope="module")
def rated_results(write_answers, rated_answers):
    return analyze(write_answers(rated_answers))


def test_roc_curve_matches_scikit_learn(rated_answers, rated_results):
    is_real = rated_answers["truth"] == "real"
    scores = rated_answers["confidence"].where(rated_answers["answer"] == "real", -rated_answers["confidence"])
    false_positive_rates, sensitivities, _ = roc_curve(is_real, scores, drop_intermediate=False)
    assert rated_results.roc.false_positive_rates == pytest.approx(false_positive_rates)
    assert rated_results.roc.sensitivities == pytest.approx(sensitivities)
    assert rated_results.roc.auc.value == pytest.approx(roc_auc_score(is_real, scores))


def test_accuracy_by_confidence_matches_group_means(rated_answers, rated_results):
    expected = (rated_answers["truth"] == rated_answers["answer"]).groupby(rated_answers["confidence"]).mean()
    actual = {level.confidence: level.accuracy.value for level in rated_results.by_confidence}
    assert actual == pytest.approx(expected.to_dict())


def test_rating_test_detects_only_true_difference(rated_results):
    assert {test.name: test.p_holm < 0.05 for test in rated_results.rating_tests} == {"texture": True, "color": False}


def test_rating_test_clusters_on_images(write_answers):
    rows = pd.DataFrame(simulate_answers(20, 3, {"real": 1, "synthetic": 0}))
    rows["rating_texture"] = np.where(rows["image"] == "real0", 5, 3)  # every reader prefers the same single image
    (test,) = analyze(write_answers(rows)).rating_tests
    assert test.difference.value == pytest.approx(2 / 3)
    assert test.p > 0.2


def test_reading_time_is_summarized_by_class(rated_results):
    medians = {times.name: times.median for times in rated_results.reading_times}
    assert (medians["all images"], medians["real images"], medians["synthetic images"]) == (5, 4, 6)


@pytest.mark.slow
def test_analyze_exports_roc_figure_and_tables(write_answers, rated_answers, tmp_path):
    analyze(write_answers(rated_answers), tmp_path)
    for name in ("figures/reader-roc-curve.pdf", "tables/accuracy-by-confidence.csv"):
        assert (tmp_path / name).is_file()


@pytest.mark.slow
def test_shareable_page_shows_confidence_ratings_and_time(rated_results):
    page = render_shareable_page(rated_results.shareable())
    for expected in ("Accuracy by confidence", "ROC curve", "Tests of the ratings", "Reading time"):
        assert expected in page


def test_shareable_page_renders_results_without_newer_keys(rated_results):
    newer_keys = {"rating_tests", "by_confidence", "roc", "reading_times", "methods"}
    results = {key: value for key, value in rated_results.shareable().items() if key not in newer_keys}
    assert "Confidence and ratings" in render_shareable_page(results)


def test_icc_excludes_incomplete_reader(write_answers):
    results = analyze(write_answers(simulate_answers(6, 10, {"real": 0.9, "synthetic": 0.2})[:-17]))
    assert (results.readers, results.icc_readers, results.icc_images) == (6, 5, 20)


@given(st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 7)), st.sampled_from(CLASSES), min_size=1))
@settings(max_examples=12)
@pytest.mark.slow
def test_analyze_returns_finite_results_for_any_answers(write_answers, answers):
    rows = [
        {
            "reader": reader,
            "image": image,
            "truth": CLASSES[image % 3],
            "answer": answer,
            "group": reader % 2,
            "site": image // 4,
            "generator": image % 2,
            "confidence": 1 + (reader + image) % 5,
            "rating_texture": 1 + reader * image % 5,
        }
        for (reader, image), answer in answers.items()
    ]
    results = analyze(write_answers(rows))
    json.dumps(results.model_dump(), allow_nan=False)
    assert results.correct == sum(row["truth"] == row["answer"] for row in rows)
    assert f"All {len(rows)} answers" in render_shareable_page(results.shareable())


def test_analyze_reads_spreadsheet_formatting(write_answers):
    text = "\ufeffOur study;;;\r\n\r\nReader;IMAGE; Truth ;Answer\r\nA;1;Real;REAL\r\n;;;\r\nA;2;fake; real\r\nA;3;Pseudo-synthetic;augmented\r\nA;4;real;\r\n"  # noqa: E501
    results = analyze(write_answers(text))
    assert results.confusion == [[1, 0, 0], [0, 1, 0], [1, 0, 0]]
    assert results.caveats[-1] == "Rows excluded because they have no answer: 1."


@pytest.mark.parametrize("missing_marker", ["NA", "n/a", "#N/A", "NaN", "NULL", "-"])
def test_answer_file_treats_missing_value_markers_as_empty(write_answers, missing_marker):
    rows = "NA,1,real,real,None,~,~,~,~,~,4\nNA,2,fake,fake,~,~,~,~,~,~,~\nNA,3,fake,~,~,~,~,~,~,~,~\n"
    header = "reader,image,truth,answer,group,generator,site,patient,note,left_out,confidence\n"
    actual, expected = (
        read_answer_file(write_answers(header + rows.replace("~", marker))) for marker in (missing_marker, "")
    )
    assert actual.to_dict("list") == expected.to_dict("list")
    assert (set(actual["reader"]), set(actual["group"])) == ({"NA"}, {"None"})


def test_answer_file_unifies_ids_and_headings(write_answers):
    rows = ["A,017,real,real,P1,2,x", "B,17,real,real,,3,", "C,17.0,real,real,p1,4,"]
    rows += ["A,1-12,fake,real,,,", "A,11-2,fake,real,,,"]
    table = read_answer_file(
        write_answers("\n".join(["reader,image,truth,answer,patient,Rating: Texture,Notes", *rows]))
    )
    assert table["image"].tolist() == ["017", "017", "017", "1-12", "11-2"]
    assert table["patient"].tolist() == ["P1", "P1", "P1", "", ""]
    assert (table["rating_texture"].tolist()[:3], table["note"].iat[0]) == (["2", "3", "4"], "x")


def test_answer_file_normalizes_unicode_and_unescapes_formulas(write_answers):
    rows = "A,1,real,real,s\u00e9nior,'- waxy\nB,1,real,real,se\u0301nior,\n"
    table = read_answer_file(write_answers("reader,image,truth,answer,group,note\n" + rows))
    assert (set(table["group"]), table["note"].iat[0]) == ({"s\u00e9nior"}, "- waxy")


def test_answer_file_reads_multiline_note(write_answers):
    table = read_answer_file(
        write_answers('reader,image,truth,answer,note\nA,1,fake,real,"real?\nno, fake, waxy, flat"\n')
    )
    assert table["note"].tolist() == ["real?\nno, fake, waxy, flat"]


def test_analyze_applies_left_out_column_without_repeating_its_text(write_answers):
    rows = pd.DataFrame(simulate_answers(4, 3, {"real": 0.8, "synthetic": 0.3}))
    rows["left_out"] = rows["reader"].map({0: "FALSE", 1: "no", 2: "0", 3: "Dr Example saw the key"})
    rows.loc[0, "left_out"] = "TRUE"
    results = analyze(write_answers(rows))
    assert (results.answers, results.left_out) == (17, {"marked in the file": 1})
    assert "Individual answers excluded by the left_out column: 1." in results.caveats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "expected_groups"),
    [("aab", ""), ("aaabbc", "a"), ("aabc", "a"), ("aaabb-", "a"), ("aabb", "ab")],  # "-" is a reader without a group
)
def test_shareable_results_do_not_determine_one_readers_score(write_answers, groups, expected_groups):
    rows = pd.DataFrame(simulate_answers(len(groups), 5, {"real": 0.8, "synthetic": 0.3}))
    rows["group"] = [groups[reader] for reader in rows["reader"]]
    shareable = analyze(write_answers(rows)).shareable()
    assert "".join(group["name"] for group in shareable["by_group"]) == expected_groups
    assert bool(shareable["tests"]) == (groups == "aabb")


def test_constant_readers_do_not_show_equivalence(write_answers):
    rows = pd.DataFrame(simulate_answers(10, 50, {"real": 1, "synthetic": 1}))
    rows.loc[rows["reader"] < 5, "answer"] = "synthetic"
    results = analyze(write_answers(rows))
    assert (results.headline.verdict, results.headline.p_equivalent) == ("inconclusive", None)
    assert "called every image real, or none: 10" in results.caveats[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reader,image,answer\nA,1,real\n", "truth"),
        ("reader,image,truth,answer\n", "no answers"),
        ("reader,image,truth,answer\nA,1,1,0\n", "truth is '1'.*real, pseudosynthetic or synthetic"),
        ("reader,image,truth,answer\nA,1,?,real\n", "no truth in line 2"),
        ("reader,image,truth,answer\nA,1,*,real\n", r"truth is '\*'"),
        ("reader,image,truth,answer\nA,1,real,✓\n", "answer is '✓'"),
        ('reader,image,truth,answer,note\nA,1,real,real,"waxy\nA,2,fake,real,\nA,3,fake,fake,\n', "quotation mark"),
        ("reader,image,truth,answer\nA,1.2E+11,real,real\n", "image in line 2 is in scientific notation"),
        ("reader,image,truth,answer\n,1,real,real\n", "no reader"),
        ("reader,image,truth,answer\nA,1,real,real\nA,1,real,real\n", "'A' answers image '1' more than once"),
        ("reader,image,truth,answer\nA,1,real,real\nB,1,synthetic,real\n", "image '1' has more than one truth"),
        ("reader,image,truth,answer,group\nA,1,real,real,x\nA,2,real,real,y\n", "'A' has more than one group"),
    ],
)
def test_analyze_rejects_invalid_table(write_answers, text, message):
    with pytest.raises(InputError, match=f"answers.csv.*{message}"):
        analyze(write_answers(text))
