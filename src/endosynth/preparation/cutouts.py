"""Cut-outs: copies of a frame that are black except for one or two mask classes, with the class names as the prompt."""

from pathlib import Path

import numpy as np

from endosynth.data.dataset import write_png
from endosynth.io.images import decode_image


def write_cutouts(directory: Path, row: dict[str, str], mask_classes: tuple[str, ...]) -> list[dict[str, str]]:
    """Write a cut-out for each class in the frame `row`, and one for its two largest classes. Return their rows."""
    image = decode_image(directory / row["file_name"], row["source"])
    mask = decode_image(directory / row["mask_file_name"], row["source"])
    areas = np.bincount(mask.ravel(), minlength=256)[: len(mask_classes)]
    ids_by_area = np.argsort(-areas, kind="stable").tolist()
    foreground_ids = [class_id for class_id in ids_by_area if class_id > 0 and areas[class_id] > 0]
    selections = [[class_id] for class_id in foreground_ids]
    if len(foreground_ids) > 1:
        selections.append(foreground_ids[:2])
    cleared_columns = {column: "" for column in ("label", "boxes") if column in row}
    cutout_rows = []
    for class_ids in selections:
        file_name = f"{Path(row['file_name']).stem}_{'_'.join(map(str, class_ids))}.png"
        is_visible = np.isin(mask, class_ids)
        write_png(directory / "images" / file_name, image * is_visible[..., None])
        write_png(directory / "masks" / file_name, mask * is_visible)
        changed_columns = {
            "file_name": f"images/{file_name}",
            "mask_file_name": f"masks/{file_name}",
            "text": " and ".join(mask_classes[class_id] for class_id in class_ids),
            "origin": "pseudosynthetic",
            "source": row["file_name"],
        }
        cutout_rows.append(row | cleared_columns | changed_columns)
    return cutout_rows
