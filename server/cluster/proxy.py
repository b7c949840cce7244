"""Give Ray's proxies the connections of `isotoken serve`, with their parser and time limits.

Ray has no option for this, but it calls the function that `VARIABLE` names as a proxy starts.
"""

from uvicorn.config import HTTP_PROTOCOLS

from ..http.connection import Connection

VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"


def configure() -> None:
    HTTP_PROTOCOLS["auto"] = f"{Connection.__module__}:{Connection.__name__}"
