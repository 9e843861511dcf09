"""The result of `readers create`, including the number of readers that the study needs."""

from pathlib import Path

from endosynth.readers.design import IMAGE_DIRECTORY, MAX_READER_COUNT, ReaderStudy, ScreenLayout
from endosynth.report.result import Result
from endosynth.report.thumbnails import Gallery, load_first_thumbnails
from endosynth.schema import FrozenModel
from endosynth.stats.reader_precision import compute_required_readers

_ALTERNATIVE_IMAGE_COUNTS = (50, 100, 200, 400, 800, 1600)  # real plus generated images
_MAX_ALTERNATIVES = 3


class StudySize(FrozenModel):
    images: int  # real and generated
    readers: int | None  # None if no number of readers reaches the precision with these images


class CreatedStudy(Result):
    path: Path
    design: ScreenLayout
    images: dict[str, int]  # by class
    generators: dict[str, int]
    real_groups: int  # the number of patients, videos or clusters that the real frames come from
    image_size: int  # the longer side, in pixels
    image_shape: tuple[int, int]  # height and width
    precision: float  # the requested half-width of the 95% CI of the balanced accuracy
    required_size: StudySize  # for that precision, with this study's images
    alternatives: tuple[StudySize, ...]
    max_per_class: int  # the most images per class that the input datasets can supply
    notice: str

    @property
    def needed(self) -> StudySize:
        """The name of `required_size` in version 0.1.0."""
        return self.required_size

    def __str__(self) -> str:
        image_counts = ", ".join(f"{count} {truth}" for truth, count in self.images.items())
        reader_count = self.required_size.readers
        requirement = f"about {reader_count} readers" if reader_count else "more images than these"
        height, width = self.image_shape
        lines = [
            f"Created a {self.design} study: {image_counts}, each {width} × {height} pixels.",
            f"The real images come from {self.real_groups} patients, videos or clusters.",
            f"To estimate accuracy within ±{100 * self.precision:g} points, you need {requirement}.",
        ]
        if self.alternatives:
            options = [f"{size.readers} readers with --per-class {size.images // 2}" for size in self.alternatives]
            lines.append(f"Larger studies would need about {'; '.join(options)}.")
        if any(size.images > 2 * self.max_per_class for size in self.alternatives):
            lines.append(
                f"These datasets supply at most {self.max_per_class} images per class. For more, generate more images "
                "or add held-out frames, such as the test split with --use-test."
            )
        return "\n".join(lines)

    def _render_page(self) -> str:
        return self._render_summary(f"{self}\n{self.notice}")

    def _get_thumbnails(self, directory: Path) -> Gallery:
        return load_first_thumbnails(directory / IMAGE_DIRECTORY)


def summarize_study(directory: Path, precision: float, max_per_class: int) -> CreatedStudy:
    study = ReaderStudy.open(directory)
    items = [item for item in study.items if not item.is_attention_check]
    class_counts = study.count_images_by_class()
    image_count = 2 * class_counts["real"]  # the primary endpoint compares the real class with one other class
    larger_sizes = [_plan_size(count, precision) for count in _ALTERNATIVE_IMAGE_COUNTS if count > image_count]
    if study.phantom:
        notice = "The real class is a rendered phantom, so readers will see no frames of patients."
    else:
        patient_image_count = sum(bool(item.patient) for item in items)
        notice = (
            f"Real frames will be shown to readers: anyone with the invitation link sees {patient_image_count} images "
            "of patients. Make sure that your consent and ethics approval cover this."
        )
    return CreatedStudy(
        path=directory,
        design=study.design.layout,
        images=class_counts,
        generators=study.count_images_by_generator(),
        real_groups=len({item.patient for item in items if item.truth == "real"}),
        image_size=study.image_size,
        image_shape=study.image_shape,
        precision=precision,
        required_size=_plan_size(image_count, precision),
        alternatives=tuple(size for size in larger_sizes if size.readers)[:_MAX_ALTERNATIVES],
        max_per_class=max_per_class,
        notice=notice,
    )


def _plan_size(image_count: int, precision: float) -> StudySize:
    return StudySize(images=image_count, readers=compute_required_readers(precision, image_count, MAX_READER_COUNT))
