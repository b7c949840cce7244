"""Ask a server for one reply, using only fields that OpenAI defines."""

import os
import time
from dataclasses import dataclass
from typing import Any, Self

import httpx

_RETRIES = 8  # of a request that meets a full queue


class CheckError(Exception):
    """The check could not be carried out. The message is one line, meant for the user."""


@dataclass(frozen=True)
class Question:
    prompt: str
    temperature: float
    seed: int
    max_tokens: int
    top_p: float = 1.0


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: tuple[str, ...]  # empty if the server gives no logprobs
    logprobs: tuple[float, ...]
    fingerprint: str | None


class Client:
    """Safe to use from several threads."""

    def __init__(self, url: str, model: str | None, api_key: str | None, chat: bool) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.url = url if url.endswith("/v1") else f"{url}/v1"
        self._chat = chat
        try:
            self._http = httpx.Client(
                headers={b"Authorization": b"Bearer " + os.fsencode(api_key)} if api_key else {},
                timeout=httpx.Timeout(600, connect=10),
                limits=httpx.Limits(max_connections=None),
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise CheckError(f"a proxy or certificate variable cannot be used: {error}") from error
        self.model = model or self._first_model()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def ask(self, question: Question) -> Answer:
        body = {**vars(question), "model": self.model, "logprobs": True if self._chat else 1}
        if self._chat:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        reply = self._call("/chat/completions" if self._chat else "/completions", body)
        try:
            choice = reply["choices"][0]
            scores = choice.get("logprobs") or {}
            if "content" in scores:
                pairs = [(entry["token"], entry["logprob"]) for entry in scores["content"] or ()]
            else:
                pairs = list(
                    zip(scores.get("tokens", ()), scores.get("token_logprobs", ()), strict=True)
                )
            return Answer(
                text=str(choice["message"]["content"] if self._chat else choice["text"]),
                tokens=tuple(str(token) for token, _ in pairs),
                logprobs=tuple(float(logprob) for _, logprob in pairs),
                fingerprint=reply.get("system_fingerprint") and str(reply["system_fingerprint"]),
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckError(f"{self.url} gave a reply that is not in OpenAI's shape") from error

    def _first_model(self) -> str:
        try:
            return str(self._call("/models")["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise CheckError(f"{self.url}/models lists no model; pass --model") from error

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url = self.url + path
        try:
            for attempt in range(1, _RETRIES + 1):
                response = self._http.request("POST" if body else "GET", url, json=body)
                if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    break
                time.sleep(attempt)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise CheckError(f"cannot reach {url}: {error}") from error
        if not response.is_success:
            detail = " ".join(response.text.split())[:300]
            raise CheckError(f"{url} answered {response.status_code}: {detail}")
        try:
            return response.json()
        except ValueError as error:
            raise CheckError(f"{url} did not answer with JSON") from error
