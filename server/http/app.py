"""The FastAPI application."""

from fastapi import FastAPI

from ..api import chat, completions, select
from ..api.errors import handle_errors
from ..api.replies import ErrorReply
from . import status, tokenizer
from .guards import RequireKey
from .service import Service


def create_app(service: Service, api_key: str | None) -> FastAPI:
    app = FastAPI(
        title="isotoken",
        summary="The same request and seed give the same tokens and logprob bits, under any load.",
        version="v1",
        redoc_url=None,
        responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}},
    )
    app.state.service = service
    for routes in completions, chat, select, tokenizer, status:
        app.include_router(routes.router)
    handle_errors(app)
    if api_key is not None:
        app.add_middleware(RequireKey, key=api_key)
    return app
