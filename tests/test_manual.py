"""Checks of the manual against the code. The three workflows are run; other examples are parsed or bound."""

import ast
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir, contextmanager
from functools import cache, partial, reduce
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_type_hints

import av
import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tiny_plans import write_tiny_plan
from typer.main import get_command
from typer.testing import CliRunner

import endosynth
from endosynth.auditing import encoders
from endosynth.cli import build_app
from endosynth.downstream.models import registry as architecture_registry
from endosynth.generators.listing import list_generators
from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.registry import read_sources, unregister_layout
from endosynth.readers.design import EXPERIENCE_LEVELS, ROLES
from endosynth.study.planning.overrides import load_overrides

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("src/endosynth/starter/*/README.md"))]
EXAMPLE_PLANS = sorted(ROOT.glob("examples/*/study.toml"))
CODE_FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

MANUAL_0_1_0 = tomllib.loads((ROOT / "tests/stored/manual_0_1_0.toml").read_text())
# What that manual showed and no longer works. The changelog has an upgrade step for each.
REMOVED_MODULES = ("endosynth.data.sources.item", "endosynth.data.sources.tree")

VIDEO_WORKFLOW = "From videos to a shareable dataset"
OTHER_TOOL_WORKFLOW = "Evaluating another tool's images"
READER_WORKFLOW = "From a finished run to a reader study"

# The plan fine-tunes the starter, because no image from one step of training from scratch would pass the audit.
WORKFLOW_PLAN = {
    "generator": {
        "start_from": "starter",
        "size": 96,
        "scene": {"steps": 1, "sampling_steps": 4},
        "renderer": {"steps": 1},
    },
    "images": {"count": 8},
}


def parametrize_pages(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda path: path.relative_to(ROOT).as_posix())


def read_manual():
    return "\n".join(page.read_text() for page in PAGES)


def read_section(page_name, heading):
    text = (ROOT / "docs" / page_name).read_text()
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def find_code_blocks(text, *languages):
    return [code for language, code in CODE_FENCE.findall(text) if language in languages]


def find_commands(code):
    """Return the arguments of each `endosynth` line, including those in a comment or after `accelerate launch`."""
    joined_code = re.sub(r"\\\n#?", "", code)
    lines = re.findall(r"^(?:#? *|accelerate .* -m )endosynth (.*)", joined_code, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def find_page_commands(text):
    indented_lines = re.findall(r"^    .*", text, re.MULTILINE)
    return find_commands("\n".join([*find_code_blocks(text, "bash", "sh"), *indented_lines]))


def find_python_nodes(text):
    inline_calls = re.findall(r"`(endosynth\.[\w.]+\([^`]*\))`", text)
    for code in [*find_code_blocks(text, "python"), *inline_calls]:
        yield from ast.walk(ast.parse(code.replace(", ...)", ")")))


def read_function_table():
    """Return (calls, field names) for each row of the table in python.md. A call is (name, parameter names)."""
    table = (ROOT / "docs/python.md").read_text().partition("\n## ")[0]
    rows = []
    for call_cell, field_cell in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE):
        signatures = re.findall(r"`([\w.]+)\((.*?)\)`", call_cell)
        calls = [(name, re.findall(r"\w+", parameters)) for name, parameters in signatures]
        rows.append((calls, re.findall(r"`(\w+)`", field_cell)))
    return rows


@cache
def get_parsers():
    """Return each command's parser by the name of its function, such as "readers.serve"."""
    parsers = {name.replace("-", "_"): parser for name, parser in get_command(build_app()).commands.items()}
    reader_parsers = parsers.pop("readers").commands
    return parsers | {f"readers.{name}": parser for name, parser in reader_parsers.items()}


def split_command(words):
    """Return the command's parser and its arguments."""
    name_length = 2 if words[0] == "readers" else 1
    return get_parsers()[".".join(words[:name_length]).replace("-", "_")], words[name_length:]


def get_option_names(parser):
    return {name for parameter in parser.params for name in (*parameter.opts, *parameter.secondary_opts)}


def get_function(name):
    if name == "generators":  # a callable package, which has no signature
        return list_generators
    return reduce(getattr, name.split("."), endosynth)


def get_result_attributes(function_name):
    return_type = get_type_hints(get_function(function_name))["return"]
    attributes = set()
    for result_type in get_args(return_type) or [return_type]:
        attributes.update(getattr(result_type, "model_fields", ()), dir(result_type))
    return attributes


def fill_placeholder(word):
    """Convert a word of a synopsis, such as `[--seed`, `N]` or `a|b]...`, to a valid argument."""
    word = re.sub(r"[\[\]]|,?\.\.\.", "", word).partition("|")[0]
    return "2" if word in ("N", "K", "I") else word


def parse_command(words):
    parser, arguments = split_command([fill_placeholder(word) for word in words])
    parser.make_context(parser.name, arguments)


def bind_call(call):
    """Raise TypeError unless the arguments of `call`, an AST node, match its endosynth function's signature."""
    function = get_function(ast.unparse(call.func).removeprefix("endosynth."))
    keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
    signature = inspect.signature(function)
    signature.bind(*call.args, **keywords)
    assert set(keywords) <= set(signature.parameters), ast.unparse(call)


def validate_plan(plan, directory):
    path = directory / "study.toml"
    path.write_text(plan)
    load_overrides(path, allow_several=True)


def execute_code(code):
    namespace = {}
    exec(code, namespace)
    return namespace


@parametrize_pages(PAGES)
def test_page_commands_parse(page):
    for words in find_page_commands(page.read_text()):
        parse_command(words)


@parametrize_pages(EXAMPLE_PLANS)
def test_example_plan_commands_parse(page):
    commands = find_commands(page.read_text())
    assert commands
    for words in commands:
        parse_command(words)


@parametrize_pages(PAGES + EXAMPLE_PLANS)
def test_inline_commands_use_existing_options(page):
    for command in re.findall(r"`endosynth ([a-z][^`]*)`", page.read_text()):
        parser, arguments = split_command(command.split())
        assert {word for word in arguments if word.startswith("-")} <= get_option_names(parser), command


@parametrize_pages(PAGES)
def test_page_imports_resolve(page):
    for node in find_python_nodes(page.read_text()):
        if isinstance(node, ast.Import | ast.ImportFrom):
            execute_code(ast.unparse(node))


@parametrize_pages(PAGES)
def test_page_calls_match_signatures(page):
    for node in find_python_nodes(page.read_text()):
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("endosynth."):
            bind_call(node)


@parametrize_pages(PAGES)
def test_page_plans_are_valid(page, tmp_path):
    for plan in find_code_blocks(page.read_text(), "toml"):
        validate_plan(plan, tmp_path)


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_page_links_resolve(page):
    prose = CODE_FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


def test_manual_shows_every_command():
    shown_parsers = {split_command(words)[0] for words in find_page_commands(read_manual())}
    assert shown_parsers == set(get_parsers().values())


def test_manual_names_only_existing_options():
    known_options = {"--help", "--version"}.union(*map(get_option_names, get_parsers().values()))
    for script in [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("recipes/*.py")]:
        known_options.update(re.findall(r"--[a-z-]+", script.read_text()))
    code_spans = re.findall(r"`([^`]+)`", CODE_FENCE.sub("", read_manual()))
    named_options = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", " ".join(code_spans)))
    assert len(named_options) > 40
    assert not named_options - known_options


def test_manual_names_only_existing_files():
    paths = re.findall(r"\b(?:benchmarks|recipes|tests)/[\w/.-]+\.\w+", read_manual())
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_function_table_lists_every_command():
    assert {name for calls, _ in read_function_table() for name, _ in calls} == set(get_parsers())


def test_function_table_matches_signatures():
    for calls, _ in read_function_table():
        for name, parameters in calls:
            assert list(inspect.signature(get_function(name)).parameters)[: len(parameters)] == parameters


def test_function_table_lists_existing_result_fields():
    for calls, fields in read_function_table():
        attributes = set().union(*(get_result_attributes(name) for name, _ in calls))
        assert not set(fields) - attributes, calls


def test_command_defaults_equal_function_defaults():
    compared_count = 0
    for name, parser in get_parsers().items():
        parameters = inspect.signature(get_function(name)).parameters
        for option in parser.params:
            if option.name in parameters and option.default is not None and not option.required:
                assert str(option.default) == str(parameters[option.name].default), (name, option.name)
                compared_count += 1
    assert compared_count > 30


@pytest.mark.parametrize("command", MANUAL_0_1_0["commands"])
def test_0_1_0_command_parses(command):
    parse_command(shlex.split(command))


@pytest.mark.parametrize(("command", "options"), MANUAL_0_1_0["options"].items(), ids=MANUAL_0_1_0["options"])
def test_0_1_0_options_exist(command, options):
    parser, _ = split_command(command.split())
    assert not set(options.split()) - get_option_names(parser)


@pytest.mark.parametrize("call", MANUAL_0_1_0["calls"])
def test_0_1_0_call_matches_signature(call):
    bind_call(ast.parse(call, mode="eval").body)


@pytest.mark.parametrize("function_name", MANUAL_0_1_0["result_fields"])
def test_0_1_0_result_fields_exist(function_name):
    fields = set(MANUAL_0_1_0["result_fields"][function_name].split())
    assert not fields - get_result_attributes(function_name)


def test_0_1_0_imports_resolve():
    for statement in MANUAL_0_1_0["imports"]:
        if statement.split()[1] not in REMOVED_MODULES:
            execute_code(statement)


def test_0_1_0_plans_are_valid(tmp_path):
    for plan in MANUAL_0_1_0["plans"]:
        validate_plan(plan, tmp_path)


@pytest.mark.parametrize("name", REMOVED_MODULES)
def test_changelog_names_breaking_change(name):
    assert f"`{name}`" in (ROOT / "CHANGELOG.md").read_text()


def read_extension_example(heading):
    return find_code_blocks(read_section("extending.md", heading), "python")[0]


def test_generator_example_equals_tested_file():
    assert read_extension_example("Adding a generator") == (ROOT / "tests/generators/example_vae.py").read_text()


def test_layout_example_reads_groups_and_labels(tmp_path, request):
    example = execute_code(read_extension_example("Adding a layout"))
    request.addfinalizer(partial(unregister_layout, example["read_recorder_export"]))
    (tmp_path / "exam_0042").mkdir()
    for name in ("exam_0042/ulcer_007.jpg", "cover.jpg"):
        Image.new("RGB", (64, 64), "red").save(tmp_path / name)
    (source,) = read_sources(FileTree.scan(tmp_path))
    assert [(record.group, record.labels) for record in source.records] == [("0042", ("ulcer",))]


def test_architecture_example_outputs_mask_logits(monkeypatch):
    monkeypatch.setattr(architecture_registry, "_specs", dict(architecture_registry._specs))
    example = execute_code(read_extension_example("Adding an architecture"))
    network = example["build_tiny_cnn"](SimpleNamespace(output_count=2))
    assert "tiny-cnn" in architecture_registry.list_architectures()
    assert network(torch.zeros(1, 3, 64, 64)).shape == (1, 2, 64, 64)


def test_encoder_example_outputs_feature_vectors(monkeypatch):
    monkeypatch.setattr(encoders, "_FACTORIES", dict(encoders._FACTORIES))
    execute_code(read_extension_example("Adding an encoder"))
    encoder = encoders.create_encoder("mean-colors")
    white_image = np.full((32, 40, 3), 255, np.uint8)
    assert torch.equal(encoder.network(encoder.preprocess(white_image)[None]), torch.ones(1, 48))


def invoke_cli(arguments):
    result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_video(path, images):
    height, width = images[0].shape[:2]
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 1, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode(None))


def write_patient_videos(directory, phantom):
    """Write the manual's table, extended to 16 patients, and a two-frame video for each row."""
    directory.mkdir()
    header, *rows = find_code_blocks(read_section("recipes.md", VIDEO_WORKFLOW), "csv")[0].splitlines()
    labels = [row.split(",")[2] for row in rows]
    rows += [f"friday-{index}.mp4,H-80{index},{labels[index % 2]}" for index in range(14)]
    (directory / "patients.csv").write_text("\n".join([header, *rows]))
    for row, indices in zip(rows, phantom.table.groupby("group").indices.values(), strict=False):
        write_video(directory / row.partition(",")[0], [phantom.read_image(index) for index in indices[:2]])


def copy_files(dataset, indices, column, directory):
    directory.mkdir(parents=True)
    for number, name in enumerate(dataset.table[column][indices]):
        shutil.copy(dataset.root / name, directory / f"{number}.png")


@contextmanager
def start_reader_server(arguments):
    """Run the command on a free loopback port, and yield the invitation URL."""
    command = [sys.executable, "-m", "endosynth", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1\S+", server.stderr.readline())[0]
        finally:
            server.terminate()


def simulate_reader(invitation_url):
    with httpx.Client(base_url=invitation_url.partition("/join")[0], trust_env=False) as client:
        enrollment = {"consent": True, "role": ROLES[0], "experience": EXPERIENCE_LEVELS[0]}
        reader_path = "/read/" + client.post(invitation_url, json=enrollment).json()["token"]
        for screen in range(client.get(f"{reader_path}/state").json()["screens"]):
            answer = {"screen": screen, "answers": [("real", "synthetic")[screen % 2]]}
            client.post(f"{reader_path}/answer", json=answer).raise_for_status()


@pytest.fixture(scope="module")
def video_workflow(phantom, tmp_path_factory):
    directory = tmp_path_factory.mktemp("video_workflow")
    write_tiny_plan(directory / "tiny.toml", **WORKFLOW_PLAN)
    write_patient_videos(directory / "videos", phantom)
    run_command, export_command = find_page_commands(read_section("recipes.md", VIDEO_WORKFLOW))
    with chdir(directory):
        run_output = invoke_cli([*run_command, "--config", "tiny.toml"])
        invoke_cli(export_command)
    return SimpleNamespace(directory=directory, run_output=run_output)


@pytest.fixture(scope="module")
def reader_workflow(video_workflow):
    create_command, serve_command, analyze_command = find_page_commands(read_section("recipes.md", READER_WORKFLOW))
    with chdir(video_workflow.directory):
        create_output = invoke_cli(create_command)
        with start_reader_server(serve_command) as invitation_url:
            for _ in range(2):
                simulate_reader(invitation_url)
        analyze_output = invoke_cli(analyze_command)
    return SimpleNamespace(
        directory=video_workflow.directory,
        serve_command=serve_command,
        create_output=create_output,
        analyze_output=analyze_output,
    )


@pytest.fixture(scope="module")
def other_tool_workflow(phantom, unseen_phantom, tmp_path_factory):
    directory = tmp_path_factory.mktemp("other_tool_workflow")
    write_tiny_plan(directory / "tiny.toml", **WORKFLOW_PLAN)
    real_indices = phantom.table.query("label == 'polyp'").drop_duplicates("group").index[:20]
    copy_files(phantom, real_indices, "file_name", directory / "frames/images")
    copy_files(phantom, real_indices, "mask_file_name", directory / "frames/masks")
    generated_indices = unseen_phantom.table.query("label == 'polyp'").index[:5]
    copy_files(unseen_phantom, generated_indices, "file_name", directory / "other-tool")
    code = "".join(find_code_blocks(read_section("recipes.md", OTHER_TOOL_WORKFLOW), "python"))
    with chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(endosynth, "compare", partial(endosynth.compare, config="tiny.toml"))
        monkeypatch.setattr(endosynth, "annotate", partial(endosynth.annotate, steps=30, size=128))
        namespace = execute_code(code)
        return SimpleNamespace(
            directory=directory,
            audit=namespace["audit"],
            private_audit_html=namespace["audit"].private()._repr_html_(),
            comparison=namespace["comparison"],
            comparison_html=namespace["comparison"]._repr_html_(),
        )


@pytest.mark.slow
def test_video_workflow_groups_by_patient(video_workflow):
    assert "unseen patients" in video_workflow.run_output


@pytest.mark.slow
def test_video_workflow_exports_marked_images(video_workflow):
    export_directory = video_workflow.directory / "shareable"
    verification = endosynth.verify(export_directory)
    assert verification.marked == len(verification.images) == len(pd.read_csv(export_directory / "metadata.csv")) > 0


@pytest.mark.slow
def test_video_workflow_exports_no_patient_ids_or_file_names(video_workflow):
    texts = [path.read_text() for path in video_workflow.directory.glob("shareable/[!.]*.*")]
    assert len(texts) >= 5
    assert not re.search(r"H-[78]0|monday-|friday-", "".join(texts))


@pytest.mark.slow
def test_reader_workflow_prints_serve_command(reader_workflow):
    assert reader_workflow.create_output.endswith(f"endosynth {shlex.join(reader_workflow.serve_command)}\n")


@pytest.mark.slow
def test_reader_workflow_analyzes_both_readers(reader_workflow):
    assert "2 readers told real from synthetic" in reader_workflow.analyze_output
    assert json.loads((reader_workflow.directory / "study/results/results.json").read_text())["readers"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("report_path", ["study/results/report.html", "runs/mine/report.html"])
def test_reader_workflow_adds_results_to_report(reader_workflow, report_path):
    assert "Agreement between readers" in (reader_workflow.directory / report_path).read_text()


@pytest.mark.slow
def test_other_tool_workflow_audits_every_image(other_tool_workflow):
    verdicts = pd.read_csv(other_tool_workflow.directory / "audit/images.csv")
    assert other_tool_workflow.audit.images == len(verdicts) == 5


@pytest.mark.slow
def test_other_tool_workflow_shows_closest_pairs(other_tool_workflow):
    assert "Most similar pairs" in other_tool_workflow.private_audit_html


@pytest.mark.slow
def test_other_tool_workflow_compares_annotated_images(other_tool_workflow):
    assert other_tool_workflow.comparison.verdict == "inconclusive"
    assert other_tool_workflow.comparison.image_counts["synthetic"] > 0
    assert "Real + synthetic" in other_tool_workflow.comparison_html
