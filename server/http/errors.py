"""Every error leaves in the shape of the route that was asked for."""

from fastapi import Response
from starlette.types import Scope

from ..api.errors import ApiError, handle_errors

__all__ = ["error_response", "handle_errors"]


def error_response(error: ApiError, scope: Scope) -> Response:
    return error.response()
