"""The server's life: keys, queues, hang-ups, signals and crashes."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from servers import CHAT, COMPLETIONS, ISOTOKEN, Server, eventually, has_ended

from isotoken.server.bridge.worker import _explained

LONG = {"prompt": "the", "ignore_eos": True, "max_tokens": 1200}
ENDLESS = LONG | {"n": 128}


@contextmanager
def unread_request(server, **body):
    """Sends a request and never reads. Leaving the block hangs up."""
    data = json.dumps(body).encode()
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_work_in_any_state(small, stream):
    probe = {"prompt": "Tea", "seed": 1, "logprobs": 1}
    expected = small.choice(**probe)
    aborted = small.metric("request_aborted_total")
    preemptions = small.metric("num_preemptions_total")
    with unread_request(small, **ENDLESS, stream=stream):  # decoding, preempted and queued
        eventually(lambda: small.metric("num_preemptions_total") > preemptions)
        waiting = small.metric("num_requests_waiting")
        with unread_request(small, **ENDLESS, stream=stream):  # nothing but queued
            eventually(lambda: small.metric("num_requests_waiting") > waiting + 64)
        eventually(lambda: small.metric("request_aborted_total") == aborted + 1)
    with unread_request(small, prompt=[[5 + i] * 1200 for i in range(200)], stream=stream):
        eventually(lambda: small.metric("num_requests_waiting") > 150)  # in prefill
    assert eventually(small.is_idle)
    assert small.metric("request_aborted_total") > aborted + 100
    assert small.choice(**probe) == expected


def test_a_slow_reader_stalls_nobody(small):
    finished = small.metric("request_success_total")
    with unread_request(small, **LONG | {"max_tokens": 60, "n": 128}, logprobs=20, stream=True):
        assert small.choice(prompt="a", max_tokens=2)["finish_reason"]
        eventually(lambda: small.metric("request_success_total") == finished + 129)


def test_tokenising_a_huge_text_blocks_no_other_request(small):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(small.ask, "/tokenize", prompt="1 " * 500_000)
        answered = 0
        while not huge.done():
            answered += bool(small.chunks(prompt="a", max_tokens=1))
    assert huge.result()["count"] >= 1_000_000
    assert answered > 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_http_process_does_without_torch(smol):
    smol.ask(CHAT, messages=[{"role": "user", "content": "Tea?"}], max_tokens=1)
    for process, has_torch in (smol.process, False), (smol.engine_process, True):
        assert ("libtorch" in Path(f"/proc/{process.pid}/maps").read_text()) == has_torch


def test_metrics_count_what_happened(small):
    expected = {
        "prompt_tokens_total": 140,
        "prefix_cache_queries_total": 140,
        "prefix_cache_hits_total": 64,
        "generation_tokens_total": 20,
        "request_success_total": 4,
        "request_queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    eventually(small.is_idle)
    before = {name: small.metric(name) for name in expected}
    for _ in range(2):
        small.ask(prompt=[9] * 70, n=2, max_tokens=5, ignore_eos=True, cache_salt="metrics")
    assert {name: small.metric(name) - before[name] for name in expected} == expected


def test_the_key_the_queue_the_logs_and_a_drain(tiny_llama):
    environment = {"ISOTOKEN_API_KEY": "sesame", "ISOTOKEN_MAX_NUM_SEQS": "1"}
    flags = "--device", "cpu", "--max-queued-requests", 4, "--served-model-name", "tiny"
    flags += "--seed", 7, "--root-path", "llm/", "--allowed-origins", "https://a.test"
    flags += "--forwarded-allow-ips", "127.0.0.1"
    with Server(tiny_llama, *flags, environment=environment) as server:
        assert server.url.startswith("http://127.0.0.1:")
        for route in "/v1/models", "/docs", "/openapi.json", "/tokenizer_info", COMPLETIONS:
            for header in b"", b"Bearer", b"Bearer sesam", b"Basic sesame", "Bearer é".encode():
                assert server.http.get(route, headers={"Authorization": header}).status_code == 401
        assert server.http.head("/health").is_success and server.is_idle()
        assert [model.id for model in server.sdk(api_key="sesame").models.list()] == ["tiny"]

        server.http.headers["Authorization"] = "Bearer sesame"
        headers = {"Origin": "https://a.test", "X-Forwarded-For": '1.2.3.4 - "GET /'}
        proxied = server.http.post(f"/llm{COMPLETIONS}", json={"prompt": "a"}, headers=headers)
        assert proxied.headers["Access-Control-Allow-Origin"] == "https://a.test"
        assert proxied.json()["choices"][0]["seed"] == 7
        assert f' 1.2.3.4%20-%20%22GET%20/:0 - "POST /llm{COMPLETIONS} ' in server.log

        engine = server.engine_process
        with server.open_stream(prompt="a secret", n=5, max_tokens=250, ignore_eos=True) as stream:
            refused = server.post(COMPLETIONS, {"prompt": "a secret"})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            server.process.terminate()
            engine.terminate()  # as a service manager does, to the whole group
            text = stream.read().decode()
        assert text.count('"finish_reason":"length"') == 5 and "error" not in text
        assert server.process.wait(30) == 0 and has_ended(engine)
        assert "secret" not in server.log and "sesame" not in server.log
        assert COMPLETIONS in server.log and "/metrics" not in server.log


@pytest.mark.parametrize(
    ("cause", "reason", "status"), [("crash", "has died", 1), ("signal", "shutting down", 0)]
)
def test_open_requests_get_an_error_when_they_cannot_finish(tiny_llama, cause, reason, status):
    with ExitStack() as stack:
        flags = "--device", "cpu", "--max-num-seqs", 1, "--drain-seconds", 0.2
        server = stack.enter_context(Server(tiny_llama, *flags))
        stream = stack.enter_context(server.open_stream(**ENDLESS))
        plain = stack.enter_context(ThreadPoolExecutor(1)).submit(server.post, COMPLETIONS, ENDLESS)
        eventually(lambda: server.metric("num_requests_waiting") > 128)
        if cause == "crash":
            server.engine_process.kill()
        else:
            server.process.send_signal(signal.SIGINT)
        assert (plain.result().status_code, reason in plain.result().text) == (503, True)
        assert reason in stream.read().decode().split("\n\n")[-3]
        assert server.process.wait(30) == status


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_a_server_that_is_ended_while_starting(tiny_llama, number):
    with Server(tiny_llama, "--device", "cpu", wait=False) as server:
        engine = server.engine_process
        server.process.send_signal(number)
        assert eventually(lambda: has_ended(engine))


@pytest.mark.parametrize("mistake", ["model", "memory"])
def test_a_mistake_that_the_engine_finds_gets_one_line(tiny_llama, mistake):
    arguments, reason = {
        "model": (["./no/such/model"], "neither a folder nor"),
        "memory": ([tiny_llama, "--kv-cache-tokens", 64], "--max-model-len 64"),
    }[mistake]
    command = [*ISOTOKEN, "serve", "--port", "0", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and reason in line


def test_only_a_fault_of_ours_gets_a_traceback_at_start_up(caplog):
    assert "No space left" in str(_explained(OSError(28, "No space left on device")))
    assert not caplog.records
    assert "KeyError: 'ours'" in str(_explained(KeyError("ours")))
    assert caplog.records[0].exc_info
