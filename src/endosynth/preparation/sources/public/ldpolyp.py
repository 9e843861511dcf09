"""LDPolypVideo (Ma et al., 2021): `TrainValid/Images/1/0001.jpg`, with boxes in `TrainValid/Annotations/1/0001.txt`."""

from pathlib import PurePosixPath

from endosynth.io.file_tree import FileTree, read_text_lines, translate_parse_errors
from endosynth.io.images import read_image_size
from endosynth.preparation.sources.generic.shapes import AnnotatedImage, Shape, create_annotated_source
from endosynth.preparation.sources.records import SourceDataset


def read_ldpolyp(tree: FileTree) -> SourceDataset | None:
    frames = tree.match_paths(r"(TrainValid|Test)/Images/(\d+)/([^/]+)\.(?:jpe?g|png)")
    text_matches = tree.match_paths(r"(TrainValid|Test)/Annotations/(\d+)/([^/]+)\.txt")
    text_files = {match.groups(): file for file, match in text_matches}
    annotated_frames = [(file, match) for file, match in frames if match.groups() in text_files]
    if not annotated_frames:
        return None
    images = [
        AnnotatedImage(file, _read_boxes(tree, text_files[match.groups()], file)) for file, match in annotated_frames
    ]
    source = create_annotated_source("LDPolypVideo", tree, images)
    source.grouping = "video"
    for record, (_, match) in zip(source.records, annotated_frames, strict=True):
        record.group = f"ldpolyp-{match[1]}-{match[2]}"
    return source


def _read_boxes(tree: FileTree, text_file: PurePosixPath, image_file: PurePosixPath) -> list[Shape]:
    """Read a line with the number of boxes, followed by one line `x1 y1 x2 y2` for each."""
    with translate_parse_errors(tree.root / text_file, "LDPolypVideo boxes"):
        count, *lines = read_text_lines(tree.root / text_file)
        rows = [list(map(float, line.split())) for line in lines]
        if int(count) != len(rows) or any(len(row) != 4 for row in rows):
            raise ValueError(f"the first line announces {count} lines of four coordinates")
        size = read_image_size(tree.root / image_file)
        return [Shape.from_corners("polyp", row, size) for row in rows]
