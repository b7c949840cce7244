"""A bounded soak on loopback: mixed requests, hang-ups and bad input, on a small cache.

It starts its own server, and exits 1 if a block leaks, memory grows or any reply differs from the
one that the same request got alone.
"""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from typing import Any

import httpx
import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from isotoken.engine.config import DEFAULT_MODEL

Case = tuple[str, dict[str, Any]]  # route, body

_WORDS = ["the", "kettle", "boat", "river", "stone", "bridge", "tea", "猫", "was", "and", "old"]
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"n": 2},
    {"top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2},
    {"frequency_penalty": 0.7, "min_p": 0.01, "logprobs_mode": "processed"},
    {"stop": ["e t", "."], "min_tokens": 1},
    {"beam_width": 3, "n": 2},
    {"structured_outputs": {"regex": "( tea| boat)+[.]"}},
]
_BAD = [{"seed": 2**64}, {"top_p": 7}, {"sede": 1}, {"logit_bias": {"9999999": 1}}, {"n": 0}]
_GROWTH = 0.05  # of resident memory, allowed between the first quarter's end and the last's


def _case(seed: int) -> Case:
    draw = random.Random(seed)
    text = "Once upon a time, " * draw.choice([0, 0, 14]) + " ".join(draw.choices(_WORDS, k=25))
    body = {"seed": seed, "max_tokens": draw.randint(1, 24), **draw.choice(_SETTINGS)}
    if draw.random() < 0.3:
        messages = [{"role": "user", "content": text}]
        return "/v1/chat/completions", {**body, "messages": messages, "logprobs": True}
    return "/v1/completions", {**body, "prompt": text, "logprobs": 2, "echo": draw.random() < 0.1}


async def _ask(
    http: httpx.AsyncClient, case: Case, stream: bool
) -> dict[int, tuple[str, list[Any]]]:
    """Each choice's text and logprobs."""
    response = (await http.post(case[0], json={**case[1], "stream": stream})).raise_for_status()
    events = response.text.split("\n\n")[:-2] if stream else [response.text]
    choices: dict[int, tuple[str, list[Any]]] = {}
    for event in events:
        for part in json.loads(event.removeprefix("data: "))["choices"]:
            text, values = choices.get(part["index"], ("", []))
            text += part.get("text") or (part.get("delta") or part.get("message") or {}).get(
                "content", ""
            )
            scores = part["logprobs"] or {}
            choices[part["index"]] = (
                text,
                values + scores.get("token_logprobs", scores.get("content", [])),
            )
    return choices


async def _soak(url: str, server: psutil.Process, requests: int, concurrency: int) -> bool:
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        cases = [_case(seed) for seed in range(60)]
        counts = Counter[str]()
        solo = [await _ask(http, case, stream=False) for case in cases]
        room = asyncio.Semaphore(concurrency)

        async def one(number: int) -> None:
            draw = random.Random(number)
            index = draw.randrange(len(cases))
            fate = draw.random()
            stream = draw.random() < 0.5
            route, body = cases[index]
            async with room:
                if fate < 0.1:
                    response = await http.post(route, json=body | draw.choice(_BAD))
                    counts["refused" if response.status_code == 400 else "WRONG"] += 1
                    return
                try:
                    async with asyncio.timeout(draw.expovariate(2) if fate < 0.3 else None):
                        reply = await _ask(http, cases[index], stream)
                    counts["equal" if reply == solo[index] else "WRONG"] += 1
                except TimeoutError:
                    counts["hung up"] += 1

        memory = []
        for quarter in range(4):
            await asyncio.gather(*map(one, range(quarter, requests, 4)))
            memory.append(sum(p.memory_info().rss for p in (server, *server.children())) >> 20)
            print(dict(counts), f"{memory[-1]} MiB resident", flush=True)
        await asyncio.sleep(2)
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    metrics = {s.name.removeprefix("isotoken_"): s.value for f in families for s in f.samples}
    left = [
        metrics[n] for n in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    ]
    print(f"{metrics['num_preemptions_total']:.0f} preemptions; cache, running, waiting: {left}")
    return not counts["WRONG"] and not any(left) and memory[-1] <= memory[0] * (1 + _GROWTH)


def main(model: str = DEFAULT_MODEL, requests: int = 3000, concurrency: int = 32) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --max-model-len 512 --kv-cache-tokens 1024 --max-num-batched-tokens 128"
    flags += " --spec-method ngram"
    command = [sys.executable, "-m", "isotoken", "serve", model]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, *flags.split()], stderr=subprocess.DEVNULL) as server:
        try:
            while not _answers(url):
                if server.poll() is not None:
                    raise SystemExit(f"`isotoken serve {model} {flags}` did not start")
                time.sleep(0.5)
            passed = asyncio.run(_soak(url, psutil.Process(server.pid), requests, concurrency))
        finally:
            server.terminate()
    print("passed" if passed else "FAILED")
    raise typer.Exit(0 if passed else 1)


def _answers(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    typer.run(main)
