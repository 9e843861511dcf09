"""The readers' routes. No response depends on an image's ground truth, apart from its pixels."""

import secrets
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import Field

from endosynth.readers.design import (
    EXPERIENCE_LEVELS,
    MAX_NOTE_LENGTH,
    MAX_RATING,
    MAX_READER_COUNT,
    ROLES,
    ReaderStudy,
    get_image_path,
)
from endosynth.readers.server.links import check_secret
from endosynth.readers.server.request_bodies import parse_json_body
from endosynth.readers.server.session import Answer, ReaderSession
from endosynth.readers.store import AnswerStore
from endosynth.report.rendering import render_template
from endosynth.schema import FrozenModel

_TOKEN_BYTES = 18  # 24 URL-safe characters, the minimum length of `_EnrollmentRequest.token`


class _EnrollmentRequest(FrozenModel):
    consent: bool
    role: str
    experience: str
    # The browser chooses the token, so that a retry after a lost response does not enroll a second reader.
    token: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{24,64}$")] | None = None


class _ScreenRequest(FrozenModel):
    screen: int


class _UndoRequest(_ScreenRequest):
    revision: int


def create_reader_router(directory: Path, study: ReaderStudy, invitation: str, store: AnswerStore) -> APIRouter:
    """The handlers are coroutines that never await between a check and its write, so they need no lock."""
    router = APIRouter()
    design = study.design
    # Served from memory, so that neither file dates nor read times can differ between classes.
    images = {item.id: get_image_path(directory, item.id).read_bytes() for item in study.items}
    page_values = {"design": design, "classes": study.classes, "image_shape": study.image_shape}
    welcome_page = render_template(
        "reader_welcome.html",
        **page_values,
        screen_count=len(study.sample_screens(np.random.default_rng(0))),
        roles=ROLES,
        experience_levels=EXPERIENCE_LEVELS,
    )
    task_page = render_template(
        "reader_task.html", **page_values, max_rating=MAX_RATING, max_note_length=MAX_NOTE_LENGTH
    )

    def open_session(token: str) -> ReaderSession:
        reader = store.find_reader(token)
        if reader is None:
            raise HTTPException(404)
        return ReaderSession(store, reader, design.time_limit)

    # The two busiest endpoints are Starlette routes, which skip FastAPI's parameter validation.
    @router.route("/read/{token}/answer", ["POST"])
    async def submit_answer(request: Request) -> Response:
        session = open_session(request.path_params["token"])
        answer = await parse_json_body(request, Answer)
        screens = session.reader.screens
        if answer.screen >= len(screens):
            raise HTTPException(409, "That screen does not exist. Reload the page.")
        if not _is_valid_answer(answer, study, tile_count=len(screens[answer.screen])):
            raise HTTPException(422, "The answer does not match this study's questions. Reload the page.")
        is_accepted = session.submit_answer(answer)
        await store.commit()
        if not is_accepted:
            raise HTTPException(409, "That screen is not the open one. Another tab or device may have answered it.")
        return JSONResponse(session.get_state())

    @router.route("/read/{token}/image/{screen:int}/{tile:int}", ["GET"])
    async def get_image(request: Request) -> Response:
        """The URL holds an index into the reader's order, never an image ID."""
        session = open_session(request.path_params["token"])
        screen = request.path_params["screen"]
        tile = request.path_params["tile"]
        if not session.can_load_images(screen) or tile >= len(session.reader.screens[screen]):
            raise HTTPException(404)
        return Response(images[session.reader.screens[screen][tile]], media_type="image/png")

    @router.post("/read/{token}/undo")
    async def undo_answer(token: str, request: Request) -> Response:
        session = open_session(token)
        undo = await parse_json_body(request, _UndoRequest)
        is_undone = session.undo_answer(undo.screen, undo.revision)
        await store.commit()
        if not is_undone:
            raise HTTPException(409, "That answer can no longer be undone.")
        return JSONResponse(session.get_state())

    @router.post("/read/{token}/reveal")
    async def reveal_screen(token: str, request: Request) -> Response:
        session = open_session(token)
        reveal = await parse_json_body(request, _ScreenRequest)
        state = session.reveal_screen(reveal.screen)
        await store.commit()
        return JSONResponse(state)

    @router.post("/read/{token}/displayed")
    async def confirm_display(token: str, request: Request) -> Response:
        session = open_session(token)
        confirmation = await parse_json_body(request, _ScreenRequest)
        session.confirm_display(confirmation.screen)
        await store.commit()
        return JSONResponse(session.get_state())

    @router.get("/read/{token}/state")
    async def get_state(token: str) -> Response:
        return JSONResponse(open_session(token).get_state())

    @router.get("/read/{token}")
    async def get_task_page(token: str) -> Response:
        open_session(token)
        return HTMLResponse(task_page)

    @router.get("/join/{secret}")
    async def get_welcome_page(secret: str) -> Response:
        check_secret(secret, invitation)
        return HTMLResponse(welcome_page)

    @router.post("/join/{secret}")
    async def enroll_reader(secret: str, request: Request) -> Response:
        check_secret(secret, invitation)
        enrollment = await parse_json_body(request, _EnrollmentRequest)
        if not enrollment.consent or enrollment.role not in ROLES or enrollment.experience not in EXPERIENCE_LEVELS:
            raise HTTPException(422, "Give your consent, and choose a role and your experience from the lists.")
        token = enrollment.token or secrets.token_urlsafe(_TOKEN_BYTES)
        if store.find_reader(token) is None:
            if store.count_readers() >= MAX_READER_COUNT:
                raise HTTPException(403, f"This study is full: it has {MAX_READER_COUNT} readers.")
            screens = study.sample_screens(np.random.default_rng())  # unseeded, so that the order cannot be predicted
            store.add_reader(token, enrollment.role, enrollment.experience, screens)
        await store.commit()
        return JSONResponse({"token": token})

    return router


def _is_valid_answer(answer: Answer, study: ReaderStudy, tile_count: int) -> bool:
    design = study.design
    return (
        len(answer.answers) == tile_count
        and set(answer.answers) <= set(study.classes)
        and (answer.confidence is not None) == design.confidence
        and set(answer.ratings) == set(design.ratings)
        and (design.notes or not answer.note)
    )
