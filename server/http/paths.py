"""Serving under a proxy's path prefix."""

from starlette.types import ASGIApp, Receive, Scope, Send


class UnderPrefix:
    """Routes answer with the prefix and without, since some proxies strip it and some do not."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["root_path"] = self._prefix
            scope["path"] = self._prefix + route_path(scope)
        await self._app(scope, receive, send)


def route_path(scope: Scope) -> str:
    """The request's path as the routes spell it."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path
