"""`isotoken check`, against our server in both modes and against mock servers."""

import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from servers import Server
from typer.testing import CliRunner

from isotoken.server.cli import app


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments])


@pytest.mark.parametrize("route", [[], ["--chat"]], ids=str)
def test_our_default_mode_passes(small, route):
    result = check(f"{small.url}/v1/", *route)
    assert result.exit_code == 0 and "Reproducible" in result.stdout


def test_our_other_mode_fails(tiny_llama):
    with Server(tiny_llama, "--device", "cpu", "--no-deterministic") as server:
        result = check(server.url, "--json")
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["reproducible"]) == (1, False)
    assert max(probe["distinct_logprobs"] for probe in verdict["probes"]) > 1


@contextmanager
def mock_server(reply):
    """Answers the nth request with `reply(n)`."""
    numbers = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply(next(numbers))).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def choice(text, values=None):
    logprobs = values and {"tokens": list(text), "token_logprobs": values}
    return {"choices": [{"text": text, "logprobs": logprobs}]}


SMALL = "--model", "mock", "--rounds", "1", "--concurrency", "1"


@pytest.mark.parametrize(
    ("alone", "loaded", "kind", "position"),
    [
        (choice("abc", [-1, -2, -3]), choice("abc", [-1, -2.0000001, -3]), "logprob", 1),
        (choice("abc", [-1, -2, -3]), choice("abd", [-1, -2, -3]), "token", 2),
        (choice("abc", [-1, -2, -3]), choice("a", [-1]), "token", 1),
        (choice("abc"), choice("abcd"), "text", 3),
    ],
)
def test_the_first_divergence_is_found(alone, loaded, kind, position):
    with mock_server(lambda number: alone if number < 4 else loaded) as url:
        result = check(url, *SMALL, "--json")
    found = json.loads(result.stdout)["probes"][0]["first_divergence"]
    assert (result.exit_code, found["kind"], found["position"]) == (1, kind, position)


@pytest.mark.parametrize(("reply", "reason"), [({}, "OpenAI's shape"), (choice(""), "only empty")])
def test_a_check_that_cannot_be_made_is_neither_a_pass_nor_a_fail(reply, reason):
    with mock_server(lambda number: reply) as url:
        result = check(url, *SMALL)
    assert result.exit_code == 2 and reason in result.stderr
    assert "cannot reach" in check(url, *SMALL).stderr


@pytest.mark.parametrize("variable", ["all_proxy", "SSL_CERT_FILE"])
def test_a_variable_that_the_client_cannot_use_gets_one_line(variable):
    result = CliRunner().invoke(app, ["check", "127.0.0.1:1"], env={variable: "no://such"})
    assert result.exit_code == 2 and "cannot be used" in result.stderr
