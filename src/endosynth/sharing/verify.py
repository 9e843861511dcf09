"""`endosynth verify`: check images for the watermark and the metadata that mark them as generated."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from endosynth.errors import InputError
from endosynth.imaging.watermark.metadata import read_source_metadata
from endosynth.imaging.watermark.spread_spectrum import DETECTION_THRESHOLD, compute_watermark_score
from endosynth.io.file_tree import IMAGE_SUFFIXES
from endosynth.io.images import InvalidFileError, read_image
from endosynth.progress import track
from endosynth.report.result import Result, Table, command
from endosynth.schema import FrozenModel


class ImageVerification(FrozenModel):
    path: Path
    marked: bool  # by the watermark or the metadata; False does not imply that the image is real
    watermark: bool
    watermark_score: float
    source_type: str | None  # the IPTC digital source type

    def format_status(self) -> str:
        status = "generated" if self.marked else "no mark"
        return f"{status} (watermark: {'yes' if self.watermark else 'no'}; source type: {self.source_type or 'none'})"


class VerificationResult(Result):
    marked: int  # the number of marked images
    images: tuple[ImageVerification, ...]

    def __str__(self) -> str:
        lines = [f"  {row['images']} {row['status']}" for row in self._count_statuses()]
        return "\n".join([self._format_total(), *lines])

    def _render_page(self) -> str:
        return self._render_summary(self._format_total(), self._count_statuses())

    def _format_total(self) -> str:
        return f"Marked: {self.marked:,} of {len(self.images):,}. An image without a mark is not necessarily real."

    def _count_statuses(self) -> Table:
        status_counts = Counter(image.format_status() for image in self.images)
        return [{"images": f"{count:,}", "status": status} for status, count in status_counts.most_common()]


@command
def verify(*images: str | Path | Sequence[str | Path]) -> VerificationResult:
    """Detect the watermark and read the source type metadata of images.

    Args:
        images: Image files, directories, or lists of them. A directory is searched recursively, except for its `masks`
            or `labelsTr` subdirectory.
    """
    files = []
    for argument in images:
        paths = [argument] if isinstance(argument, str | Path) else argument
        for path in paths:
            files += _list_image_files(Path(path))
    results = tuple(_verify_image(file) for file in track(files, "Verifying images"))
    return VerificationResult(marked=sum(result.marked for result in results), images=results)


def _list_image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in IMAGE_SUFFIXES
        and file.is_file()
        and not file.name.startswith(".")
        and file.relative_to(path).parts[0] not in ("masks", "labelsTr")
    ]
    if not files:
        raise InputError(f"{path} contains no images. Pass image files, or a directory of images.")
    return files


def _verify_image(path: Path) -> ImageVerification:
    try:
        score = compute_watermark_score(read_image(path, str(path)))
    except InvalidFileError as error:
        raise InputError(str(error)) from None
    is_watermarked = score >= DETECTION_THRESHOLD
    metadata = read_source_metadata(path)
    return ImageVerification(
        path=path,
        marked=is_watermarked or metadata.is_generated,
        watermark=is_watermarked,
        watermark_score=round(score, 2),
        source_type=metadata.source_type,
    )
