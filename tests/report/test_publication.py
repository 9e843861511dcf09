import csv
import io
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import escape

import endosynth
from endosynth.generators.registry import GENERATOR_SPECS
from endosynth.report.charts import style
from endosynth.report.charts.generators import plot_training_curves
from endosynth.report.publication.page_parser import parse_page
from endosynth.report.publication.references import format_references, list_citation_keys, read_bibliography
from endosynth.report.publication.tables import format_csv, format_latex
from endosynth.report.publication.writer import write_report

PAGE = """
<h2>Do they <b>help</b>?</h2>
<table>
<tr><th>Arm</th><th>Dice, %</th><th>Frames</th></tr>
<tr><td>=real &amp; 50%_{x}</td><td>−1.5 <small>−3.0 to +0.2</small></td><td>1,200 <small>60%</small></td></tr>
<tr><td>[baseline]</td><td>–</td></tr>
</table>
<table data-title="Do they help?"><tr><th>Other</th></tr></table>
"""
HISTORIES = {"scene": {"losses": {"loss": [(1, 2), (2, 1)]}, "scores": [], "chosen_step": 2}}


def test_csv_splits_estimates_into_plain_numbers():
    assert list(csv.reader(io.StringIO(format_csv(parse_page(PAGE).tables[0])))) == [
        ["Arm", "Dice, %", "Dice, % (95% CI low)", "Dice, % (95% CI high)", "Frames", "Frames (detail)"],
        ["'=real & 50%_{x}", "-1.5", "-3.0", "0.2", "1200", "60"],
        ["[baseline]", "", "", "", "", ""],
    ]


def test_latex_escapes_text_and_keeps_intervals():
    latex = format_latex(parse_page(PAGE).tables[0], "arms")
    assert r"=real \& 50\%\_\{x\} & $-$1.5 ($-$3.0 to +0.2) & 1,200 (60\%) \\" in latex
    assert r"\begin{tabular}{lrr}" in latex
    assert "\n{[}baseline]" in latex


@given(st.text("ab\\{}$&%#_^~[]*<>", min_size=1))
def test_latex_row_has_no_active_character_from_text(text):
    table = parse_page(f"<table><tr><th>Site</th></tr><tr><td>{escape(text)}</td></tr></table>").tables[0]
    row = format_latex(table, "sites").split("\\midrule\n")[1].split(" \\\\\n")[0]
    commands = [r"\textbackslash{}", r"\textasciitilde{}", r"\textasciicircum{}", "$<$", "$>$", "{[}", "{*}"]
    for escaped in [*commands, *(f"\\{character}" for character in "&%$#_{}")]:
        row = row.replace(escaped, "")
    assert set(row) <= set("ab]")


def test_write_report_gives_equal_titles_distinct_files(tmp_path):
    write_report(tmp_path, lambda: PAGE)
    assert sorted(path.name for path in (tmp_path / "tables").glob("*.csv")) == [
        "do-they-help.csv",
        "do-they-help_2.csv",
    ]


@pytest.mark.slow
def test_write_report_exports_charts_with_real_text(tmp_path, monkeypatch):
    monkeypatch.delitem(style._STYLE, "pdf.use14corefonts")  # set by conftest.py
    write_report(tmp_path, lambda: f'<h2>Training</h2><img src="{plot_training_curves(HISTORIES)}">')
    assert ">Scene: training loss</text>" in (tmp_path / "figures/training.svg").read_text()
    assert b"/FontFile2" in (tmp_path / "figures/training.pdf").read_bytes()  # an embedded TrueType font


def test_references_contain_only_cited_works():
    references = format_references("KID (Bińkowski et al., 2018), EDM (Karras et al., 2022 and 2024), (Unknown, 2020)")
    keys = [line.split("{")[1] for line in references.splitlines() if line.startswith("@")]
    assert keys == ["binkowski2018,", "karras2022,", "karras2024,"]


def test_bibliography_covers_methods_and_generators():
    templates = (Path(endosynth.__file__).parent / "report/templates").glob("methods_*.html")
    texts = [path.read_text() for path in templates] + [spec.description for spec in GENERATOR_SPECS.values()]
    keys = set(list_citation_keys(" ".join(texts)))
    assert len(keys) > 15
    assert keys <= read_bibliography().keys()


def test_run_exports_every_figure_in_both_formats(finished_run):
    stems = {suffix: {path.stem for path in finished_run.glob(f"figures/*.{suffix}")} for suffix in ("svg", "pdf")}
    assert stems["svg"] == stems["pdf"] >= {"feature-space", "generator-training"}
    assert "oquab2023" in (finished_run / "references.bib").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_tables_compile(finished_run, tmp_path):
    write_report(tmp_path, lambda: PAGE)
    paths = [*tmp_path.glob("tables/*.tex"), *finished_run.glob("**/tables/*.tex")]
    body = "\\clearpage\n".join(path.read_text() for path in paths)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, check=True)
    assert len(paths) > 5
