"""The endpoints, by path: what is served, recorded and verified."""

from . import chat, completions, select
from .endpoint import Endpoint

ENDPOINTS: dict[str, Endpoint] = {
    each.path: each for each in (completions.ENDPOINT, chat.ENDPOINT, select.ENDPOINT)
}
