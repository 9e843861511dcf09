"""What the report states about the design and the conduct of a served study."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from endosynth.readers.analysis.progress import ReaderProgress
from endosynth.readers.analysis.responses import NOT_DISPLAYED
from endosynth.readers.analysis.results import StudyMethods
from endosynth.readers.design import EXPERIENCE_LEVELS, ReaderStudy


def describe_methods(study: ReaderStudy, included_readers: Sequence[ReaderProgress]) -> StudyMethods:
    experience_counts = Counter(reader.experience for reader in included_readers)
    height, width = study.image_shape
    return StudyMethods(
        design=study.design.layout,
        images=study.count_images_by_class(),
        generators=study.count_images_by_generator(),
        image_width=width,
        image_height=height,
        outline=study.outline,
        time_limit=study.design.time_limit,
        attention_check=study.design.attention_check,
        roles=dict(Counter(sorted(reader.role for reader in included_readers)).most_common()),
        experience={level: experience_counts[level] for level in EXPERIENCE_LEVELS if level in experience_counts},
    )


def list_study_caveats(
    study: ReaderStudy, answers: pd.DataFrame, included_readers: Sequence[ReaderProgress]
) -> Iterator[str]:
    """Yield the deviations from the protocol. `answers` has all rows of `included_readers`."""
    screens = answers.drop_duplicates(["reader", "screen"])
    counts = {
        "Readers whom the organizer readmitted after a failed attention check": sum(
            reader.failed_attention_check for reader in included_readers
        ),
        "Timed screens excluded because their display was not confirmed": (screens["left_out"] == NOT_DISPLAYED).sum(),
        "Timed screens revealed again after an interruption": (
            (pd.to_numeric(screens["reveal_count"]) > 1).sum() if study.design.time_limit else 0
        ),
        "Screens answered again after an undo": (screens["undo_count"] != "0").sum(),
        "Conflicting answers from a second tab or device, which are not counted": sum(
            reader.rejected_count for reader in included_readers
        ),
    }
    for description, count in counts.items():
        if count:
            yield f"{description}: {count}."
    if study.uses_starter:
        yield (
            "A generator is a starter that was not fine-tuned on these data. If the real frames come from another "
            "recorder, readers may have recognized its color or sharpness."
        )
    if study.uses_test:
        yield "The real images were sampled from the test split too, so tuning a generator on these results leaks it."
