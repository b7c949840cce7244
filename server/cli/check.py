"""`isotoken check`."""

import json
from typing import Annotated

import typer

from .flags import fail, flag


def check(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    model: Annotated[
        str | None, flag("CHECK_MODEL", "Options", "The first that it lists by default.")
    ] = None,
    api_key: Annotated[str | None, flag("API_KEY", "Options", "Sent as a bearer token.")] = None,
    chat: Annotated[bool, flag("CHECK_CHAT", "Options", "Use the chat route.")] = False,
    rounds: Annotated[int, flag("CHECK_ROUNDS", "Options", "Runs under load.", min=1, max=100)] = 5,
    concurrency: Annotated[
        int, flag("CHECK_CONCURRENCY", "Options", "Other requests at most.", min=1, max=256)
    ] = 16,
    max_tokens: Annotated[
        int, flag("CHECK_MAX_TOKENS", "Options", "In each reply.", min=1, max=4096)
    ] = 32,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Test whether a server's replies are reproducible.

    Any OpenAI-compatible server will do. Exits 0 if they are, 1 if not, and 2 if it cannot tell.
    """
    from ..check.client import CheckError, Client
    from ..check.trial import run_trial
    from ..check.verdict import show

    try:
        with Client(url, model, api_key, chat) as client:
            verdict = run_trial(client, rounds, concurrency, max_tokens)
    except CheckError as error:
        fail(str(error), status=2)
    if as_json:
        typer.echo(json.dumps(verdict.as_json(), indent=2))
    else:
        show(verdict)
    raise typer.Exit(0 if verdict.reproducible else 1)
