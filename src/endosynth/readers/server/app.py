"""The study's ASGI application. It uses no external service or asset."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endosynth.io.output_directory import acquire_lock
from endosynth.io.records import read_record
from endosynth.readers.design import SECRETS_FILE, ReaderStudy, Secrets
from endosynth.readers.server.organizer_routes import create_organizer_router
from endosynth.readers.server.reader_routes import create_reader_router
from endosynth.readers.store import DATABASE_FILE, AnswerStore
from endosynth.report.rendering import render_template

logger = logging.getLogger(__name__)

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"cache-control", b"no-store, no-transform"),  # compression by a proxy would make the image sizes differ
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-robots-tag", b"noindex"),
]


@contextmanager
def open_application(directory: Path) -> Iterator[ASGIApp]:
    """Yield the application of the study in `directory`, which stays locked until the block exits."""
    study = ReaderStudy.open(directory)
    tokens = read_record(directory / SECRETS_FILE, Secrets)
    busy_message = f"{directory} is already being served. Use that server's links, or stop it first."
    with acquire_lock(directory / ".serving.lock", busy_message), closing(AnswerStore(directory)) as store:
        routes = [
            *create_reader_router(directory, study, tokens.invitation, store).routes,
            *create_organizer_router(directory, study, tokens, store).routes,
        ]
        app = FastAPI(routes=routes, openapi_url=None, redirect_slashes=False)
        asset_directory = files("endosynth.readers.server") / "assets"
        assets = {
            file.name: file.read_bytes() for file in asset_directory.iterdir() if Path(file.name).suffix in _MEDIA_TYPES
        }
        not_found_page = render_template("reader_not_found.html")

        @app.get("/assets/{name}")
        async def get_asset(name: str) -> Response:
            if name not in assets:
                raise HTTPException(404)
            return Response(assets[name], media_type=_MEDIA_TYPES[Path(name).suffix])

        @app.exception_handler(404)
        async def handle_not_found(request: Request, error: Exception) -> Response:
            return HTMLResponse(not_found_page, 404)

        @app.exception_handler(sqlite3.OperationalError)
        async def handle_write_failure(request: Request, error: Exception) -> Response:
            logger.error(f"{directory / DATABASE_FILE} cannot be written ({error}). Free some disk space to continue.")
            return JSONResponse({"detail": "The study cannot save answers right now. Tell its organizer."}, 503)

        yield _add_security_headers(app)


def _add_security_headers(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        await app(scope, receive, send_with_headers)

    return handle_request
