"""`POST /v1/select`."""

import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from starlette.types import Send

from ..engine.request import Request, Update
from .bodies import SelectBody
from .guards import GuardedRoute
from .pending import Pending, prepared
from .service import Service, TheService
from .shapes import ScoreShape, SelectReply, usage_shape
from .spelling import finite

router = APIRouter(route_class=GuardedRoute)


@router.post("/v1/select", response_model=SelectReply)
async def select(body: SelectBody, service: TheService) -> Response:
    """Score each choice as a continuation of a prompt or a conversation, and name the best."""
    arrived = time.monotonic()
    request = await prepared(body, service, lambda: service.intake.select_request(body))
    return _Answer(service, request, arrived)


class _Answer(Pending):
    def __init__(self, service: Service, request: Request, arrived: float) -> None:
        super().__init__(service, [request], arrived)
        self._envelope = service.envelope("select", "selection")

    async def answer(self, updates: AsyncIterator[Update], send: Send) -> Response:
        [selection] = [update.selection async for update in updates if update.selection]
        scores = [
            ScoreShape(
                score=finite(each.score),
                token_ids=each.token_ids,
                token_logprobs=list(map(finite, each.token_logprobs)),
            )
            for each in selection.scores
        ]
        best = {"index": selection.index, "text": selection.text}
        usage = usage_shape(selection.usage)
        return JSONResponse({**self._envelope, **best, "scores": scores, "usage": usage})
