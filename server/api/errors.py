"""Every error leaves in OpenAI's shape."""

import json
from collections.abc import Mapping

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as StarletteError

from ...engine.request import Failure
from ...sampler.errors import RequestError
from ...sampler.options import first_problem
from .replies import ErrorReply

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST = 1000  # characters of a message, which may quote the request


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.reply: ErrorReply = {
            "error": {
                "message": _printable(message),
                "type": kind,
                "param": param and _printable(param),
                "code": code,
            }
        }

    def response(self) -> Response:
        return Response(json.dumps(self.reply), self.status_code, self.headers, "application/json")


def _printable(text: str) -> str:
    return text[:_LONGEST].encode(errors="backslashreplace").decode()


def failed(failure: Failure) -> ApiError:
    return ApiError(500 if failure.param is None else 400, failure.message, failure.param)


def _translated(error: Exception) -> ApiError:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if isinstance(first.get("input"), bytes):
            return ApiError(400, "send the body as JSON, with Content-Type: application/json")
        error = first_problem([{**first, "loc": first["loc"][1:]}])  # each starts with "body"
    if isinstance(error, RequestError):
        return ApiError(400, str(error), None if error.param == "body" else error.param)
    if isinstance(error, ApiError):
        return error
    if isinstance(error, StarletteError):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    return ApiError(500, "internal error; the server's log has the details")


def handle_errors(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> Response:
        return _translated(error).response()

    for kind in RequestValidationError, RequestError, StarletteError, Exception:
        app.add_exception_handler(kind, handler)
