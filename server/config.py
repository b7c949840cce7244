"""The server's own options."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    served_model_name: str | None = None
    max_queued_requests: int = 8192
    drain_seconds: float = 30.0
    record: str | None = None
    seed: int | None = None  # for a request that has none in its body or its X-Seed header
