"""HyperKvasir's labeled images (Borgli et al., 2020): `labeled-images/upper-gi-tract/<category>/<finding>/<id>.jpg`.

Labels come from the directory names, because the split files spell some classes differently. The `Video file` column of
`image-labels.csv` only repeats the image name, so the dataset provides no groups.
"""

from pathlib import PurePosixPath

from endosynth.io.file_tree import FileTree, translate_parse_errors
from endosynth.io.spreadsheets import read_sheet
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

_IMAGE_PATTERN = r"(?:labeled-images/)?(?:upper|lower)-gi-tract/[^/]+/(?P<finding>[^/]+)/[^/]+\.(?:jpe?g|png)"


def read_hyperkvasir(tree: FileTree) -> SourceDataset | None:
    labels = {file: match["finding"] for file, match in tree.match_paths(_IMAGE_PATTERN)}
    if not labels:
        return None
    source = SourceDataset(
        "HyperKvasir",
        records=[SourceRecord.from_file(tree, file, labels=(label,)) for file, label in labels.items()],
        excluded=[
            (tree.get_display_name(file), "not among the labelled images") for file in tree.images if file not in labels
        ],
    )
    _apply_official_folds(tree, source)
    return source


def _apply_official_folds(tree: FileTree, source: SourceDataset) -> None:
    """Use the first CSV file that has the columns `file-name`, `class-name` and `split-index`."""
    for file in tree.filter_by_suffix(".csv"):
        sheet = read_sheet(tree.root / file, lambda name: name == "splitindex")
        if sheet is None:
            continue
        with translate_parse_errors(tree.root / file, "a HyperKvasir split"):
            fold_by_stem = {PurePosixPath(cells[0]).stem: int(cells[2]) for _, cells in sheet.rows}
        for record in source.records:
            record.fold = fold_by_stem.get(record.path.stem)
        fold_count = len(set(fold_by_stem.values()))
        source.notes.append(f"The folds in {tree.get_display_name(file)} are used with --folds {fold_count}.")
        return
