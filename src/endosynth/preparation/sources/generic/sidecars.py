"""Pairing of images with annotation files that have the same stem."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.path_roles import parse_directory


def pair_sidecar_files(
    tree: FileTree, annotation_files: Sequence[PurePosixPath]
) -> tuple[dict[PurePosixPath, PurePosixPath], list[str]]:
    """Return the annotation file of each annotated image, and an error message for each file that has no image.

    Of several images with the same stem, the one that shares most directory names with the annotation file is used.
    """
    images_by_stem = defaultdict(list)
    for file in tree.images:
        images_by_stem[file.stem.casefold()].append(file)
    pairs: dict[PurePosixPath, PurePosixPath] = {}
    problems = []
    for annotation_file in annotation_files:
        scores = {file: _score_pair(file, annotation_file) for file in images_by_stem[annotation_file.stem.casefold()]}
        best_score = max(scores.values(), default=None)
        best_files = [file for file, score in scores.items() if score == best_score]
        name = tree.get_display_name(annotation_file)
        if len(best_files) != 1:
            problems.append(f"{name} matches {len(best_files)} images by name. Put it next to its image, or remove it.")
        elif best_files[0] in pairs:
            problems.append(f"{name} and {tree.get_display_name(pairs[best_files[0]])} annotate one image. Keep one.")
        else:
            pairs[best_files[0]] = annotation_file
    return pairs, problems


def _score_pair(image_file: PurePosixPath, annotation_file: PurePosixPath) -> tuple[bool, bool, int]:
    is_adjacent = image_file.parent == annotation_file.parent
    is_frame = parse_directory(image_file.parent).content == "frames"
    return is_adjacent, is_frame, len(set(image_file.parent.parts) & set(annotation_file.parent.parts))
