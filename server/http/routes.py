"""A route for each endpoint."""

from fastapi import APIRouter

from ..api import chat, completions, select

router = APIRouter()
for each in completions, chat, select:
    router.include_router(each.router)
