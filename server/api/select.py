"""`POST /v1/select`."""

import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Send

from ...engine.request import Request, Update
from ..http.guards import GuardedRoute
from ..http.pending import Pending, prepared
from ..http.service import Service, TheService
from .bodies import SelectBody
from .logprobs import finite
from .replies import ScoreShape, SelectReply, usage_shape

OBJECT_NAME = "selection"

router = APIRouter(route_class=GuardedRoute)


@router.post("/v1/select", response_model=SelectReply)
async def select(body: SelectBody, service: TheService) -> Response:
    """Score each choice as a continuation of a prompt or a conversation, and name the best."""
    arrived = time.monotonic()
    request = await prepared(body, service, lambda: service.intake.select_request(body))
    return _Answer(service, body, request, arrived)


def whole_reply(results: list[Update]) -> dict[str, Any]:
    """The reply, less its envelope."""
    [selection] = [update.selection for update in results if update.selection]
    scores = [
        ScoreShape(
            score=finite(each.score),
            token_ids=each.token_ids,
            token_logprobs=list(map(finite, each.token_logprobs)),
        )
        for each in selection.scores
    ]
    best = {"index": selection.index, "text": selection.text}
    return {**best, "scores": scores, "usage": usage_shape(selection.usage)}


class _Answer(Pending):
    def __init__(
        self, service: Service, body: SelectBody, request: Request, arrived: float
    ) -> None:
        super().__init__(service, [request], arrived)
        self._body = body
        self._envelope = service.envelope("select", OBJECT_NAME)

    async def answer(self, updates: AsyncIterator[Update], send: Send) -> Response:
        results = [update async for update in updates]
        reply = {**self._envelope, **whole_reply(results)}
        if self._recorder:
            await run_in_threadpool(self._recorder.keep, self._body, self._requests, results, reply)
        return JSONResponse(reply)
