"""Link authentication. Links are the only credentials, and a wrong one gets the same 404 as an unknown page."""

import secrets

from fastapi import HTTPException


def check_secret(actual: str, expected: str) -> None:
    if not secrets.compare_digest(actual.encode(), expected.encode()):
        raise HTTPException(404)
