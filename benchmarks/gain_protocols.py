"""The data of the three protocols of `gain.py`: which frames each study labels, leaves unlabeled and tests on."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from endosynth.data.dataset import write_png
from endosynth.data.phantom import write_phantom
from endosynth.io.atomic import write_file

VALIDATION_FRACTION = 0.2  # of the labeled frames
UNSEEN_SETS = ("CVC-ColonDB", "ETIS-LaribPolypDB", "CVC-300")


@dataclass(frozen=True)
class Sources:
    """Tables with one row per frame. `image` and `mask` are paths; the other columns are read by `prepare`."""

    clinicdb: pd.DataFrame  # with `patient`, the video sequence
    kvasir: pd.DataFrame  # the makers' 880 training frames
    pranet: pd.DataFrame  # with `split` and `centre`
    child: pd.DataFrame  # with `split` and `label`


@dataclass(frozen=True)
class Study:
    protocol: str
    condition: str  # the studies of one condition are pooled
    index: int  # the fold or the draw
    labeled: pd.DataFrame
    unlabeled: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def has_reference(self):
        return self.protocol != "cp-child-b"

    @property
    def name(self):
        return f"{self.condition}-{self.index + 1}"


def read_public_sources(root):
    def list_frames(image_directory, mask_directory, stems, mask_suffix):
        images = [root / image_directory / f"{stem}.jpg" for stem in stems]
        masks = [root / mask_directory / f"{stem}{mask_suffix}" for stem in stems]
        return pd.DataFrame({"image": images, "mask": masks}, index=list(stems))

    def list_kvasir_frames(stems):
        return list_frames("kvasir-seg/images", "kvasir-seg/masks", stems, ".jpg")

    sequences = pd.read_csv(root / "answers/cvc-clinicdb-sequences.csv", dtype=str)
    clinicdb = list_frames("cvc-clinicdb/Original", "cvc-clinicdb/Ground Truth", sequences["frame"], ".png")
    clinicdb["patient"] = ("sequence-" + sequences["sequence"]).to_numpy()

    pranet_split = pd.read_csv(root / "answers/pranet-split.csv", dtype=str)
    stems = pranet_split[pranet_split["split"] == "train"].groupby("data_set")["frame"]
    pranet_parts = [
        list_kvasir_frames(stems.get_group("kvasir-seg")).assign(split="train", centre="Kvasir-SEG"),
        clinicdb.loc[stems.get_group("cvc-clinicdb")].assign(split="train", centre="CVC-ClinicDB"),
    ]
    for name in UNSEEN_SETS:
        directory = Path("polyp-benchmark", name)
        test_stems = sorted(path.stem for path in (root / directory / "images").glob("*.jpg"))
        frames = list_frames(directory / "images", directory / "masks", test_stems, ".png")
        pranet_parts.append(frames.assign(split="test", centre=name))

    child_rows = [
        {"image": path, "label": path.parent.name.lower(), "split": path.parents[1].name.lower()}
        for path in sorted(root.glob("cp-child-b/*/*/*.jpg"))
    ]
    kvasir_stems = [Path(line).stem for line in (root / "kvasir-seg/Data-split/train.txt").read_text().split()]
    pranet = pd.concat(pranet_parts).fillna({"patient": "unknown"})
    return Sources(clinicdb, list_kvasir_frames(kvasir_stems), pranet, pd.DataFrame(child_rows))


def render_phantom_sources(directory):
    """Return small substitutes with the same columns, to check the script without reading a test set."""
    phantom = write_phantom(directory / "phantom", patients=16, frames=3, size=64, seed=0)
    table = phantom.table
    frames = pd.DataFrame({"image": [phantom.root / name for name in table["file_name"]], "patient": table["group"]})
    frames["mask"] = [directory / "masks" / f"{index}.png" for index in table.index]
    for index, path in enumerate(frames["mask"]):
        write_png(path, phantom.read_mask(index) * 255)
    patient_index = pd.factorize(table["group"])[0]
    split = np.where(patient_index < 10, "train", "test")
    centers = np.where(split == "train", "Kvasir-SEG", np.take(UNSEEN_SETS, patient_index % 3))
    return Sources(
        clinicdb=frames[patient_index < 14],
        kvasir=frames[patient_index >= 14].drop(columns="patient"),
        pranet=frames.assign(split=split, centre=centers),
        child=frames.drop(columns="mask").assign(split=split, label=table["label"].replace("healthy", "non-polyp")),
    )


def list_clinicdb_studies(frames, labeled_counts, fold_count):
    """Cross-validate by sequence. The labeled frames include the validation frames, which are of other sequences."""
    sequences = np.random.default_rng(0).permutation(frames["patient"].unique().tolist())
    for labeled_count in labeled_counts:
        for fold, test_sequences in enumerate(np.array_split(sequences, fold_count)):
            rng = np.random.default_rng([1, fold])
            other_sequences = rng.permutation(np.setdiff1d(sequences, test_sequences))
            validation_sequences, training_sequences = np.split(
                other_sequences, [round(VALIDATION_FRACTION * len(other_sequences))]
            )
            validation_count = round(VALIDATION_FRACTION * labeled_count)
            validation = frames[frames["patient"].isin(validation_sequences)].sample(validation_count, random_state=rng)
            pool = frames[frames["patient"].isin(training_sequences)]
            train = pool.sample(labeled_count - validation_count, random_state=rng)
            test = frames[frames["patient"].isin(test_sequences)]
            labeled = pd.concat(
                [train.assign(split="train"), validation.assign(split="val"), test.assign(split="test")]
            )
            yield Study(
                "clinicdb", f"clinicdb-{labeled_count}", fold, labeled, pool.drop(train.index).drop(columns="mask")
            )


def list_child_studies(frames, polyp_count, draw_count):
    """Keep `polyp_count` polyp frames of the official training split, and the same fraction of its normal frames."""
    train = frames[frames["split"] == "train"]
    fraction = polyp_count / (train["label"] == "polyp").sum()
    for draw in range(draw_count):
        sample = train.groupby("label").sample(frac=fraction, random_state=draw)
        yield Study("cp-child-b", "cp-child-b", draw, pd.concat([sample, frames[frames["split"] == "test"]]))


def write_input(frames, directory):
    """Copy `frames` into a layout that `prepare` reads, and return the table, which is written last."""
    table_path = directory / "table.csv"
    if not table_path.exists():
        table = frames.drop(columns=["image", "mask"], errors="ignore")
        table.insert(0, "file", [f"images/{index:05d}{path.suffix}" for index, path in enumerate(frames["image"])])
        for column in {"image", "mask"} & set(frames):
            (directory / f"{column}s").mkdir(parents=True, exist_ok=True)
            for index, path in enumerate(frames[column]):
                shutil.copyfile(path, directory / f"{column}s" / f"{index:05d}{path.suffix}")
        write_file(table_path, table.to_csv(index=False))
    return pd.read_csv(table_path)
