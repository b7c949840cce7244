"""The endpoints, by path: what is served, recorded and verified."""

from . import chat, completions, select
from .anthropic import reply as anthropic
from .endpoint import Endpoint
from .responses import reply as responses

ENDPOINTS: dict[str, Endpoint] = {
    each.path: each
    for each in (
        completions.ENDPOINT,
        chat.ENDPOINT,
        select.ENDPOINT,
        responses.ENDPOINT,
        anthropic.ENDPOINT,
        anthropic.COUNT_TOKENS,
    )
}
