"""What a request meets before any route: the API key, and the limits on its JSON."""

import hashlib
import hmac
import json
import re
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.errors import ApiError
from ..api.limits import MAX_BODY_BYTES, MAX_JSON_CONTAINERS, MAX_JSON_DEPTH

OPEN_PATHS = {"/health", "/metrics"}
# The closing quote is optional, so that an unclosed string is not searched again and again.
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS and not self._has_key(scope):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            challenge = {"WWW-Authenticate": "Bearer"}
            app = ApiError(401, message, code="invalid_api_key", headers=challenge).response()
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests have one length, so the comparison's time tells nothing of the key's.
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"


def parse_json(body: bytes) -> Any:
    """Nesting is measured before parsing, since it is the parse that would take the memory."""
    try:
        text = body.decode("utf-8-sig")
        brackets = _STRING.sub("", text).encode().translate(None, _NOT_BRACKETS)
        if len(brackets) > 2 * MAX_JSON_CONTAINERS:
            raise ApiError(400, f"the body has more than {MAX_JSON_CONTAINERS} arrays and objects")
        if len(brackets) > MAX_JSON_DEPTH:
            opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
            if np.cumsum(np.where(opens, 1, -1)).max() > MAX_JSON_DEPTH:
                raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} deep")
        return json.loads(text)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


class _GuardedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        too_large = ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        size = 0
        async for chunk in super().stream():  # a chunked body declares no length
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                raise too_large
            yield chunk

    async def json(self) -> Any:
        return parse_json(await self.body())


class GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            return await handler(_GuardedRequest(request.scope, request.receive))

        return guarded
