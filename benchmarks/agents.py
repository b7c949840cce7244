"""What tools and long conversations cost an agent, on random weights at a real shape."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import typer

from isotoken import LLM, SamplingParams
from isotoken.engine.request import Request, Usage
from isotoken.engine.text.messages import Chat
from isotoken.sampler.grammar import matcher

from .engine import card
from .features import RECORDS
from .support.table import Row, Rows, save, show
from .text import SOURCE_HELP, write_model

Message = dict[str, Any]

REQUESTS = 32
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"update_team_{index}",
            "description": f"Replace the list of the people in team {index}.",
            "strict": True,
            # No call can be completed within a reply, so each is as long as a plain reply.
            "parameters": {
                "type": "object",
                "properties": {f"people_{index}": RECORDS},
                "required": [f"people_{index}"],
                "additionalProperties": False,
            },
        },
    }
    for index in range(20)
]
_CHOICES = {"plain chat": None, "tools, auto": "auto", "tools, inside calls": "required"}
_WARM_UP_TOKENS = 8
_TURNS = 5
_DECODE_COLUMNS = {
    "prompt": ("prompt tokens", "d"),
    "steps": ("steps", ".0f"),
    "seconds": ("seconds", ".3f"),
    "spread": ("spread", ".1%"),
    "cost": ("over plain", "+.1%"),
}
_TURN_COLUMNS = {
    "prompt": ("prompt tokens", "d"),
    "new": ("new", "d"),
    "computed": ("computed", "d"),
    "intake_ms": ("ms before the engine", ".1f"),
    "engine_ms": ("ms to the first token", ".1f"),
}


def start(model: str, tokenizer: Path | None = None, **options: Any) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        return LLM(write_model(folder, model, tokenizer), load_format="dummy", **options)


def run(llm: LLM, requests: list[Request]) -> tuple[float, list[Usage]]:
    """The engine's seconds alone, which `LLM.chat` cannot tell from those of the template."""
    engine = llm.engine
    engine.runner.activate()
    updates = []
    began = time.perf_counter()
    for request in requests:
        engine.add(request)
    while engine.busy:
        updates += engine.step()
    seconds = time.perf_counter() - began
    assert not (failures := [update.failure for update in updates if update.failure]), failures
    return seconds, [update.usage for update in updates if update.usage]


def batch(llm: LLM, choice: str | None, tokens: int, seed: int) -> list[Request]:
    """With no choice, plain requests that have the very prompts of those with tools."""
    intake = llm.engine.intake
    params = SamplingParams(
        temperature=0.8, seed=seed, max_tokens=tokens, ignore_eos=choice != "required"
    )
    requests = []
    for index, sampling in enumerate(params.per_prompt(REQUESTS)):
        messages = [{"role": "user", "content": f"Who should join project {index}?"}]
        chat = Chat.checked(messages=messages, tools=TOOLS, tool_choice=choice)
        request = intake.turn(chat, sampling).request
        requests.append(request if choice else intake.request(request.prompt, sampling))
    return requests


def measure_decoding(llm: LLM, tokens: int, runs: int) -> Rows:
    """The warm-up leaves the prompts in the cache, so what is timed is decoding."""
    for choice in _CHOICES.values():
        run(llm, batch(llm, choice, _WARM_UP_TOKENS, seed=0))
    times: dict[str, list[float]] = {name: [] for name in _CHOICES}
    steps = dict.fromkeys(_CHOICES, 0)
    for seed in range(1, 1 + runs):  # in turns, since a card's clock drifts
        for name, choice in _CHOICES.items():
            before = llm.engine.stats.steps
            seconds, usages = run(llm, batch(llm, choice, tokens, seed))
            assert [usage.completion_tokens for usage in usages] == [tokens] * REQUESTS
            times[name].append(seconds)
            steps[name] += llm.engine.stats.steps - before
    medians = {name: statistics.median(each) for name, each in times.items()}
    return {
        name: {
            "prompt": usages[0].prompt_tokens,
            "steps": steps[name] / runs,
            "seconds": median,
            "spread": (max(times[name]) - min(times[name])) / median,
            "cost": median / medians["plain chat"] - 1,
        }
        for name, median in medians.items()
    }


def exchanges() -> Iterator[list[Message]]:
    """Calls, each with its result."""
    for index in range(10_000):
        people = [{"name": f"user{index}", "age": 30, "role": "member", "active": True}]
        team = index % len(TOOLS)
        arguments = json.dumps({f"people_{team}": people})
        call = {
            "id": str(index),
            "function": {"name": f"update_team_{team}", "arguments": arguments},
        }
        result = "\n".join(f"Row {row} of change {index} was saved." for row in range(20))
        yield [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]


def take_turn(llm: LLM, messages: list[Message]) -> Row:
    body = json.dumps({"messages": messages, "tools": TOOLS})
    began = time.perf_counter()
    [sampling] = SamplingParams(seed=0, max_tokens=1).per_prompt(1)
    request = llm.engine.intake.turn(Chat.checked(**json.loads(body)), sampling).request
    intake = time.perf_counter() - began
    seconds, [usage] = run(llm, [request])
    return {
        "prompt": usage.prompt_tokens,
        "computed": usage.prompt_tokens - usage.cached_tokens,
        "intake_ms": 1000 * intake,
        "engine_ms": 1000 * seconds,
    }


def measure_turns(llm: LLM, history: int) -> Rows:
    """A conversation of at least `history` tokens, and then turns that each add an exchange."""
    intake = llm.engine.intake
    more = exchanges()
    messages: list[Message] = [{"role": "user", "content": "Bring every team up to date."}]
    length = 0
    while length < history:
        messages += next(more)
        text = intake.render(Chat.checked(messages=messages, tools=TOOLS))
        length = len(intake.encode("messages", text, add_special_tokens=False))
    rows = {"the history": take_turn(llm, messages)}
    for number in range(1, 1 + _TURNS):
        messages += next(more)
        row = take_turn(llm, messages)
        rows[f"turn {number}"] = row | {"new": row["prompt"] - length}
        length = row["prompt"]
    return rows


def measure(llm: LLM, tokens: int = 128, history: int = 20_000, runs: int = 3) -> dict[str, Any]:
    """Prints as it goes. The engine must not have seen these tools before."""
    with mock.patch.object(matcher, "compile_lark", wraps=matcher.compile_lark) as compile_lark:
        decoding = measure_decoding(llm, tokens, runs)
        show(f"{REQUESTS} requests of {tokens} tokens", decoding, _DECODE_COLUMNS)
        turns = measure_turns(llm, history)
        show("a long conversation", turns, _TURN_COLUMNS)
    compiled = sum("update_team_" in call.args[1] for call in compile_lark.call_args_list)
    requests = 2 * REQUESTS * (1 + runs) + len(turns)
    print(f"compilations of the {len(TOOLS)} tools in {requests} requests: {compiled}")
    return {"decoding": decoding, "turns": turns, "compilations": compiled}


def main(
    model: str = "llama-8b",
    tokens: Annotated[int, typer.Option(min=1, max=1000, help="Of each reply.")] = 128,
    history: Annotated[int, typer.Option(min=1, help="The conversation's tokens.")] = 20_000,
    runs: Annotated[int, typer.Option(min=1)] = 3,
    tokenizer: Annotated[Path | None, typer.Option(help=SOURCE_HELP)] = None,
    file: Annotated[Path | None, typer.Option("--json", help="Write the results here.")] = None,
) -> None:
    print(f"{model} on {card()}", flush=True)
    with start(model, tokenizer) as llm:
        save(file, {"model": model, "card": card(), **measure(llm, tokens, history, runs)})


if __name__ == "__main__":
    typer.run(main)
