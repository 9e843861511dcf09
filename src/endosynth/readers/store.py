"""The SQLite database of readers and answers. It stores no names, addresses or browser details."""

import asyncio
import hashlib
import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from endosynth.errors import InputError
from endosynth.io.records import FORMAT_VERSION, check_format_version

DATABASE_FILE = "answers.sqlite"

_EVENT_COLUMNS = "reader INTEGER NOT NULL, kind TEXT NOT NULL, screen INTEGER, at REAL NOT NULL, content TEXT NOT NULL"
# Format version 2 added the table `events`, so this script also upgrades a database of version 1.
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS readers (
    id INTEGER PRIMARY KEY, token_hash TEXT NOT NULL UNIQUE, role TEXT NOT NULL, experience TEXT NOT NULL,
    screens TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS answers (
    reader INTEGER NOT NULL, screen INTEGER NOT NULL, content TEXT NOT NULL, PRIMARY KEY (reader, screen)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS reveals (
    reader INTEGER NOT NULL, screen INTEGER NOT NULL, at REAL NOT NULL, PRIMARY KEY (reader, screen)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS events ({_EVENT_COLUMNS});
CREATE INDEX IF NOT EXISTS events_by_reader ON events (reader, kind);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SELECT_READERS = "SELECT id, role, experience, screens FROM readers"


@dataclass(frozen=True)
class Reader:
    id: int
    role: str
    experience: str
    screens: list[list[str]]  # the image IDs on each screen, in this reader's order


class EventKind(StrEnum):
    ENROLLED = "enrolled"
    REVEALED = "revealed"  # the server allowed the display of a timed screen
    DISPLAYED = "displayed"  # the browser confirmed that display
    UNDONE = "undone"  # the content is the withdrawn answer
    REJECTED = "rejected"  # the content is an answer from a stale tab or a second device
    # The organizer's decisions. The content has the reason.
    EXCLUDED = "excluded"
    READMITTED = "readmitted"
    CHECK_WAIVED = "attention check waived"


DECISION_KINDS = (EventKind.EXCLUDED, EventKind.READMITTED, EventKind.CHECK_WAIVED)


@dataclass(frozen=True)
class Event:
    kind: EventKind
    screen: int | None
    timestamp: float
    content: dict[str, Any]


@dataclass(frozen=True)
class ReaderRecord:
    reader: Reader
    answers: list[dict[str, Any]]  # in screen order
    events: list[Event]  # oldest first


class AnswerStore:
    """A connection for one thread. Writes are durable only after `commit` returns."""

    def __init__(self, study_directory: Path, *, read_only: bool = False) -> None:
        """Open or create the database. With `read_only`, a database of an older format is not upgraded."""
        self._path = study_directory / DATABASE_FILE
        try:
            self._connection = sqlite3.connect(self._path, check_same_thread=False)
            version = self._connection.execute("PRAGMA user_version").fetchone()[0]
            has_events_table = bool(self._connection.execute("PRAGMA table_info(events)").fetchall())
            if version <= FORMAT_VERSION and not has_events_table:
                if read_only and version > 0:  # version 0 is an empty database
                    self._connection.execute(f"CREATE TEMP TABLE events ({_EVENT_COLUMNS})")
                else:
                    self._connection.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
            self._connection.execute("PRAGMA synchronous = FULL")
        except sqlite3.DatabaseError as error:
            message = f"{self._path} cannot be opened ({error}). Check its permissions, or restore it."
            raise InputError(message) from None
        if version > FORMAT_VERSION:
            self.close()
        check_format_version(version, self._path)
        self._readers_by_token_hash: dict[str, Reader] = {}
        self._pending_commit: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._connection.close()

    async def commit(self) -> None:
        """Wait until all previous writes are on disk. Concurrent requests share one flush."""
        if self._pending_commit is None:
            self._pending_commit = asyncio.create_task(self._flush_writes())
        await asyncio.shield(self._pending_commit)

    async def _flush_writes(self) -> None:
        self._pending_commit = None
        try:
            self._connection.commit()
        except sqlite3.Error:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        self._connection.rollback()
        self._readers_by_token_hash.clear()  # the cache may hold a reader whose enrollment was not committed

    def _execute_write(self, statement: str, values: Sequence[object]) -> None:
        try:
            self._connection.execute(statement, values)
        except sqlite3.Error as error:
            # A full disk can roll back the whole transaction, so requests that await its commit must fail too.
            if self._pending_commit is not None:
                self._pending_commit.cancel(str(error))
                self._pending_commit = None
            self._roll_back()
            raise

    def add_reader(self, token: str, role: str, experience: str, screens: list[list[str]]) -> None:
        """Add a reader. Only the hash of `token` is stored."""
        values = (_hash_token(token), role, experience, json.dumps(screens))
        self._execute_write("INSERT INTO readers VALUES (NULL, ?, ?, ?, ?)", values)
        reader_id = self._connection.execute("SELECT last_insert_rowid()").fetchone()[0]
        self.add_event(reader_id, EventKind.ENROLLED)

    def has_reader(self, reader_id: int) -> bool:
        return self._connection.execute("SELECT 1 FROM readers WHERE id = ?", (reader_id,)).fetchone() is not None

    def count_readers(self) -> int:
        return self._connection.execute("SELECT count(*) FROM readers").fetchone()[0]

    def find_reader(self, token: str) -> Reader | None:
        token_hash = _hash_token(token)
        if token_hash not in self._readers_by_token_hash:
            row = self._connection.execute(f"{_SELECT_READERS} WHERE token_hash = ?", (token_hash,)).fetchone()
            if row is None:
                return None
            self._readers_by_token_hash[token_hash] = _parse_reader(row)
        return self._readers_by_token_hash[token_hash]

    def get_current_screen(self, reader: Reader) -> int:
        """Return the index of the first screen that `reader` has not answered."""
        query = "SELECT coalesce(max(screen) + 1, 0) FROM answers WHERE reader = ?"
        return self._connection.execute(query, (reader.id,)).fetchone()[0]

    def add_answer(self, reader: Reader, screen: int, content: Mapping[str, Any]) -> None:
        values = (reader.id, screen, json.dumps({**content, "timestamp": time.time()}))
        self._execute_write("INSERT INTO answers VALUES (?, ?, ?)", values)

    def get_answer(self, reader: Reader, screen: int) -> dict[str, Any]:
        query = "SELECT content FROM answers WHERE reader = ? AND screen = ?"
        return json.loads(self._connection.execute(query, (reader.id, screen)).fetchone()[0])

    def withdraw_answer(self, reader: Reader, screen: int) -> None:
        """Move the answer to the event log, which reopens `screen`."""
        self.add_event(reader.id, EventKind.UNDONE, screen, self.get_answer(reader, screen))
        self._execute_write("DELETE FROM answers WHERE reader = ? AND screen = ?", (reader.id, screen))

    def add_event(
        self, reader_id: int, kind: EventKind, screen: int | None = None, content: Mapping[str, Any] | None = None
    ) -> None:
        values = (reader_id, kind.value, screen, time.time(), json.dumps(content or {}))
        self._execute_write("INSERT INTO events VALUES (?, ?, ?, ?, ?)", values)

    def list_event_screens(self, reader: Reader, kind: EventKind) -> list[int]:
        """Return the screen index of each of the reader's events of `kind`."""
        query = "SELECT screen FROM events WHERE reader = ? AND kind = ?"
        return [screen for (screen,) in self._connection.execute(query, (reader.id, kind.value))]

    def record_reveal(self, reader: Reader, screen: int) -> None:
        """Start or restart the clock of a timed screen."""
        self._execute_write("INSERT OR REPLACE INTO reveals VALUES (?, ?, ?)", (reader.id, screen, time.time()))
        self.add_event(reader.id, EventKind.REVEALED, screen)

    def get_reveal_time(self, reader: Reader, screen: int) -> float | None:
        query = "SELECT at FROM reveals WHERE reader = ? AND screen = ?"
        row = self._connection.execute(query, (reader.id, screen)).fetchone()
        return row[0] if row else None

    def read_records(self) -> list[ReaderRecord]:
        """Return every reader's answers and events, in order of enrollment."""
        answers_by_reader: dict[int, list[dict[str, Any]]] = defaultdict(list)
        events_by_reader: dict[int, list[Event]] = defaultdict(list)
        try:
            answer_rows = self._connection.execute("SELECT reader, content FROM answers ORDER BY reader, screen")
            for reader_id, content in answer_rows:
                answers_by_reader[reader_id].append(json.loads(content))
            event_rows = self._connection.execute("SELECT reader, kind, screen, at, content FROM events ORDER BY rowid")
            for reader_id, kind, screen, timestamp, content in event_rows:
                events_by_reader[reader_id].append(Event(EventKind(kind), screen, timestamp, json.loads(content)))
            readers = [_parse_reader(row) for row in self._connection.execute(f"{_SELECT_READERS} ORDER BY id")]
        except (sqlite3.DatabaseError, ValueError) as error:
            raise InputError(f"{self._path} is damaged ({error}). Restore it from a backup.") from None
        return [ReaderRecord(reader, answers_by_reader[reader.id], events_by_reader[reader.id]) for reader in readers]


def _parse_reader(row: Sequence[Any]) -> Reader:
    reader_id, role, experience, screens = row
    return Reader(reader_id, role, experience, json.loads(screens))


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
