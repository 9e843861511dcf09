"""The answers of a study as a table of strings, with one row for each reader and image."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from endosynth.errors import InputError
from endosynth.io.spreadsheets import escape_formula
from endosynth.readers.analysis.progress import UNFINISHED, ReaderProgress, summarize_progress
from endosynth.readers.design import GRID_TILE_COUNT, ReaderStudy, StudyImage
from endosynth.readers.store import DATABASE_FILE, AnswerStore, EventKind, ReaderRecord

REQUIRED_COLUMNS = ("reader", "image", "truth", "answer")
OPTIONAL_COLUMNS = ("group", "generator", "site", "note", "patient", "left_out")
RATING_PREFIX = "rating_"
NOT_DISPLAYED = "image not displayed"  # the `left_out` value of an answer to a timed screen that never appeared


def load_responses(study_directory: Path, study: ReaderStudy) -> tuple[pd.DataFrame, list[ReaderProgress]]:
    """Return the table of answers, without attention checks, and the progress of each reader."""
    records = []
    if (study_directory / DATABASE_FILE).exists():
        with closing(AnswerStore(study_directory, read_only=True)) as store:
            records = store.read_records()
    items_by_id = {item.id: item for item in study.items}
    # A group name can be a patient's name, so the table has a pseudonym instead.
    patients = dict.fromkeys(item.patient for item in study.items if item.patient)
    pseudonyms = {patient: f"patient-{number}" for number, patient in enumerate(patients, start=1)}

    readers = [summarize_progress(record, items_by_id) for record in records]
    rows = [
        row
        for record, progress in zip(records, readers, strict=True)
        for row in _iterate_rows(record, progress, items_by_id, pseudonyms)
    ]
    columns = [*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS, "role", "screen", "seconds"]
    if study.design.confidence:
        columns.append("confidence")
    columns += [RATING_PREFIX + name for name in study.design.ratings]
    columns.append("undo_count")
    if study.design.time_limit:
        columns.append("reveal_count")
    return pd.DataFrame(rows, columns=columns, dtype=object).fillna("").astype(str), readers


def is_grid_table(answers: pd.DataFrame) -> bool:
    """Return whether the rows are tiles of grids, in which case confidence and time belong to a whole screen."""
    if "screen" not in answers:
        return False
    return answers[answers["screen"] != ""].groupby(["reader", "screen"]).size().max() == GRID_TILE_COUNT


def select_included_answers(
    answers: pd.DataFrame,
    source: Path,
    *,
    enrolled_readers: list[ReaderProgress] | None = None,
    include_unfinished: bool = False,
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the rows to analyze, and the number of excluded readers by reason.

    `enrolled_readers` lists all readers of a served study, including those without any answer.
    """
    included = answers[answers["left_out"].isin(["", UNFINISHED] if include_unfinished else [""])]
    if enrolled_readers is None:
        reasons_by_reader = answers.groupby("reader")["left_out"].first().to_dict()
    else:
        reasons_by_reader = {reader.name: reader.exclusion_reason or NOT_DISPLAYED for reader in enrolled_readers}
    included_readers = set(included["reader"])
    reason_counts = Counter(reason for name, reason in reasons_by_reader.items() if name not in included_readers)
    exclusion_counts = dict(sorted(reason_counts.items()))
    if included.empty:
        message = f"{source} has no answers to analyze yet"
        if exclusion_counts:
            reasons = ", ".join(f"{reason}: {count}" for reason, count in exclusion_counts.items())
            message += f" (excluded readers, {reasons})"
        message += ". Wait for a reader to finish"
        if (answers["left_out"] == UNFINISHED).any():
            message += ", or pass --include-unfinished"
        raise InputError(f"{message}.")
    return included.reset_index(drop=True), exclusion_counts


def encode_answers_csv(answers: pd.DataFrame) -> bytes:
    """Encode for spreadsheets: formulas are escaped, and a byte-order mark identifies UTF-8."""
    return answers.map(escape_formula).to_csv(index=False, quoting=csv.QUOTE_ALL).encode("utf-8-sig")


def _iterate_rows(
    record: ReaderRecord,
    progress: ReaderProgress,
    items_by_id: Mapping[str, StudyImage],
    pseudonyms: Mapping[str, str],
) -> Iterator[dict[str, Any]]:
    event_counts = Counter((event.kind, event.screen) for event in record.events)
    for screen, (image_ids, content) in enumerate(zip(record.reader.screens, record.answers, strict=False)):
        note = content["note"].strip()
        screen_columns = {
            "reader": progress.name,
            "group": progress.experience,
            "role": progress.role,
            "left_out": progress.exclusion_reason if content.get("displayed", True) else NOT_DISPLAYED,
            "screen": screen + 1,
            "seconds": content["seconds"],
            "confidence": content["confidence"],
            "note": f"(on the whole grid) {note}" if note and len(image_ids) > 1 else note,
            "undo_count": event_counts[EventKind.UNDONE, screen],
            "reveal_count": event_counts[EventKind.REVEALED, screen] or None,  # version 0.1.0 did not count them
            **{RATING_PREFIX + name: value for name, value in content["ratings"].items()},
        }
        for image_id, answer in zip(image_ids, content["answers"], strict=True):
            item = items_by_id[image_id]
            if not item.is_attention_check:
                yield screen_columns | {
                    "image": item.id,
                    "truth": item.truth,
                    "answer": answer,
                    "generator": item.generator,
                    "site": item.site,
                    "patient": pseudonyms.get(item.patient),
                }
