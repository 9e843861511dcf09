"""Endoscapes (Murali et al., 2023): `train`, `val` and `test`, each with frames `VIDEO_FRAME.jpg` and COCO files.

Only `annotation_coco.json` is read. `annotation_ds_coco.json` and `annotation_coco_vid.json` also list frames that have
not been annotated with boxes, and which would be mistaken for frames without any object.
"""

from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.coco import read_coco_files
from endosynth.preparation.sources.records import SourceDataset


def read_endoscapes(tree: FileTree) -> SourceDataset | None:
    if not tree.match_paths(r"([^/]+/)?annotation_(ds_coco|coco_vid)\.json"):
        return None
    box_files = tree.match_paths(r"((train|val|test)/)?annotation_coco\.json")
    mask_files = tree.match_paths(r"(train|val|test)_seg/annotation_coco\.json")
    if not box_files and not mask_files:
        return None
    source = read_coco_files(tree, [file for file, _ in box_files or mask_files])
    source.layout = "Endoscapes"
    source.grouping = "video"
    for record in source.records:
        record.group = f"endoscapes-{record.path.stem.partition('_')[0]}"
    if box_files and mask_files:
        source.notes.append("For masks instead of boxes, pass train_seg, val_seg and test_seg as the inputs.")
    return source
