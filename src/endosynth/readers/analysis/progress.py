"""The progress of each reader, and whether their answers are included in the analysis."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from endosynth.readers.design import StudyImage
from endosynth.readers.store import DECISION_KINDS, EventKind, ReaderRecord

# Values of the `left_out` column. They appear in the shareable report, unlike the reason that the organizer enters.
UNFINISHED = "unfinished"
FAILED_ATTENTION_CHECK = "failed attention check"
EXCLUDED_BY_ORGANIZER = "organizer's decision"


@dataclass(frozen=True)
class Decision:
    kind: EventKind
    time: datetime
    reason: str


@dataclass(frozen=True)
class ReaderProgress:
    id: int
    role: str
    experience: str
    answered_count: int
    screen_count: int
    start_time: datetime | None  # version 0.1.0 stored no times
    last_activity_time: datetime | None
    failed_attention_check: bool
    undo_count: int
    rejected_count: int  # answers from a stale tab or a second device
    decisions: list[Decision]  # the organizer's, oldest first

    @property
    def name(self) -> str:
        return f"reader-{self.id:03d}"

    @property
    def exclusion_reason(self) -> str:
        """The reader's value in the `left_out` column, which is "" if they are included."""
        kinds = [decision.kind for decision in self.decisions]
        exclusion_kinds = [kind for kind in kinds if kind != EventKind.CHECK_WAIVED]
        if exclusion_kinds and exclusion_kinds[-1] == EventKind.EXCLUDED:
            return EXCLUDED_BY_ORGANIZER
        if self.failed_attention_check and EventKind.CHECK_WAIVED not in kinds:
            return FAILED_ATTENTION_CHECK
        return UNFINISHED if self.answered_count < self.screen_count else ""

    @property
    def readmission_kind(self) -> EventKind | None:
        """The decision that would lift the current exclusion, or None if there is none to lift."""
        kinds = {EXCLUDED_BY_ORGANIZER: EventKind.READMITTED, FAILED_ATTENTION_CHECK: EventKind.CHECK_WAIVED}
        return kinds.get(self.exclusion_reason)


def summarize_progress(record: ReaderRecord, items_by_id: Mapping[str, StudyImage]) -> ReaderProgress:
    reader_events = [event for event in record.events if event.kind not in DECISION_KINDS]
    event_counts = Counter(event.kind for event in reader_events)
    start_timestamp = next((event.timestamp for event in reader_events if event.kind == EventKind.ENROLLED), None)
    timestamps = [event.timestamp for event in reader_events]
    timestamps += [answer["timestamp"] for answer in record.answers if "timestamp" in answer]
    return ReaderProgress(
        id=record.reader.id,
        role=record.reader.role,
        experience=record.reader.experience,
        answered_count=len(record.answers),
        screen_count=len(record.reader.screens),
        start_time=None if start_timestamp is None else _to_local_time(start_timestamp),
        last_activity_time=_to_local_time(max(timestamps)) if timestamps else None,
        failed_attention_check=_has_failed_attention_check(record, items_by_id),
        undo_count=event_counts[EventKind.UNDONE],
        rejected_count=event_counts[EventKind.REJECTED],
        decisions=[
            Decision(event.kind, _to_local_time(event.timestamp), event.content["reason"])
            for event in record.events
            if event.kind in DECISION_KINDS
        ],
    )


def _has_failed_attention_check(record: ReaderRecord, items_by_id: Mapping[str, StudyImage]) -> bool:
    return any(
        items_by_id[image_id].is_attention_check and answer != items_by_id[image_id].truth
        for image_ids, content in zip(record.reader.screens, record.answers, strict=False)
        if content.get("displayed", True)
        for image_id, answer in zip(image_ids, content["answers"], strict=True)
    )


def _to_local_time(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC).astimezone()
