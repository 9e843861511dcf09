"""The state transitions of one reader: answering, undoing, and revealing timed screens.

Every transition is idempotent, because a browser repeats a request whose response was lost.
"""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from endosynth.readers.design import MAX_NOTE_LENGTH, MAX_RATING
from endosynth.readers.store import AnswerStore, EventKind, Reader
from endosynth.schema import FrozenModel

_Rating = Annotated[int, Field(ge=1, le=MAX_RATING)]
_DECISION_FIELDS = ("answers", "confidence", "ratings", "note")


class Answer(FrozenModel):
    screen: Annotated[int, Field(ge=0)]
    answers: tuple[str, ...]  # one for each image on the screen
    confidence: _Rating | None = None
    ratings: dict[str, _Rating] = Field(default_factory=dict)
    note: Annotated[str, Field(max_length=MAX_NOTE_LENGTH)] = ""
    seconds: Annotated[float, Field(ge=0)] | None = None
    revision: int | None = None  # from the state that the browser displayed
    displayed: bool = False  # confirms the display of a timed screen, if the separate confirmation was lost


@dataclass(frozen=True)
class ReaderSession:
    """Writes go to `store`, and the caller commits them."""

    store: AnswerStore
    reader: Reader
    time_limit: float | None

    def get_state(self) -> dict[str, Any]:
        """Return the state that the browser displays. `revision` counts undos, and so identifies stale requests."""
        screen = self.store.get_current_screen(self.reader)
        undone_screens = self.store.list_event_screens(self.reader, EventKind.UNDONE)
        seconds_left = self._get_remaining_seconds(screen)
        # Only the furthest answer can be undone, and not after the clock of the next screen has started.
        can_undo = screen > max(undone_screens, default=0) and seconds_left is None
        return {
            "screen": screen,
            "screens": len(self.reader.screens),
            "seconds_left": seconds_left,
            "revision": len(undone_screens),
            "can_undo": can_undo,
        }

    def can_load_images(self, screen: int) -> bool:
        """Allow only the current and the next screen, and no screen whose time limit has passed."""
        offset = screen - self.store.get_current_screen(self.reader)
        return offset in (0, 1) and screen < len(self.reader.screens) and self._get_remaining_seconds(screen) != 0

    def submit_answer(self, answer: Answer) -> bool:
        """Store `answer`, and return whether it is the answer that counts. A rejected answer is logged as an event."""
        state = self.get_state()
        content = answer.model_dump(mode="json", include={*_DECISION_FIELDS, "seconds"})
        if answer.screen == state["screen"] and answer.revision in (None, state["revision"]):
            if answer.displayed:
                self.confirm_display(answer.screen)
            is_displayed = self.time_limit is None or self._is_display_confirmed(answer.screen)
            self.store.add_answer(self.reader, answer.screen, content | {"displayed": is_displayed})
            return True
        if answer.screen < state["screen"]:
            stored = self.store.get_answer(self.reader, answer.screen)
            if all(stored[field] == content[field] for field in _DECISION_FIELDS):
                return True
        self.store.add_event(self.reader.id, EventKind.REJECTED, answer.screen, content)
        return False

    def undo_answer(self, screen: int, revision: int) -> bool:
        """Withdraw the answer to `screen`, and return whether that screen is now open."""
        state = self.get_state()
        if state["can_undo"] and screen == state["screen"] - 1 and revision == state["revision"]:
            self.store.withdraw_answer(self.reader, screen)
            return True
        return screen == state["screen"]

    def reveal_screen(self, screen: int) -> dict[str, Any]:
        """Start the clock of a timed screen, or restart it if its display was never confirmed. Return the state."""
        state = self.get_state()
        is_open = screen == state["screen"] and screen < state["screens"]
        if self.time_limit is None or not is_open or self._is_display_confirmed(screen):
            return state
        self.store.record_reveal(self.reader, screen)
        return state | {"seconds_left": self.time_limit, "can_undo": False}

    def confirm_display(self, screen: int) -> None:
        if self.time_limit is None or not 0 <= screen < len(self.reader.screens):
            return
        if self.store.get_reveal_time(self.reader, screen) is not None and not self._is_display_confirmed(screen):
            self.store.add_event(self.reader.id, EventKind.DISPLAYED, screen)

    def _is_display_confirmed(self, screen: int) -> bool:
        return screen in self.store.list_event_screens(self.reader, EventKind.DISPLAYED)

    def _get_remaining_seconds(self, screen: int) -> float | None:
        """Return None until a timed screen was displayed. The server keeps the time, so a reload does not reset it."""
        if self.time_limit is None:
            return None
        reveal_time = self.store.get_reveal_time(self.reader, screen)
        if reveal_time is None or not self._is_display_confirmed(screen):
            return None
        return max(0.0, reveal_time + self.time_limit - time.time())
