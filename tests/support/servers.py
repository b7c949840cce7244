"""Real `isotoken serve` processes on loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
ISOTOKEN = [sys.executable, "-m", "isotoken"]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.03)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, *arguments, command=ISOTOKEN, environment=None, wait=True):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", "0", *map(str, arguments)],
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                env=os.environ | (environment or {}),
            )
        self._wait = wait

    def __enter__(self):
        if self._wait:
            try:
                self.url = eventually(self._address, seconds=300)
            except BaseException:
                self.__exit__()
                raise
            self.http = httpx.Client(base_url=self.url, timeout=300, limits=httpx.Limits())
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"at (http://\S+)", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine_process(self):
        return eventually(psutil.Process(self.process.pid).children)[0]

    def sdk(self, kind=openai.OpenAI, api_key="unused"):
        """Strict: a reply that does not fit the SDK's own types is an error."""
        options = {"max_retries": 0, "_strict_response_validation": True}
        return kind(base_url=f"{self.url}/v1", api_key=api_key, **options)

    def post(self, route, body):
        # The standard library writes NaN and lone surrogates, which httpx refuses to.
        headers = {"Content-Type": "application/json"}
        return self.http.post(route, content=json.dumps(body), headers=headers)

    def ask(self, route=COMPLETIONS, **body):
        response = self.post(route, body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=_not_json)

    def choice(self, route=COMPLETIONS, **body):
        [choice] = self.ask(route, **body)["choices"]
        return choice

    def chunks(self, route=COMPLETIONS, **body):
        response = self.post(route, {**body, "stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [
            json.loads(event.removeprefix("data: "), parse_constant=_not_json) for event in events
        ]

    def open_stream(self, **body):
        return self.http.stream("POST", COMPLETIONS, json={**body, "stream": True})

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s.value for f in families for s in f.samples if s.name == f"isotoken_{name}"]
        assert samples, name
        return sum(samples)

    def is_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return not any(map(self.metric, gauges))


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def _merge(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value)
        elif (key in ("text", "content") and key in whole) or isinstance(whole.get(key), list):
            whole[key] += value
        elif value is not None:
            whole[key] = value


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def joined(chunks):
    """A stream's choices in the plain reply's shape, less the null fields."""
    choices = {}
    for chunk in chunks:
        for part in chunk["choices"]:
            whole = choices.setdefault(part["index"], {})
            assert "finish_reason" not in whole
            _merge(
                whole, {"message" if key == "delta" else key: item for key, item in part.items()}
            )
    return [choices[index] for index in sorted(choices)]
