"""The Dresden Surgical Anatomy Dataset (Carstens et al., 2023).

`ORGAN/SURGERY/image00.png` has the binary mask `mask00.png` of that organ. `multilabel/SURGERY/image00.png` has one
mask for each organ, such as `mask00_colon.png`.
"""

from collections import defaultdict
from functools import partial

from endosynth.io.annotations import BACKGROUND
from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.mask_encoding import merge_binary_masks
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

_ORGAN = (
    "abdominal_wall|colon|inferior_mesenteric_artery|intestinal_veins|liver|pancreas|small_intestine|spleen|stomach"
    "|ureter|vesicular_glands"
)
_DIRECTORY = rf"(?P<subset>{_ORGAN}|multilabel)/(?P<surgery>\d+)"


def read_dsad(tree: FileTree) -> SourceDataset | None:
    frames = tree.match_paths(rf"{_DIRECTORY}/image(?P<index>\d+)\.png")
    masks_by_frame = defaultdict(list)
    for file, match in tree.match_paths(rf"{_DIRECTORY}/(?:merged/)?mask(?P<index>\d+)(?:_(?P<organ>{_ORGAN}))?\.png"):
        organ = (match["organ"] or match["subset"]).lower().replace("_", " ")
        masks_by_frame[match.group("subset", "surgery", "index")].append((organ, tree.root / file))
    if not frames or not masks_by_frame:
        return None
    mask_classes = (BACKGROUND, *sorted({organ for masks in masks_by_frame.values() for organ, _ in masks}))
    source = SourceDataset("DSAD", grouping="case", mask_classes=mask_classes)
    for file, match in frames:
        record = SourceRecord.from_file(tree, file, group=f"dsad-{match['surgery']}")
        masks = masks_by_frame.get(match.group("subset", "surgery", "index"))
        if not masks:
            source.problems.append(f"{record.name} has no mask. Add mask{match['index']}.png.")
            continue
        if match["subset"].lower() != "multilabel":
            record.labels = (masks[0][0],)
        record.mask_reader = partial(merge_binary_masks, [(mask_classes.index(organ), path) for organ, path in masks])
        source.records.append(record)
    if len({match["subset"] for _, match in frames}) > 1:
        source.notes.append(
            "Outside `multilabel`, each mask shows one organ, and any other organ in the frame counts as background. "
            "For complete masks, pass only `multilabel` or one organ's directory."
        )
    return source
