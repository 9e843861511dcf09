"""The organizer's routes: progress, exclusion and readmission of readers, current results, and the CSV download."""

from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import Field, StringConstraints

from endosynth.errors import InputError
from endosynth.readers.analysis.analyze import load_detected_images, score_study
from endosynth.readers.analysis.responses import encode_answers_csv, load_responses
from endosynth.readers.design import MAX_READER_COUNT, MAX_REASON_LENGTH, ReaderStudy, Secrets
from endosynth.readers.server.links import check_secret
from endosynth.readers.server.request_bodies import parse_form_body
from endosynth.readers.store import DECISION_KINDS, AnswerStore, EventKind
from endosynth.report.reader_pages import render_organizer_page
from endosynth.schema import FrozenModel


class _DecisionRequest(FrozenModel):
    reader: Annotated[int, Field(ge=1, le=MAX_READER_COUNT)]
    kind: EventKind
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_REASON_LENGTH)]


def create_organizer_router(directory: Path, study: ReaderStudy, tokens: Secrets, store: AnswerStore) -> APIRouter:
    """The GET handlers open their own connection and run in threads, so that they never block readers."""
    router = APIRouter()
    plotting_lock = Lock()  # matplotlib's style is global
    links = {"invitation": f"..{tokens.invitation_path}", "download": f"{tokens.organizer}/answers.csv"}

    @router.get("/organiser/{secret}")
    def get_overview(secret: str) -> Response:
        check_secret(secret, tokens.organizer)
        answers, readers = load_responses(directory, study)
        page_values = {"links": links, "now": datetime.now(UTC).astimezone(), "max_reason_length": MAX_REASON_LENGTH}
        try:
            results = score_study(directory, study, answers, readers)
        except InputError:  # no reader has finished yet
            return HTMLResponse(render_organizer_page(readers, None, {}, **page_values))
        image_uris = load_detected_images(directory, results)
        with plotting_lock:
            page = render_organizer_page(readers, results.model_dump(mode="json"), image_uris, **page_values)
        return HTMLResponse(page)

    @router.post("/organiser/{secret}")
    async def record_decision(secret: str, request: Request) -> Response:
        check_secret(secret, tokens.organizer)
        decision = await parse_form_body(request, _DecisionRequest)
        if decision.kind not in DECISION_KINDS or not store.has_reader(decision.reader):
            raise HTTPException(422, f"Reader {decision.reader} cannot be {decision.kind}. Reload the page.")
        store.add_event(decision.reader, decision.kind, content={"reason": decision.reason})
        await store.commit()
        return RedirectResponse(f"./{tokens.organizer}#reader-{decision.reader}", 303)

    @router.get("/organiser/{secret}/answers.csv")
    def download_answers(secret: str) -> Response:
        check_secret(secret, tokens.organizer)
        answers, _ = load_responses(directory, study)
        headers = {"Content-Disposition": 'attachment; filename="answers.csv"'}
        return Response(encode_answers_csv(answers), media_type="text/csv", headers=headers)

    return router
