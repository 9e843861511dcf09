__lazy_modules__ = ["datasets"]

import hashlib
import json
import shutil

import cv2
import datasets
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from typer.testing import CliRunner

import endosynth
from endosynth.cli import build_app
from endosynth.data.dataset import Dataset
from endosynth.data.phantom import write_phantom
from endosynth.data.provenance import AnnotateProvenance, Credit, GenerateProvenance, TrainingDataRecord
from endosynth.imaging.watermark.spread_spectrum import compute_watermark_score
from endosynth.io.atomic import hash_bytes
from endosynth.io.output_directory import JOB_FILE, lock_output_directory
from endosynth.migration.exports import serialize_v1_verdicts
from endosynth.preparation.opening import open_synthetic_dataset
from endosynth.readers import create
from endosynth.readers.design import ReaderStudy, get_image_path

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")]

CLEAN_COUNT = 8
IMAGE_SIZE = 160
PATIENT_NAME = "Jane-Roe"
PRIVATE_PROMPT = f"the colon of {PATIENT_NAME}"
PUBLIC_RECORD = TrainingDataRecord(
    train={"0a1b": "c3" * 32}, val={}, credit=Credit(source="<Oslo>", terms="Cite it."), public=True
)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A real dataset in which the prompt of the first frame names a patient."""
    phantom = write_phantom(tmp_path_factory.mktemp("real") / "data", patients=24, frames=1, size=IMAGE_SIZE, seed=2)
    table = phantom.table.assign(text=[PRIVATE_PROMPT, *phantom.table["text"][1:]])
    return Dataset.create(phantom.root, phantom.info, table)


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    """Phantom patients who are not in `real`."""
    directory = tmp_path_factory.mktemp("unrelated") / "data"
    return write_phantom(directory, patients=CLEAN_COUNT + 2, frames=1, size=IMAGE_SIZE, seed=3)


def make_samples(unrelated, train):
    """Return (image, mask, row) for the clean images, one with burnt-in text, a blank, a copy and an edited frame."""
    private_columns = {
        "group": PATIENT_NAME,
        "source": f"{PATIENT_NAME}.png",
        "patient": PATIENT_NAME,
        "recipe": PATIENT_NAME,
        "scope": "model 7",
    }
    images = [unrelated.read_image(index) for index in range(len(unrelated))]
    masks = [unrelated.read_mask(index) for index in range(len(unrelated))]
    rows = [private_columns | row for row in unrelated.table[["label", "text"]].to_dict("records")]
    rows[0]["text"] = PRIVATE_PROMPT
    for line_index, text in enumerate(["ROE JANE", "12/03/1961"]):
        cv2.putText(images[-2], text, (30, 40 + 16 * line_index), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255), 1)
    images[-1][:] = 0

    label = train.table["label"][0]
    flipped_copy = (train.read_image(0)[::-1], train.read_mask(0)[::-1], {"label": label})
    edited_row = {"label": label, "origin": "edited", "source": train.table["source"][0]}
    edited_frame = (train.read_image(0), train.read_mask(0), edited_row)
    return [*zip(images, masks, rows, strict=True), flipped_copy, edited_frame]


@pytest.fixture(scope="module")
def generated(real, unrelated, write_dataset, tmp_path_factory):
    """A generated dataset whose metadata names a patient, with its audit in the sibling directory `audit`."""
    directory = tmp_path_factory.mktemp("generated")
    train = real.split("train")
    fingerprints = tuple(train.get_fingerprints())
    dataset = write_dataset(directory / "images", real, make_samples(unrelated, train))
    provenance = GenerateProvenance(
        generator="cascade",
        seed=5,
        weights="0a1b",
        settings={"from": PATIENT_NAME},
        data=f"../{PATIENT_NAME}",
        annotate=AnnotateProvenance(trained_on=fingerprints),
    )
    private_record = TrainingDataRecord(train=dict.fromkeys(fingerprints, ""), val={}, credit=Credit(source="A ward"))
    info = dataset.info.model_copy(
        update={
            "made_by": provenance,
            "trained_on": fingerprints,
            "lineage": (PUBLIC_RECORD, private_record),
            "phantom": False,
        }
    )
    Dataset.create(dataset.root, info, dataset.table)
    endosynth.audit(dataset.root, real.root, directory / "audit")
    # Override any false positives of the audit, which has its own tests.
    verdicts = pd.read_csv(directory / "audit" / "images.csv")
    verdicts.loc[: CLEAN_COUNT - 1, "verdict"] = "keep"
    verdicts.to_csv(directory / "audit" / "images.csv", index=False)
    return Dataset.open(dataset.root)


@pytest.fixture(scope="module")
def audit_directory(generated):
    return generated.root.parent / "audit"


@pytest.fixture
def audit_copy(audit_directory, tmp_path):
    """A copy of the audit directory that a test may modify."""
    return shutil.copytree(audit_directory, tmp_path / "audit")


@pytest.fixture(scope="module")
def exported(generated, tmp_path_factory):
    return endosynth.export(generated.root, tmp_path_factory.mktemp("export") / "out")


def read_json(path):
    return json.loads(path.read_text())


def read_manifest_entries(directory):
    return read_json(directory / "manifest.json")["images"]


def test_export_excludes_copies_blanks_text_and_real_pixels(exported):
    assert exported.left_out == {"copy": 1, "blank": 1, "burnt-in text": 1, "real pixels": 1}
    assert [entry["number"] for entry in read_manifest_entries(exported.path)] == list(range(CLEAN_COUNT))


def test_export_accepts_verdicts_resaved_by_spreadsheet(exported, generated, audit_copy, tmp_path):
    reversed_table = pd.read_csv(audit_copy / "images.csv")[::-1]
    text = reversed_table.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    (audit_copy / "images.csv").write_text(text.replace("True", "TRUE").replace("False", "FALSE"), "utf-8-sig")
    result = endosynth.export(generated.root, tmp_path / "out", audit=audit_copy)
    assert read_manifest_entries(result.path) == read_manifest_entries(exported.path)


def test_export_excludes_image_with_blank_verdict(generated, audit_copy, tmp_path):
    verdicts = pd.read_csv(audit_copy / "images.csv")
    verdicts.loc[0, "verdict"] = ""
    verdicts.to_csv(audit_copy / "images.csv", index=False)
    result = endosynth.export(generated.root, tmp_path / "out", audit=audit_copy)
    assert [entry["number"] for entry in read_manifest_entries(result.path)] == list(range(1, CLEAN_COUNT))


def test_export_contains_no_patient_identifiers(exported, real):
    forbidden = [PATIENT_NAME, "model 7", real.table["source"][0], str(real.root.parent), *real.get_fingerprints()]
    for path in exported.path.rglob("*"):
        if path.is_file():
            assert not any(text.encode() in path.read_bytes() for text in forbidden), path
    assert "image/jpeg" not in (exported.path / "report.html").read_text()
    assert not (exported.path / "private.html").exists()


def test_export_keeps_credits_and_public_lineage(exported):
    card = (exported.path / "README.md").read_text()
    assert "Training data: \\<Oslo\\>. Cite it.\n\nTraining data: A ward.\n" in card
    assert "<li>&lt;Oslo&gt;. Cite it.</li>" in (exported.path / "report.html").read_text()
    assert Dataset.open(exported.path).info.lineage[0] == PUBLIC_RECORD


def test_export_adds_watermark_and_source_type(exported, generated):
    marks = [(image.watermark, image.source_type) for image in endosynth.verify(exported.path).images]
    assert marks == [(True, "trainedAlgorithmicMedia")] * CLEAN_COUNT
    dataset = Dataset.open(exported.path)
    for index in range(CLEAN_COUNT):
        assert cv2.PSNR(generated.read_image(index), dataset.read_image(index)) >= 40


def test_manifest_records_generator_hashes_and_conditioning(exported, generated):
    manifest = read_json(exported.path / "manifest.json")
    assert (manifest["generator"], manifest["seed"]) == ("cascade", 5)
    for entry in manifest["images"]:
        assert entry["sha256"] == hashlib.sha256((exported.path / entry["file_name"]).read_bytes()).hexdigest()
    expected_prompts = ["", *generated.table["text"][1:CLEAN_COUNT]]
    assert [entry["condition"]["text"] for entry in manifest["images"]] == expected_prompts


def test_export_command_includes_requested_origins_and_columns(generated, real, tmp_path):
    options = ["--out", str(tmp_path), "--include", "edited", "--column", "scope", "--json"]
    output = CliRunner().invoke(build_app(), ["export", str(generated.root), *options]).stdout
    assert json.loads(output)["images"] == CLEAN_COUNT + 1
    edited_entry = read_manifest_entries(tmp_path)[-1]
    assert edited_entry["origin"] == "edited"
    assert edited_entry["parents"] == real.split("train").get_fingerprints()[:1]
    table = Dataset.open(tmp_path).table
    assert table["scope"][0] == "model 7"
    assert not any(table["text"])
    assert not any(table["label"])
    assert "contain real pixels" in (tmp_path / "README.md").read_text()


def test_export_includes_rare_prompt_if_approved(exported, generated, tmp_path):
    assert exported.prompts_withheld == 1
    CliRunner().invoke(
        build_app(), ["export", str(generated.root), "--out", str(tmp_path), "--approve", PRIVATE_PROMPT]
    )
    assert Dataset.open(tmp_path).table["text"][0] == PRIVATE_PROMPT


def test_export_numbers_unapproved_prompt_of_requested_column(generated, tmp_path, caplog):
    result = endosynth.export(generated.root, tmp_path, columns=["text"])
    assert (result.prompts_withheld, result.texts_numbered) == (0, 1)
    assert Dataset.open(tmp_path).table["text"][0] == "prompt 1"
    assert "--approve" in caplog.text


@pytest.mark.parametrize("export_format", ["imagefolder", "coco", "yolo"])
@pytest.mark.parametrize("has_masks", [False, True])
def test_export_omits_patient_names_used_as_classes(generated, audit_copy, export_format, has_masks, tmp_path):
    copy = shutil.copytree(generated.root, tmp_path / "copy")
    mask_classes = ("background", *(f"Roe_{name}" for name in generated.info.mask_classes[1:])) if has_masks else ()
    info = generated.info.model_copy(update={"classes": ("Roe_19610312",), "mask_classes": mask_classes})
    Dataset.create(copy, info, generated.table.assign(label="Roe_19610312", text="polyp of Roe_19610312"))
    audit = read_json(audit_copy / "audit.json")
    audit["digests"]["images"] = Dataset.open(copy).compute_digest()
    (audit_copy / "audit.json").write_text(json.dumps(audit))
    result = endosynth.export(copy, tmp_path / "out", format=export_format, audit=audit_copy)
    assert "Roe_" not in result.model_dump_json()
    for path in result.path.rglob("*"):
        assert "Roe_" not in path.name
        assert path.is_dir() or b"Roe_" not in path.read_bytes(), path


def test_export_rejects_masks_no_better_than_shuffled(generated, audit_copy, tmp_path):
    audit = read_json(audit_copy / "audit.json")
    audit["consistency"]["mask"]["shuffled"] = True
    (audit_copy / "audit.json").write_text(json.dumps(audit))
    with pytest.raises(endosynth.InputError, match="each mask matches its image hardly better"):
        endosynth.export(generated.root, tmp_path / "out", audit=audit_copy)
    assert not (tmp_path / "out").exists()


def test_imagefolder_export_loads_in_hugging_face_datasets(exported, generated, tmp_path):
    loaded = datasets.load_dataset("imagefolder", data_dir=str(exported.path), cache_dir=str(tmp_path))["train"]
    assert len(loaded) == CLEAN_COUNT
    assert loaded[2]["label"] == generated.table["label"][2]
    assert loaded[2]["image"].size == (IMAGE_SIZE, IMAGE_SIZE)
    assert (np.array(loaded[2]["mask"]) == generated.read_mask(2)).all()


def test_coco_export_reproduces_masks_in_pycocotools(generated, tmp_path):
    endosynth.export(generated.root, tmp_path, format="coco")
    coco = COCO(tmp_path / "annotations.json")
    assert len(coco.imgs) == CLEAN_COUNT
    assert coco.anns
    for index, image in enumerate(coco.imgs.values()):
        mask = np.zeros((image["height"], image["width"]), np.uint8)
        for annotation in coco.imgToAnns[image["id"]]:
            assert annotation["area"] == coco_mask.area(coco.annToRLE(annotation))
            assert annotation["bbox"] == list(coco_mask.toBbox(coco.annToRLE(annotation)))
            class_name = coco.cats[annotation["category_id"]]["name"]
            mask[coco.annToMask(annotation) > 0] = generated.info.mask_classes.index(class_name)
        assert (mask == generated.read_mask(index)).all()
        assert (tmp_path / "images" / image["file_name"]).is_file()


def test_yolo_export_reproduces_masks(generated, tmp_path):
    endosynth.export(generated.root, tmp_path, format="yolo")
    config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert config["names"] == dict(enumerate(generated.info.mask_classes[1:]))
    assert "val" in config
    image_paths = sorted((tmp_path / config["train"]).iterdir())
    assert len(image_paths) == CLEAN_COUNT
    for index, path in enumerate(image_paths):
        mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        for line in (tmp_path / "labels" / "train" / f"{path.stem}.txt").read_text().splitlines():
            category_index, *fractions = line.split()
            polygon = (np.array(fractions, float) * IMAGE_SIZE).round().tolist()
            is_inside = coco_mask.decode(coco_mask.frPyObjects([polygon], IMAGE_SIZE, IMAGE_SIZE))[..., 0] > 0
            mask[is_inside] = int(category_index) + 1
        assert (mask == generated.read_mask(index)).all()


def test_export_rejects_unaudited_images(generated, tmp_path):
    copy = shutil.copytree(generated.root, tmp_path / "copy")
    with pytest.raises(endosynth.InputError, match=r"has not been audited.*--real"):
        endosynth.export(copy, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_rejects_images_changed_after_audit(generated, audit_directory, tmp_path):
    copy = shutil.copytree(generated.root, tmp_path / "copy")
    file_names = generated.table["file_name"]
    shutil.copy(copy / file_names.iat[-2], copy / file_names.iat[0])
    with pytest.raises(endosynth.InputError, match="changed since"):
        endosynth.export(copy, tmp_path / "out", audit=audit_directory)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"format": "voc"}, {"include": ["real"]}, {"columns": ["source"]}])
def test_export_rejects_invalid_options(generated, options, tmp_path):
    with pytest.raises(endosynth.InputError):
        endosynth.export(generated.root, tmp_path / "out", **options)


def test_export_takes_only_generated_dataset_from_run(exported, generated, audit_directory, real, tmp_path):
    run = tmp_path / "run"
    with lock_output_directory(run, "run", {}):
        shutil.copytree(generated.root, run / "generators/one/synthetic")
        shutil.copytree(audit_directory, run / "generators/one/audit")
    with pytest.raises(endosynth.InputError, match="without a finished generated dataset"):
        endosynth.export(run, tmp_path / "out", real=real.root)
    endosynth.export(run / "generators/one", tmp_path / "out")
    assert read_manifest_entries(tmp_path / "out") == read_manifest_entries(exported.path)


@pytest.mark.parametrize("subdirectory", ["", "images"])
def test_export_rejects_audit_against_other_data(generated, audit_directory, unrelated, subdirectory, tmp_path):
    with pytest.raises(endosynth.InputError, match="other real data"):
        endosynth.export(generated.root, tmp_path, real=unrelated.root / subdirectory, audit=audit_directory)


def test_export_accepts_audit_against_same_data(generated, audit_directory, real, tmp_path):
    assert endosynth.export(generated.root, tmp_path, real=real.root, audit=audit_directory).images == CLEAN_COUNT


def test_export_rejects_audit_inside_output_directory(generated, real, tmp_path):
    with pytest.raises(endosynth.InputError, match="patient data"):
        endosynth.export(generated.root, tmp_path, real=real.root, audit=tmp_path / "audit")


def test_export_rejects_audit_with_unsearched_training_frames(generated, audit_copy, tmp_path):
    audit = read_json(audit_copy / "audit.json")
    assert audit["unsearched_training_frames"] == 0
    (audit_copy / "audit.json").write_text(json.dumps(audit | {"unsearched_training_frames": 3}))
    with pytest.raises(endosynth.InputError, match="3 frames that the audit did not search"):
        endosynth.export(generated.root, tmp_path / "out", audit=audit_copy)


def test_interrupted_export_resumes_to_same_files(exported, generated, tmp_path):
    output_directory = shutil.copytree(exported.path, tmp_path / "out")
    for name in ("manifest.json", "dataset.json", "images/000003.png"):
        (output_directory / name).unlink()
    endosynth.export(generated.root, output_directory)
    assert read_manifest_entries(output_directory) == read_manifest_entries(exported.path)
    assert Dataset.open(output_directory).compute_digest() == Dataset.open(exported.path).compute_digest()


@pytest.fixture
def version_1_export(exported, audit_directory, tmp_path):
    """A copy of the export whose job file and manifest have format version 1."""
    directory = shutil.copytree(exported.path, tmp_path / "out")
    verdicts = pd.read_csv(audit_directory / "images.csv", dtype=str, keep_default_na=False)
    digest = hash_bytes(serialize_v1_verdicts(list(verdicts), verdicts.to_numpy().tolist()).encode())
    for name, changes in [(JOB_FILE, {"verdicts": digest}), ("manifest.json", {"left_out": {"off-label": 4}})]:
        (directory / name).write_text(json.dumps(read_json(directory / name) | changes | {"format_version": 1}))
    return directory


def test_export_reuses_version_1_output(generated, version_1_export):
    assert endosynth.export(generated.root, version_1_export).left_out == {"label-mismatch": 4}


def test_export_rejects_version_1_output_with_changed_verdicts(generated, version_1_export, audit_copy):
    verdicts_path = audit_copy / "images.csv"
    verdicts_path.write_text(verdicts_path.read_text().replace(",keep,", ",copy,", 1))
    with pytest.raises(endosynth.InputError, match="differences: verdicts"):
        endosynth.export(generated.root, version_1_export, audit=audit_copy)


@pytest.mark.parametrize("subdirectory", ["", "images"])
def test_opening_export_for_training_removes_watermark(exported, generated, real, subdirectory, tmp_path):
    opened = open_synthetic_dataset(exported.path / subdirectory, tmp_path / "opened", real)
    assert len(opened) == CLEAN_COUNT
    for index in range(CLEAN_COUNT):
        assert compute_watermark_score(opened.read_image(index)) < 4.5
        if not subdirectory:  # images without a dataset table are also cleaned and resized
            assert cv2.PSNR(opened.read_image(index), generated.read_image(index)) > 50


def test_reader_study_removes_watermark(exported, generated, real, tmp_path):
    def read_displayed_images(synthetic_path, study_directory):
        create(real.root, study_directory, synthetic=synthetic_path, per_class=4, use_test=True, unseen=True)
        items = [item for item in ReaderStudy.open(study_directory).items if item.truth == "synthetic"]
        paths = [get_image_path(study_directory, item.id) for item in items]
        assert not endosynth.verify(paths).marked
        return np.vstack([Image.open(path) for path in paths])

    unmarked_export = shutil.copytree(exported.path, tmp_path / "unmarked")
    for index, file_name in enumerate(pd.read_csv(unmarked_export / "metadata.csv")["file_name"]):
        shutil.copy(generated.root / generated.table["file_name"][index], unmarked_export / file_name)
    actual = read_displayed_images(exported.path, tmp_path / "a")
    expected = read_displayed_images(unmarked_export, tmp_path / "b")
    assert cv2.PSNR(actual, expected) > 52


def test_grayscale_classification_data_runs_from_prepare_to_export(unseen_phantom, tmp_path):
    for index in range(21):
        directory = tmp_path / "raw" / ("lesion" if unseen_phantom.read_mask(index).any() else "healthy")
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(unseen_phantom.read_image(index)).convert("L").save(directory / f"{index}.png")
    plan = tmp_path / "plan.toml"
    plan.write_text('[generator]\npreset = "tiny"\nscene = {steps = 60}\n')
    endosynth.prepare(tmp_path / "raw", tmp_path / "data")
    endosynth.train(tmp_path / "data", tmp_path / "model", config=plan)
    endosynth.generate(tmp_path / "model", 8, tmp_path / "generated")

    # Without `real`, the images are audited against the training data that `generate` recorded.
    result = endosynth.export(tmp_path / "generated", tmp_path / "out", format="yolo")
    assert result.images == endosynth.verify(tmp_path / "out" / "train").marked > 0
    assert result.images + sum(result.left_out.values()) == 8
    assert set(result.left_out) <= {"label-mismatch"}

    with pytest.raises(endosynth.InputError, match="--column label"):
        endosynth.export(
            tmp_path / "generated",
            tmp_path / "unlabeled",
            format="yolo",
            real=tmp_path / "data",
            audit=tmp_path / "audit",
            columns=["text"],
        )
    assert (tmp_path / "audit" / "audit.json").is_file()
