"""`--record` on a real server, and `isotoken verify` on what it wrote."""

import base64
import copy
import fcntl
import json
import math
import os
import re
import stat
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import getitem
from pathlib import Path

import psutil
import pytest
import released
from servers import CHAT, COMPLETIONS, ISOTOKEN, Server, eventually, joined, without_nulls
from traffic import SCHEMA
from typer.testing import CliRunner

from isotoken import LLM, StartupError
from isotoken.engine.fingerprint import Provenance
from isotoken.server import lines
from isotoken.server.cli import app
from isotoken.server.record.format import Record
from isotoken.server.record.journal import Journal
from isotoken.server.verify import passes, recompute, run
from isotoken.server.verify.sample import choose

SELECT = "/v1/select"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
MESSAGES = [{"role": "user", "content": "Thé?\u2028"}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "flags", "schema": SCHEMA}}
CALLS = {
    "plain": (COMPLETIONS, {"prompt": "Tea", "seed": 1, "logprobs": 2, "ignore_eos": True}),
    "several": (
        COMPLETIONS,
        {"prompt": ["a", "the pot"], "n": 2, "max_tokens": [3, 30], "echo": True, "logprobs": 1},
    ),
    "best_of": (COMPLETIONS, {"prompt": [5, 6], "seed": -2, "best_of": 3, "logit_bias": {7: 2}}),
    "ranked": (COMPLETIONS, {"prompt": "a", "n": 2, "best_of": 2, "return_token_ids": True}),
    "beams": (COMPLETIONS, {"prompt": "the", "beam_width": 3, "n": 2, "logprobs": 0}),
    "score": (COMPLETIONS, {"prompt": "the pot", "max_tokens": 0, "echo": True, "logprobs": 1}),
    "stop": (COMPLETIONS, {"prompt": "a", "stop": ["e", "ta"], "max_tokens": 99, "user": "u-17"}),
    "regex": (COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": "(ab|c)+"}}),
    "schema": (COMPLETIONS, {"prompt": "a", "structured_outputs": {"json": SCHEMA}}),
    "chat": (
        CHAT,
        {"messages": MESSAGES, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2},
    ),
    "json": (CHAT, {"messages": MESSAGES, "response_format": FORMAT, "n": 2, "max_tokens": 60}),
    "select": (SELECT, {"prompt": "the", "choices": [" pot", " old bridge"]}),
    "select chat": (SELECT, {"messages": MESSAGES, "choices": ["a", "b"], "method": "sum"}),
}
STREAMED = [name for name, (route, _) in CALLS.items() if route != SELECT and name != "best_of"]


@pytest.fixture(scope="module")
def server(tiny_sentencepiece, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    (template := folder / "template.jinja").write_text(TEMPLATE)
    model = "--chat-template", template, "--max-model-len", 512, "--served-model-name", "tiny"
    flags = "--device", device, "--kv-cache-tokens", 4096, "--api-key", "sesame"
    with Server(tiny_sentencepiece, *model, *flags, "--record", folder / "r.jsonl") as server:
        template.unlink()
        server.file = folder / "r.jsonl"
        server.http.headers["Authorization"] = "Bearer sesame"
        yield server


def stored(server):
    return [json.loads(line) for line in server.file.read_text().splitlines()]


@pytest.fixture(scope="module")
def replies(server):
    return {name: server.ask(route, **body) for name, (route, body) in CALLS.items()}


@pytest.fixture(scope="module")
def streams(server):
    return {name: server.chunks(CALLS[name][0], **CALLS[name][1]) for name in STREAMED}


@pytest.fixture(scope="module")
def records(server, replies):
    """Without their links, so that they can be changed and mixed."""
    by_id = {record["reply"]["id"]: record | {"chain": None} for record in stored(server)}
    return {name: by_id[reply["id"]] for name, reply in replies.items()}


@pytest.fixture
def verify(tmp_path, device):
    """Runs the command on records or raw lines. Gives its status, findings by line, and summary."""

    def verify(entries, *flags):
        file = tmp_path / "given.jsonl"
        texts = [e if isinstance(e, bytes) else json.dumps(e).encode() + b"\n" for e in entries]
        file.write_bytes(b"".join(texts))
        capacity = "--kv-cache-tokens", 4096, "--max-num-batched-tokens", 512, "--enforce-eager"
        arguments = map(str, ["verify", file, "--device", device, *capacity, *flags])
        done = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
        *findings, summary = done.stdout.splitlines()
        found = [re.fullmatch(r"line (\d+): (.*)", line).groups() for line in findings]
        return done.exit_code, {int(line): text for line, text in found}, summary

    return verify


def changed(record, path, value):
    """A copy with the value at a dotted path replaced, or passed through a function."""
    record = copy.deepcopy(record)
    *steps, last = [int(step) if step.lstrip("-").isdigit() else step for step in path.split(".")]
    parent = reduce(getitem, steps, record)
    parent[last] = value(parent[last]) if callable(value) else value
    return record


def test_a_record_holds_the_reply_that_was_delivered(server, replies, streams, records):
    assert {name: record["reply"] for name, record in records.items()} == replies
    by_id = {record["reply"]["id"]: record for record in stored(server)}
    for chunks in streams.values():
        choices = by_id[chunks[0]["id"]]["reply"]["choices"]
        assert list(map(without_nulls, choices)) == joined(chunks)
    assert stat.S_IMODE(server.file.stat().st_mode) == 0o600
    assert not re.search("sesame|u-17", server.file.read_text())


def test_a_record_holds_the_seeds_and_every_draw(server, records):
    several = records["several"]
    best_of = records["best_of"]
    assert several["request"]["seed"] == [c["seed"] for c in several["reply"]["choices"][::2]]
    assert best_of["request"]["seed"] == 2**64 - 2
    everyone = server.ask(**best_of["request"] | {"n": 3, "best_of": None}, return_token_ids=True)
    assert best_of["drawn_token_ids"] == [[choice["token_ids"] for choice in everyone["choices"]]]
    assert best_of["prompt_token_ids"] == [[5, 6]]


def test_every_kind_of_record_verifies(server, replies, streams, verify):
    count = len(entries := stored(server))
    assert count >= len(CALLS) + len(STREAMED)
    assert verify(entries) == (0, {}, f"{count} of {count} records match")


def next_float(value):
    return math.nextafter(value, 0)


def last_bit_of_the_second(packed):
    data = bytearray(base64.b64decode(packed))
    data[4] ^= 1
    return base64.b64encode(data).decode()


CHANGES = [
    ("plain", "drawn_token_ids.0.0.7", lambda t: t ^ 1, "token 7 (prompt 0, candidate 0): "),
    ("plain", "drawn_token_ids.0.0.7", 10**9, "token 7 (prompt 0, candidate 0): recorded 1000"),
    ("plain", "drawn_token_ids.0.0", lambda ids: ids[:-1], "token 15 (prompt 0, candidate 0)"),
    ("plain", "drawn_token_ids.0.0", lambda ids: [*ids, 5], "recorded 5, recomputed nothing"),
    ("plain", "drawn_token_ids", [], "drawn_token_ids[0]: recorded nothing"),
    ("plain", "prompt_token_ids.0.1", 9, "prompt_token_ids[0][1]: recorded 9"),
    ("plain", "request.prompt", "Tee", "prompt_token_ids[0]"),
    ("plain", "request.seed", 2, "different: token "),
    ("plain", "request.temperature", 0.2, "different: token "),
    ("plain", "request.max_tokens", 17, "token 16 (prompt 0, candidate 0): recorded nothing"),
    ("plain", "request.max_tokens", 15, "token 15 (prompt 0, candidate 0)"),
    ("plain", "request.max_tokens", 9999, "not run: the request is refused: max_tokens"),
    ("plain", "request.logprobs", 1, "top_logprobs[0]"),
    ("plain", "request.system_fingerprint", "fp_0", "different fingerprint: recorded fp_0"),
    ("plain", "reply.choices.0.logprobs.token_logprobs.3", next_float, "token_logprobs[3]"),
    ("plain", "reply.choices.0.logprobs.top_logprobs.3", {}, "top_logprobs[3]"),
    ("plain", "reply.choices.0.logprobs", None, "logprobs: recorded null, recomputed an object"),
    ("plain", "reply.choices.0.text", lambda text: text + ".", "reply.choices[0].text"),
    ("plain", "reply.choices.0.finish_reason", "stop", 'recorded "stop", recomputed "length"'),
    ("plain", "reply.choices.0.seed", True, "seed: recorded true, recomputed 1"),
    ("plain", "reply.choices.0.note", "\x1b[2J\n", "note: recorded"),
    ("plain", "reply.usage.completion_tokens", 15, "usage.completion_tokens"),
    ("plain", "reply.system_fingerprint", "fp_0", "reply.system_fingerprint"),
    ("plain", "system_fingerprint", "fp\nline 1: x", "different fingerprint: recorded fp\\nline"),
    ("several", "drawn_token_ids.1.1.0", lambda t: t ^ 1, "token 0 (prompt 1, candidate 1)"),
    ("several", "reply.choices", lambda choices: choices[:-1], "choices[3]: recorded nothing"),
    ("best_of", "drawn_token_ids.0.2.0", lambda t: t ^ 1, "token 0 (prompt 0, candidate 2)"),
    ("beams", "drawn_token_ids.0.1.0", lambda t: t ^ 1, "token 0 (prompt 0, candidate 1)"),
    ("regex", "drawn_logprobs.0.0", "", "drawn_logprobs[0][0][0]: recorded nothing"),
    ("json", "drawn_logprobs.0.1", last_bit_of_the_second, "drawn_logprobs[0][1][1]: recorded -"),
    ("beams", "drawn_logprobs.0.1", last_bit_of_the_second, "drawn_logprobs[0][1][1]"),
    ("score", "reply.choices.0.logprobs.token_logprobs.1", next_float, "token_logprobs[1]"),
    ("regex", "drawn_token_ids.0.0.0", 1, "token 0 (prompt 0, candidate 0): recorded 1,"),
    ("regex", "request.allowed_token_ids", [1], "the request now fails"),
    ("chat", "reply.choices.0.logprobs.content.0.top_logprobs.1.logprob", next_float, "[1].logp"),
    ("chat", "request.messages.0.role", "system", "prompt_token_ids[0]"),
    ("select", "reply.scores.1.score", next_float, "reply.scores[1].score"),
    ("select", "reply.index", lambda index: 1 - index, "reply.index"),
]


def test_any_change_that_matters_is_named(records, verify):
    entries = [changed(records[name], path, value) for name, path, value, _ in CHANGES]
    status, found, summary = verify([*entries, records["plain"]])
    for line, (*_, expected) in enumerate(CHANGES, 1):
        assert expected in found[line]
    assert status == 1 and summary.startswith(f"1 of {len(CHANGES) + 1} records match; different:")


def test_a_damaged_line_is_named_and_the_rest_are_verified(records, verify, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 200_000)
    record = records["plain"]
    line = json.dumps(records["plain"]).encode()
    damaged = [
        (line[:200] + b"\n", "not JSON, or cut short"),
        (b"\xff\xfe{\x00\n", "not UTF-8"),
        (b"[1]\n", "a JSON array"),
        (b"{}\n", "not a record"),
        (b"{}\r{}\n", "more follows at column 4"),
        (changed(record, "drawn_logprobs.0.0", "AAA="), "drawn_logprobs[0][0]"),
        (b"[" * 100_000 + b"\n", "recursion"),
        (b"x" * 3_000_000 + b"\n", "longer than the limit"),
        (line[:-1] + b', "reply": {}}\n', "the key 'reply' is repeated"),
        ({"version": 3, "new": 1}, "version 3, and this release reads up to version 2; upgrade"),
        (changed(record, "drawn_token_ids.0.0.0", "5"), "drawn_token_ids[0][0][0]"),
        (changed(record, "request.temperature", "hot"), "request.temperature"),
        (changed(record, "setup.spec_model", "other"), "setup.spec_model"),
        (changed(record, "setup.chat_template", __file__), "must be the text of a Jinja template"),
    ]
    start = [b"\xef\xbb\xbf" + line + b"\r\n", b"\r\n", b"  \n"]
    status, found, summary = verify([*start, *(entry for entry, _ in damaged), line])
    for number, (_, expected) in enumerate(damaged, 4):
        assert found[number].startswith("unreadable: ") and expected in found[number]
    assert (status, summary) == (1, "2 of 16 records match; unreadable: 14")
    assert verify([b"\xef\xbb\xbf\n"]) == (1, {}, "The file holds no records.")


def test_each_setup_in_a_file_is_loaded_once(records, verify, monkeypatch, tmp_path):
    loads = []
    monkeypatch.setattr(passes, "LLM", lambda **options: loads.append(options) or LLM(**options))
    record = records["plain"]
    shorter = changed(record, "setup.max_model_len", 256)
    lost = record | {"model": str(tmp_path)}
    status, found, summary = verify([record, shorter, lost] * 2)
    assert (status, len(loads)) == (1, 3)
    assert summary == "2 of 6 records match; different fingerprint: 2; not run: 2"
    assert record["system_fingerprint"] in found[5] and "has no config.json" in found[6]
    assert found[5].endswith("they differ in: max_model_len")
    moved = changed(lost, "setup.revision", "v1")
    assert verify([moved, record], "--model", record["model"])[0] == 0
    assert len(loads) == 4


def test_a_cache_that_is_too_small_gets_only_advice_that_verify_can_follow(records, verify):
    status, found, _ = verify([records["plain"]], "--kv-cache-tokens", 64)
    assert status == 1
    assert found[1].endswith("is 512, but the cache holds 64 tokens: raise --kv-cache-tokens")


def test_records_are_read_as_needed_and_share_steps(records, device):
    record = Record.model_validate(records["plain"])
    read = []

    def source():
        for number in range(40):
            read.append(number)
            yield lines.Line(number, 1, b""), record

    given = {"device": device, "max_num_seqs": 4, "kv_cache_tokens": 1024, "enforce_eager": True}
    with LLM(**passes.engine_options(record, given)) as llm:
        verdicts = [
            (v.outcome.value, len(read) - v.line) for v in recompute.recompute(llm.engine, source())
        ]
        assert {outcome for outcome, _ in verdicts} == {"match"} and len(verdicts) == 40
        assert max(ahead for _, ahead in verdicts) == 8
        assert llm.engine.stats.steps <= 20


@pytest.fixture(scope="module")
def released_model(tmp_path_factory):
    return released.write_model(tmp_path_factory.mktemp("released"))


def test_the_first_releases_records_match_with_nothing_patched(released_model, verify):
    """Commit 76c7c0d wrote them: samples, chats, beams, grammars and selects, some streamed."""
    entries = released.RECORDS.read_bytes().splitlines(keepends=True)
    first, *_ = map(json.loads, entries)
    assert first["version"] == 1 and len(set(first["drawn_token_ids"][0][0])) > 10
    from_a_gpu = changed(first, "setup.mode", "deterministic") | {"system_fingerprint": "fp_0"}
    redrawn = changed(first, "request.seed", 2)
    _, found, summary = verify([*entries, redrawn, from_a_gpu], "--model", released_model)
    assert summary == "11 of 13 records match; different: 1; different fingerprint: 1"
    assert "commit 76c7c0d of isotoken, on the same GPU and libraries, can match" in found[13]


def test_records_of_an_h100_at_full_speed_match_on_the_cpu(released_model, verify):
    """Served all at once, in its default arithmetic, with torch 2.11 and Triton 3.6."""
    entries = Path(__file__).with_name("records-h100.jsonl").read_bytes().splitlines(keepends=True)
    assert {json.loads(entry)["setup"]["arithmetic"] for entry in entries} == {"hopper"}
    found = verify(entries, "--model", released_model, "--device", "cpu")
    assert found == (0, {}, "12 of 12 records match")


def test_a_file_may_mix_versions(released_model, records, verify):
    old = json.loads(released.RECORDS.read_text().splitlines()[6]) | {"model": str(released_model)}
    new = records["chat"]
    assert (old["version"], new["version"]) == (1, 2) and new["setup"]["arithmetic"]
    assert verify([old, new, old]) == (0, {}, "3 of 3 records match")


def test_the_oldest_fixture_still_opens(tiny_sentencepiece, verify, monkeypatch):
    """Its replies are forced, so they hold under any arithmetic. A select's scores cannot be."""
    entries = Path(__file__).with_name("records-v1.jsonl").read_bytes().splitlines(keepends=True)
    monkeypatch.setattr(Provenance, "accepts", lambda *_: True)
    _, found, _ = verify(entries, "--model", tiny_sentencepiece)
    assert len(entries) == 5 and set(found) <= {5}
    assert all(finding.startswith("different: reply.scores[") for finding in found.values())


def test_a_record_chooses_the_arithmetic_but_no_file_beside_another_model(records):
    def options(given, **setup):
        record = records["plain"] | {"setup": records["plain"]["setup"] | setup}
        return passes.engine_options(Record.model_validate(record), given)

    hopper = options({}, mode="deterministic", arithmetic="hopper", tokenizer="theirs")
    assert (hopper["arithmetic"], hopper["tokenizer"]) == ("hopper", "theirs")
    assert options({}, mode="portable", arithmetic="portable")["portable"]
    assert options({}, quantization="fp8")["quantization"] == "fp8"
    own = options({"model": "ours"}, mode="deterministic", arithmetic="other", tokenizer="theirs")
    assert not {"arithmetic", "portable", "tokenizer", "revision"} & set(own)


@pytest.mark.parametrize(
    ("capability", "given", "taken"),
    [((9, 0), "auto", "auto"), ((8, 0), "auto", "cpu"), ((8, 0), "cuda:1", "cuda:1")],
)
def test_a_hopper_record_goes_to_the_cpu_beside_another_gpu(
    records, monkeypatch, capability, given, taken
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    setup = records["plain"]["setup"] | {"mode": "deterministic", "arithmetic": "hopper"}
    record = Record.model_validate(records["plain"] | {"setup": setup})
    assert passes.engine_options(record, {"device": given})["device"] == taken


def test_a_sample_is_even_and_repeats_with_its_seed():
    def numbers(count, seed):
        chosen = choose((lines.Line(n, 3, b"%d" % n) for n in range(1, 21)), count, seed)
        found = [int(line.data) for line in chosen.lines]
        assert (chosen.count, chosen.size, chosen.population) == (len(found), 3 * len(found), 20)
        return found

    assert numbers(5, 1) == numbers(5, 1) == sorted(set(numbers(5, 1))) != numbers(5, 2)
    assert numbers(99, 1) == list(range(1, 21))
    times = Counter(number for seed in range(400) for number in numbers(5, seed))
    assert len(times) == 20 and all(65 < count < 135 for count in times.values())  # 4 deviations


def test_a_sample_from_a_pipe_prints_the_seed_that_repeats_it(capsys):
    def report(seed):
        reading, writing = os.pipe()
        with open(writing, "wb") as pipe:
            pipe.write(b"[]\n" * 1000)
        with open(reading, "rb") as pipe:
            assert not run.verify(pipe, {}, sample=3, seed=seed)
        return capsys.readouterr().out.splitlines()

    heading, *findings, summary = first = report(None)
    seed = re.fullmatch(r"Checking 3 of 1000 records, chosen by --seed (\d+)", heading)[1]
    assert (len(findings), summary) == (3, "0 of 3 records match; unreadable: 3")
    assert report(int(seed)) == first


def test_no_stream_ends_before_its_record_is_written(server):
    body = {"prompt": ["a", "b"], "max_tokens": [2, 40], "ignore_eos": True}
    before = len(stored(server))
    endings = []

    def read():
        with server.open_stream(**body) as stream:
            for event in stream.iter_lines():
                if '"finish_reason":"length"' in event:
                    endings.append(len(stored(server)))

    with ThreadPoolExecutor(1) as pool, server.file.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # a disk that does not answer
        finished = server.metric("request_success_total")
        reading = pool.submit(read)
        eventually(lambda: endings and server.metric("request_success_total") >= finished + 2)
        assert server.http.get("/health").is_success and not reading.done()
    reading.result()
    assert endings == [before, before + 1]


def test_a_full_disk_withholds_the_reply_and_damages_nothing(server, replies):
    process = psutil.Process(server.process.pid)
    before = server.file.read_bytes()
    failures = server.metric("request_failed_total")
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (len(before) + 100, usual[1]))
    try:
        refused = [server.post(*CALLS[name]) for name in ("plain", "select")]
        *chunks, last = server.chunks(**CALLS["plain"][1])
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert [response.status_code for response in refused] == [500, 500]
    for error in last["error"], *(response.json()["error"] for response in refused):
        assert error["code"] == "record_failed" and "File too large" in error["message"]
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert f"Cannot record to {server.file}: File too large" in server.log
    assert server.file.read_bytes() == before
    assert server.metric("request_failed_total") == failures + 3
    assert server.ask(prompt="a") == stored(server)[-1]["reply"]


def test_lines_stay_whole_after_a_crash_among_threads_and_across_a_rotation(tmp_path):
    (file := tmp_path / "records").write_bytes(b'{"half')
    file.chmod(0o644)
    journal = Journal.create(str(file))
    texts = [f"{n}" * 50_000 for n in range(16)]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(journal.append, (b'{"text":"%s"}' % text.encode() for text in texts)))
    half, *rest = file.rename(tmp_path / "old").read_bytes().splitlines()
    rest = list(map(json.loads, rest))
    assert (half, sorted(each["text"] for each in rest)) == (b'{"half', sorted(texts))
    assert [each["chain"]["index"] for each in rest] == list(range(16))
    journal.append(b'{"text":"new"}')
    assert json.loads(file.read_bytes())["chain"]["index"] == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_path_that_cannot_be_recorded_to_is_refused_before_the_model(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, reason in (tmp_path, "Is a directory"), (tmp_path / "pipe", "it is a pipe"):
        with pytest.raises(StartupError, match=reason):
            Journal.create(str(name))
    command = [*ISOTOKEN, "serve", tmp_path, "--port", "0", "--record", tmp_path / "no" / "file"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "cannot record to" in line


@pytest.mark.parametrize(
    ("arguments", "reason"), [(["missing"], "No such file"), (["-", "--device", "tpu"], "device")]
)
def test_a_mistake_in_the_command_gets_one_line(arguments, reason):
    done = CliRunner().invoke(app, ["verify", *arguments], catch_exceptions=False)
    [line] = done.stderr.splitlines()
    assert done.exit_code == 1 and reason in line


@pytest.mark.gpu
def test_a_portable_record_from_a_gpu_verifies_on_a_cpu(tiny_sentencepiece, tmp_path):
    file = tmp_path / "r.jsonl"
    capacity = ("--kv-cache-tokens", 4096, "--max-num-batched-tokens", 512)
    flags = "--device", "cuda", "--portable", "--record", file
    with Server(tiny_sentencepiece, *flags, *capacity) as server:
        for route, body in CALLS.values():
            server.ask(route, **body)
    done = CliRunner().invoke(app, ["verify", str(file), "--device", "cpu"])
    assert (done.exit_code, done.stdout.split()[:3]) == (0, ["13", "of", "13"])
