"""The galleries and the t-SNE map of an audit, and the rule for which images the shareable page may show."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import cv2
import numpy as np
from sklearn.manifold import TSNE

from endosynth.auditing.privacy.matches import MatchedRegions
from endosynth.auditing.realism.metrics import MIN_IMAGE_COUNT
from endosynth.auditing.set_metrics import EncodedSet
from endosynth.auditing.verdicts import ImageVerdict
from endosynth.data.boxes import letterbox_boxes, list_box_classes, read_boxes
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.imaging.resize import letterbox_image
from endosynth.imaging.text_detection.detector import detect_text
from endosynth.report.charts.audit import MAX_CATEGORIES, plot_embedding
from endosynth.report.charts.style import collect_chart_pdfs
from endosynth.report.thumbnails import Galleries, Gallery, Thumbnail, create_thumbnail, overlay_mask_outline

_THUMBNAIL_SIZE = 256
_GALLERY_LENGTH = 12
_PAIR_COUNT = 24
_MAX_SHAREABLE_SIMILARITY = 0.5  # applies even if a validation frame duplicates a training frame
_MAX_MAP_POINTS = 300  # for each set


def create_sample_gallery(
    dataset: Dataset, indices: Sequence[int] | np.ndarray, captions: list[str] | None = None
) -> Gallery:
    """Show each image, next to a copy with the outlines of its mask or boxes. Captions default to the labels."""
    box_classes = list_box_classes(dataset)
    gallery = []
    for position, index in enumerate(indices):
        image = letterbox_image(dataset.read_image(index), _THUMBNAIL_SIZE)
        panels = [image]
        if dataset.info.mask_classes:
            panels.append(overlay_mask_outline(image, letterbox_image(dataset.read_mask(index), _THUMBNAIL_SIZE)))
        elif box_classes:
            panels.append(_render_box_outlines(dataset.select([index]), box_classes))
        caption = captions[position] if captions else ", ".join(dataset.select([index]).get_values("label")[0])
        gallery.append(create_thumbnail(panels, caption))
    return gallery


def create_real_gallery(real: Dataset) -> Gallery:
    """Show evenly spaced training frames."""
    train = real.split("train")
    return create_sample_gallery(train, np.unique(np.linspace(0, len(train) - 1, _GALLERY_LENGTH).astype(int)))


def create_shareable_gallery(
    images: Dataset, real: Dataset, verdicts: Sequence[ImageVerdict], validation_max_similarity: float
) -> Gallery:
    """Show the first images that cannot contain a patient's pixels or text.

    An image qualifies if it is fully synthetic, all of its generator's training frames were searched, and it is no
    more similar to a real frame than validation frames are. Another tool's images could contain anyone's pixels.
    """
    training_frames = set(images.info.trained_on)
    if not training_frames or not training_frames.issubset(real.get_fingerprints()):
        return []
    max_similarity = min(validation_max_similarity, _MAX_SHAREABLE_SIMILARITY)

    def is_shareable(index: int) -> bool:
        return (
            images.table["origin"].iat[index] == "synthetic"
            and verdicts[index].verdict != "copy"
            and verdicts[index].similarity <= max_similarity
            and not detect_text(images.read_image(index)).any()  # a generator can learn burned-in text
        )

    indices = list(islice(filter(is_shareable, range(len(images))), _get_sample_count(images)))
    # Class names can come from directory names, which can be patients' names.
    labels = images.get_label_matrix(real.info.classes)
    captions = [", ".join(f"class {column + 1}" for column in np.flatnonzero(labels[index])) for index in indices]
    return create_sample_gallery(images, indices, captions)


def create_private_galleries(
    images: Dataset, real: Dataset, verdicts: Sequence[ImageVerdict], regions: Sequence[MatchedRegions]
) -> Galleries:
    """Show the rejected images, the most similar pairs, and the first generated and real images.

    `regions` has, for each image that is a copy, where it matches its real frame.
    """

    def find_first_indices(verdict: str) -> list[int]:
        return [index for index, image in enumerate(verdicts) if image.verdict == verdict][:_GALLERY_LENGTH]

    faulty = find_first_indices("faulty")
    faulty_captions = [f"{verdicts[index].fault} · {verdicts[index].file_name}" for index in faulty]
    mismatched = find_first_indices("label-mismatch")
    mismatch_captions = [f"{verdicts[index].file_name} {images.table['label'].iat[index]}" for index in mismatched]
    return {
        "faulty": create_sample_gallery(images, faulty, faulty_captions),
        "copies": _create_copy_gallery(images, real, verdicts, regions),
        "pairs": _create_pair_gallery(images, real, verdicts),
        "label_mismatch": create_sample_gallery(images, mismatched, mismatch_captions),
        "images": create_sample_gallery(images, range(min(len(images), _get_sample_count(images)))),
        "real": create_real_gallery(real),
    }


def create_embedding_maps(generated: EncodedSet, real: EncodedSet, rng: np.random.Generator) -> tuple[Gallery, Gallery]:
    """Return the t-SNE map for the shareable page, which numbers classes or prompts, and for the private page."""
    count = min(len(generated.dataset), len(real.dataset), _MAX_MAP_POINTS)
    if count < MIN_IMAGE_COUNT:
        return [], []
    real = real.select(rng.permutation(len(real.dataset))[:count])
    generated = generated.select(rng.permutation(len(generated.dataset))[:count])
    features = np.vstack([real.feature_set.features, generated.feature_set.features])
    points = TSNE(perplexity=min(30, count / 2), max_iter=500, random_state=0).fit_transform(features)

    class_names = list(real.feature_set.classes) if generated.feature_set.classes else []
    real_categories = _list_categories(real, class_names)
    generated_categories = _list_categories(generated, class_names)
    frequencies = Counter(name for names in generated_categories for name in names)
    plotted_names = [name for name, _ in frequencies.most_common(MAX_CATEGORIES)]
    # An image with several categories gets the rarest, or else the most common one would color every point.
    category_ids = [
        max((plotted_names.index(name) for name in names if name in plotted_names), default=-1)
        for names in real_categories + generated_categories
    ]
    if class_names:
        legend = [f"class {class_names.index(name) + 1}" for name in plotted_names]
    else:
        legend = [f"prompt {index + 1}" for index in range(len(plotted_names))]

    with collect_chart_pdfs() as pdfs:
        uri = plot_embedding(points, np.repeat([False, True], count), np.array(category_ids), legend)
    caption = (
        f"A t-SNE map of the DINOv2 features of {count} real frames and {count} generated images. A region with only "
        "one of the two shows content that the generator omits or invents. Distances between clusters have no meaning."
    )
    legend_key = "; ".join(f"{alias} is “{name}”" for alias, name in zip(legend, plotted_names, strict=True))
    shareable_map = Thumbnail(uri=uri, caption=caption, wide=True, pdf=pdfs[uri])
    private_map = Thumbnail(uri=uri, caption=f"{caption} {legend_key}", wide=True)
    return [shareable_map], [private_map]


def _get_sample_count(images: Dataset) -> int:
    """Return the number of samples that fill a gallery. A sample with a mask takes twice the width."""
    return _GALLERY_LENGTH if images.info.mask_classes else 2 * _GALLERY_LENGTH


def _create_copy_gallery(
    images: Dataset, real: Dataset, verdicts: Sequence[ImageVerdict], regions: Sequence[MatchedRegions]
) -> Gallery:
    """Show every copy, followed by its real frame. Both are at full size, with the matched region outlined."""
    real_indices = {file_name: index for index, file_name in enumerate(real.table["file_name"])}
    gallery = []
    for index, image in sorted(enumerate(verdicts), key=lambda entry: -entry[1].similarity):
        if image.verdict != "copy":
            continue
        real_index = real_indices[image.nearest]
        caption = f"Generated: {image.file_name} · similarity {image.similarity:.2f}"
        real_caption = f"Real: {real.table['source'].iat[real_index] or image.nearest}"
        if not real.table["split"].iat[real_index]:
            real_caption += " · excluded from the splits"
        gallery += [
            create_thumbnail([_outline_polygon(images.read_image(index), regions[index].query)], caption),
            create_thumbnail([_outline_polygon(real.read_image(real_index), regions[index].reference)], real_caption),
        ]
    return gallery


def _outline_polygon(image: np.ndarray, polygon: np.ndarray) -> np.ndarray:
    """Outline `polygon` (n, 2), whose x and y are fractions of the size of `image`."""
    mask = np.zeros(image.shape[:2], np.uint8)
    cv2.fillPoly(mask, [(polygon * mask.shape[::-1]).round().astype(np.int32)], 1)
    return overlay_mask_outline(image, mask)


def _create_pair_gallery(images: Dataset, real: Dataset, verdicts: Sequence[ImageVerdict]) -> Gallery:
    """Show the images that are not copies next to their nearest real frame, by decreasing similarity."""
    real_indices = {file_name: index for index, file_name in enumerate(real.table["file_name"])}
    others = [(index, image) for index, image in enumerate(verdicts) if image.verdict != "copy"]
    ranked = sorted(others, key=lambda entry: -entry[1].similarity)
    gallery = []
    for index, image in ranked[:_PAIR_COUNT]:
        real_index = real_indices[image.nearest]
        panels = [
            letterbox_image(images.read_image(index), _THUMBNAIL_SIZE),
            letterbox_image(real.read_image(real_index), _THUMBNAIL_SIZE),
        ]
        source = real.table["source"].iat[real_index]
        caption = f"{image.verdict} · similarity {image.similarity:.2f} · {image.file_name} and {source}"
        gallery.append(create_thumbnail(panels, caption))
    return gallery


def _list_categories(images: EncodedSet, class_names: list[str]) -> list[list[str]]:
    """Return the classes of each image, or its prompts if `class_names` is empty."""
    if not class_names:
        return images.dataset.get_values("text")
    members = images.feature_set.classes
    return [[name for name in class_names if members[name][index]] for index in range(len(images.dataset))]


def _render_box_outlines(sample: Dataset, box_classes: Sequence[str]) -> np.ndarray:
    """Show the only image of `sample` with one color per class, because class names must not be shared."""
    image = sample.read_image(0)
    overlay = letterbox_image(image, _THUMBNAIL_SIZE)
    for label, *edges in letterbox_boxes(read_boxes(sample)[0], image.shape[0], image.shape[1], _THUMBNAIL_SIZE):
        left, top, right, bottom = (max(0, round(edge * _THUMBNAIL_SIZE)) for edge in edges)
        mask = np.zeros(overlay.shape[:2], np.uint8)
        # The mask value selects the color. It must be neither 0 (background) nor IGNORE_INDEX.
        mask[top:bottom, left:right] = 1 + box_classes.index(label) % (IGNORE_INDEX - 1)
        overlay = overlay_mask_outline(overlay, mask)
    return overlay
