"""Replies that cost little to write."""

from fastapi import Response
from pydantic_core import to_json


def json_reply(content: object) -> Response:
    """Spares FastAPI's walk over every token id."""
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")
