"""Parsing and validation of request bodies."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request
from pydantic import ValidationError

from endosynth.schema import FrozenModel

_MAX_BODY_BYTES = 16_384


async def parse_json_body[R: FrozenModel](request: Request, request_type: type[R]) -> R:
    body = await _read_body(request)
    with _translate_validation_error():
        return request_type.model_validate_json(body)


async def parse_form_body[R: FrozenModel](request: Request, request_type: type[R]) -> R:
    body = await _read_body(request)
    with _translate_validation_error():
        return request_type.model_validate(dict(parse_qsl(body.decode(errors="replace"))))


async def _read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"The request body exceeds {_MAX_BODY_BYTES} bytes.")
    return body


@contextmanager
def _translate_validation_error() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        field_name = ".".join(map(str, first_error["loc"]))
        raise HTTPException(422, f"The request is not valid: {field_name} {first_error['msg']}") from None
