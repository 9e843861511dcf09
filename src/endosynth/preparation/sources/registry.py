"""The registry of dataset layouts, and detection of the layout of an input."""

from collections.abc import Callable, Iterable

from endosynth.errors import InputError
from endosynth.io.file_tree import TABLE_SUFFIXES, VIDEO_SUFFIXES, FileTree
from endosynth.io.names import normalize_name
from endosynth.preparation.sources.generic.coco import read_coco
from endosynth.preparation.sources.generic.cvat import read_cvat
from endosynth.preparation.sources.generic.directories import read_directories
from endosynth.preparation.sources.generic.directory_classes import may_be_patient_names
from endosynth.preparation.sources.generic.file_names import apply_group_pattern
from endosynth.preparation.sources.generic.labelme import read_labelme
from endosynth.preparation.sources.generic.metadata import apply_metadata
from endosynth.preparation.sources.generic.nnunet import read_nnunet
from endosynth.preparation.sources.generic.path_roles import parse_directory
from endosynth.preparation.sources.generic.prepared import read_prepared_dataset
from endosynth.preparation.sources.generic.voc import read_voc
from endosynth.preparation.sources.generic.yolo import read_yolo
from endosynth.preparation.sources.options import DIRECTORY_LAYOUTS, ReadOptions
from endosynth.preparation.sources.public.cholec import read_cholec80, read_cholecseg8k, read_cholect45, read_cholect50
from endosynth.preparation.sources.public.dsad import read_dsad
from endosynth.preparation.sources.public.endoscapes import read_endoscapes
from endosynth.preparation.sources.public.glenda import read_glenda
from endosynth.preparation.sources.public.hyperkvasir import read_hyperkvasir
from endosynth.preparation.sources.public.ldpolyp import read_ldpolyp
from endosynth.preparation.sources.public.polypgen import read_polypgen
from endosynth.preparation.sources.public.sunseg import read_sunseg
from endosynth.preparation.sources.records import SourceDataset

type LayoutReader = Callable[[FileTree], SourceDataset | None]

# The keys are the values of --layout. The readers are tried in this order.
_PUBLIC_DATASET_READERS: dict[str, LayoutReader] = {
    "cholect50": read_cholect50,
    "cholect45": read_cholect45,
    "cholec80": read_cholec80,
    "cholecseg8k": read_cholecseg8k,
    "glenda": read_glenda,
    "hyperkvasir": read_hyperkvasir,
    "polypgen": read_polypgen,
    "sun-seg": read_sunseg,
    "ldpolypvideo": read_ldpolyp,
    "dsad": read_dsad,
    "endoscapes": read_endoscapes,
}
# These formats have no field for the patient, so their groups come from paths and tables.
_FORMAT_READERS: dict[str, LayoutReader] = {
    "coco": read_coco,
    "yolo": read_yolo,
    "nnunet": read_nnunet,
    "cvat": read_cvat,
    "voc": read_voc,
    "labelme": read_labelme,
}
# The input may be one subdirectory of these datasets, such as PolypGen's `data_C1`, which its name identifies.
_SUBDIRECTORY_READERS = (read_glenda, read_hyperkvasir, read_polypgen, read_sunseg, read_ldpolyp, read_dsad)

_registered_readers: list[LayoutReader] = []


def register_layout[Reader: LayoutReader](reader: Reader) -> Reader:
    """Add a dataset layout for the current process, and return `reader`, so that this can be used as a decorator.

    `reader(tree)` gets the `FileTree` of an input, without any single directory that wraps all of its files. It returns
    a `SourceDataset` that lists the files and their annotations, or None if the input has a different layout.
    Decoding, cleaning, grouping and splitting are done afterward by `prepare`.

    Registered readers are tried in the order of registration, before the built-in layouts. A prepared endosynth dataset
    is never passed to them.
    """
    if not callable(reader):
        raise TypeError(f"reader must be a function of a FileTree, but is {reader!r}.")
    if reader not in _registered_readers:
        _registered_readers.append(reader)
    return reader


def unregister_layout(reader: LayoutReader) -> None:
    """Remove a reader that `register_layout` added. Raises ValueError if it is not registered."""
    if reader not in _registered_readers:
        raise ValueError(f"{reader!r} is not a registered layout reader.")
    _registered_readers.remove(reader)


def read_sources(tree: FileTree, options: ReadOptions | None = None) -> list[SourceDataset]:
    """Return the input as one source, or as one source per subdirectory if those are separate datasets."""
    options = options or ReadOptions()
    readers = _select_readers(options.layout)
    if tree.table:
        return _drop_empty_sources([read_directories(tree, options)])
    source = _read_known_layout(tree, readers, options)
    if source:
        return _drop_empty_sources([source])

    tree = tree.unwrap()
    subtrees = tree.list_subtrees()
    known_sources = [_read_known_layout(subtree, readers, options) for subtree in subtrees]
    if not any(known_sources):
        if options.layout and options.layout not in DIRECTORY_LAYOUTS:
            raise InputError(f"{tree.root} does not have the layout {options.layout}. Correct or remove --layout.")
        return _drop_empty_sources([read_directories(tree, options)])

    sources = []
    for subtree, known_source in zip(subtrees, known_sources, strict=True):
        source = known_source or read_directories(subtree.unwrap(), options)
        source.name = subtree.root.name
        sources.append(source)
    sources = _drop_empty_sources(sources)
    if options.strict:
        _check_sources_are_centers(tree, sources, options)
    if sources:
        _report_top_level_files(tree, sources[0])
    return sources


def _select_readers(layout: str | None) -> list[LayoutReader]:
    """Return the readers to try before the directory layout. A registered reader is named by its function."""
    builtin_readers = _PUBLIC_DATASET_READERS | _FORMAT_READERS
    if layout is None:
        return [*_registered_readers, *builtin_readers.values()]
    if layout == "images":
        return []
    if layout in DIRECTORY_LAYOUTS:
        return list(_FORMAT_READERS.values())
    readers = builtin_readers | {getattr(reader, "__name__", ""): reader for reader in _registered_readers}
    for name, reader in readers.items():
        if normalize_name(name) == normalize_name(layout):
            return [reader]
    raise InputError(f"--layout {layout} is unknown. Use one of: {', '.join([*DIRECTORY_LAYOUTS, *readers])}.")


def _read_known_layout(tree: FileTree, readers: list[LayoutReader], options: ReadOptions) -> SourceDataset | None:
    unwrapped = tree.unwrap()
    format_readers = [reader for reader in readers if reader in _FORMAT_READERS.values()]
    source = _try_readers(
        [read_prepared_dataset, *(reader for reader in readers if reader not in format_readers)], unwrapped
    )
    subdirectory_readers = [reader for reader in readers if reader in _SUBDIRECTORY_READERS]
    for enclosing_tree in tree.iterate_enclosing_trees():
        source = source or _try_readers(subdirectory_readers, enclosing_tree.get_parent_view())
    if source:
        if options.group_regex:
            apply_group_pattern(source, options.group_regex)
        return source
    source = _try_readers(format_readers, unwrapped)
    if source is None or _has_other_dataset(unwrapped, source, readers):
        return None
    _exclude_unread_directories(unwrapped, source)
    apply_metadata(unwrapped, source, options, read_split_lists=source.layout != "COCO")
    return source


def _has_other_dataset(tree: FileTree, source: SourceDataset, readers: list[LayoutReader]) -> bool:
    """Return whether `source` is in one subdirectory, next to another that is a dataset with its own annotations."""
    used_names = {record.path.relative_to(tree.root).parts[0] for record in source.records}
    subtrees = [subtree for subtree in tree.list_subtrees() if subtree.images]
    if not any(subtree.root.name in used_names and _try_readers(readers, subtree.unwrap()) for subtree in subtrees):
        return False
    return any(
        parse_directory(subtree.prefix.relative_to(tree.prefix)).content == "frames"
        and (_has_mask_directory(subtree) or _try_readers([read_prepared_dataset, *readers], subtree.unwrap()))
        for subtree in subtrees
        if subtree.root.name not in used_names
    )


def _has_mask_directory(tree: FileTree) -> bool:
    return any(parse_directory(file.parent).content == "masks" for file in tree.images)


def _try_readers(readers: Iterable[LayoutReader], tree: FileTree) -> SourceDataset | None:
    for reader in readers:
        source = reader(tree)
        if source is None:
            continue
        if not isinstance(source, SourceDataset):
            raise TypeError(f"{reader!r} must return a SourceDataset or None, but returned a {type(source).__name__}.")
        return source
    return None


def _exclude_unread_directories(tree: FileTree, source: SourceDataset) -> None:
    used_directories = {path.parent for record in source.records for path in (record.path, record.mask_path) if path}
    unread_files = [
        file
        for file in tree.images
        if tree.root / file.parent not in used_directories and parse_directory(file.parent).content == "frames"
    ]
    source.excluded += [(tree.get_display_name(file), "not annotated") for file in unread_files]
    if unread_files:
        name = tree.get_display_name(unread_files[0].parent)
        source.notes.append(f"Directories such as {name} have no {source.layout} annotations, so they were not read.")


def _check_sources_are_centers(tree: FileTree, sources: list[SourceDataset], options: ReadOptions) -> None:
    """Reject directories that could each be the export of one patient, whose frames would then span the splits."""
    names = [source.name for source in sources if source.grouping != "patient" and not source.is_prepared]
    has_explicit_grouping = options.layout in DIRECTORY_LAYOUTS or options.patient_folders or options.group_regex
    if not has_explicit_grouping and may_be_patient_names(names):
        raise InputError(
            f"In {tree.root}, datasets such as {', '.join(names[:3])} could be patients or centers. Pass --layout "
            "patient-directories or --layout center-directories."
        )


def _report_top_level_files(tree: FileTree, source: SourceDataset) -> None:
    """Report, on `source`, the files that are next to the dataset subdirectories and so belong to none of them."""
    for file in [*tree.images, *tree.filter_by_suffix(*VIDEO_SUFFIXES)]:
        if len(file.parts) == 1:
            source.excluded.append((tree.get_display_name(file), "outside every set"))
    for file in tree.filter_by_suffix(*TABLE_SUFFIXES):
        if len(file.parts) == 1:
            source.problems.append(
                f"{tree.get_display_name(file)} may identify patients, but is outside every dataset directory. "
                "Move it into the directory of its dataset, or out of the input."
            )


def _drop_empty_sources(sources: list[SourceDataset]) -> list[SourceDataset]:
    return [source for source in sources if source.records or source.problems]
