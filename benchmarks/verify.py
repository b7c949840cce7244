"""How much faster a long reply is verified than it was generated, each alone on the engine.

It also times `diff` as a multiple of `verify`, whose target is 1.3 at most.

With no --shape, this runs SmolLM2 on the CPU. With one, it runs random weights on any device.
`benchmarks.replay` times a CPU that follows a GPU's arithmetic.
"""

import statistics
import tempfile
import time
from pathlib import Path

import typer

from isotoken import LLM
from isotoken.engine.config import EngineConfig
from isotoken.server.api.bodies import CompletionBody
from isotoken.server.api.completions import ENDPOINT
from isotoken.server.api.endpoint import Stamp
from isotoken.server.api.pieces import encoded
from isotoken.server.diff.measure import measure as contrast
from isotoken.server.lines import read_lines
from isotoken.server.record.format import record_on
from isotoken.server.record.journal import Journal
from isotoken.server.record.recorder import Recorder
from isotoken.server.verify.recompute import recompute
from isotoken.server.verify.verdict import Outcome

from .engine import card
from .features import RECORDS
from .support.table import Row, show
from .text import write_model

PROMPT = "The lighthouse keeper found a message in a bottle, and"
CASES = {
    "sampled": {"ignore_eos": True},
    "top-p, penalties, 5 logprobs": {
        "ignore_eos": True,
        "top_p": 0.9,
        "frequency_penalty": 0.2,
        "logprobs": 5,
    },
    "JSON schema": {"structured_outputs": {"json": RECORDS}},
}
_COLUMNS = {
    "generate": ("generate, s", ".3f"),
    "verify": ("verify, s", ".3f"),
    "ratio": ("times as fast", ".1f"),
    "least": ("least", ".1f"),
    "nowhere": ("diff / verify: no change", ".2f"),
    "start": ("at the start", ".2f"),
    "middle": ("in the middle", ".2f"),
}


def generate(llm: LLM, config: EngineConfig, body: CompletionBody, file: Path) -> float:
    """Record a reply as the server does. Only generating it is timed."""
    engine = llm.engine
    began = time.perf_counter()
    results = []
    exchange = ENDPOINT.prepare(engine.intake, body)
    engine.add(*Recorder.audited(exchange.requests))
    while engine.busy:
        results += engine.step()
    elapsed = time.perf_counter() - began
    reply = exchange.whole(Stamp(config.model, llm.fingerprint), results)
    assert reply["usage"]["completion_tokens"] == body.max_tokens
    recorder = Recorder(Journal(file), config, engine.intake, engine.provenance)
    recorder.keep(ENDPOINT, exchange, results, list(encoded(reply)))
    return elapsed


def verify(llm: LLM, file: Path) -> float:
    began = time.perf_counter()
    with file.open("rb") as records:
        [verdict] = recompute(llm.engine, ((line, record_on(line)) for line in read_lines(records)))
    assert verdict.outcome is Outcome.MATCH, verdict
    return time.perf_counter() - began


def diff(llm: LLM, file: Path, changed: int | None) -> float:
    """The record's token at `changed` is replaced, which is what another model would amount to."""
    began = time.perf_counter()
    with file.open("rb") as records:
        [line] = read_lines(records)
    record = record_on(line)
    if changed is not None:
        record.drawn_token_ids[0][0][changed] ^= 1
    [change] = contrast(llm.engine, [(line, record)])
    assert change.candidates[0].first_divergence == changed, change
    return time.perf_counter() - began


def measure(llm: LLM, config: EngineConfig, body: CompletionBody, runs: int) -> Row:
    pairs = []
    places = {"nowhere": None, "start": 0, "middle": body.max_tokens // 2}
    diffs: dict[str, list[float]] = {name: [] for name in places}
    for _ in range(runs):  # in turns, since a shared machine's speed drifts
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "records.jsonl")
            pairs.append((generate(llm, config, body, file), verify(llm, file)))
            for name, place in places.items():
                diffs[name].append(diff(llm, file, place) / pairs[-1][1])
    generating, verifying = map(statistics.median, zip(*pairs, strict=True))
    ratios = [slow / fast for slow, fast in pairs]
    ratio = statistics.median(ratios)
    row = {"generate": generating, "verify": verifying, "ratio": ratio, "least": min(ratios)}
    return row | {name: statistics.median(times) for name, times in diffs.items()}


def main(shape: str | None = None, tokens: int = 1000, runs: int = 3) -> None:
    options: dict[str, object] = {"device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        if shape:
            options = {"model": write_model(folder, shape), "load_format": "dummy"}
        options["enable_prefix_caching"] = False  # or verifying would find the prompt computed
        llm = LLM(**options)
        config = EngineConfig.checked(**options)
    rows = {}
    for name, fields in CASES.items():
        body = CompletionBody(prompt=PROMPT, seed=0, temperature=0.8, max_tokens=tokens, **fields)
        measure(llm, config, body.model_copy(update={"max_tokens": 16}), runs=1)
        rows[name] = measure(llm, config, body, runs)
    print(f"{tokens} tokens of {shape or config.model} on {card() if shape else 'the CPU'}")
    show("reply", rows, _COLUMNS)


if __name__ == "__main__":
    typer.run(main)
