"""What evaluators ask of vLLM: `prompt_logprobs`, `echo` in chat, more logprobs and `/version`."""

import json
from dataclasses import replace

import pytest

from isotoken import LLM, RequestError, SamplingParams
from isotoken.engine.fingerprint import fingerprint

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "Tea?"}]
BEGUN = [*USER, {"role": "assistant", "content": "the pot"}]
IDS = {"return_tokens_as_token_ids": True, "return_token_ids": True}


def expected_rows(agent, prompt, count):
    """From `echo`, which is tested against transformers."""
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 0, **IDS}
    tops = agent.ask(TEXT, **body)["choices"][0]["logprobs"]["top_logprobs"]
    rows = [None]
    for token, top in zip(prompt[1:], tops[1:], strict=True):
        entries = {
            name.removeprefix("token_id:"): {
                "logprob": logprob,
                "rank": rank if rank <= 20 else None,
                "decoded_token": name,
            }
            for rank, (name, logprob) in enumerate(top.items(), 1)
        }
        rows.append({key: entries[key] for key in [str(token), *list(entries)[:count]]})
    return rows


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 0},
        {"logprobs": 1, "n": 2},
        {"logprobs": 3, "echo": True},
        {"logprobs": 1, "logprobs_mode": "processed", "top_k": 3},
        {"logprobs": 1, "beam_width": 2},
    ],
)
def test_prompt_logprobs_are_the_raw_ones_and_change_nothing_else(agent, fields):
    likely = agent.ask(TEXT, prompt=[5, 9, 70], max_tokens=2, top_k=2, **IDS)["choices"][0]
    prompt = [5, 9, 70, *likely["token_ids"]]
    body = {"prompt": prompt, "max_tokens": 3, **IDS, **fields}
    choices = agent.ask(TEXT, **body, prompt_logprobs=2)["choices"]
    expected = expected_rows(agent, prompt, 2)
    assert {next(iter(row.values()))["rank"] is None for row in expected[1:]} == {True, False}
    for choice in choices:
        assert json.dumps(choice.pop("prompt_logprobs")) == json.dumps(expected)
    assert choices == agent.ask(TEXT, **body)["choices"]


def test_a_chat_has_prompt_logprobs_at_its_top_level(agent):
    body = {"messages": USER, "max_tokens": 2, **IDS}
    reply = agent.ask(CHAT, **body, prompt_logprobs=0)
    assert reply["prompt_logprobs"] == expected_rows(agent, reply["prompt_token_ids"], 0)
    assert reply["choices"] == agent.ask(CHAT, **body)["choices"]
    echoed = agent.ask(CHAT, **body, echo=True, logprobs=True)
    assert echoed["prompt_logprobs"] == reply["prompt_logprobs"]


def test_echo_in_chat_repeats_the_assistants_last_message(agent):
    def content(**body):
        return agent.ask(CHAT, max_tokens=3, **body)["choices"][0]["message"]["content"]

    body = {"messages": BEGUN, "continue_final_message": True}
    whole = content(**body, echo=True)
    assert whole == "the pot" + content(**body)
    assert content(messages=USER, echo=True) == content(messages=USER)
    more = {"continue_final_message": True, "echo": True}
    chunks = agent.openai.chat.completions.create(
        model="tiny", messages=BEGUN, max_tokens=3, stream=True, extra_body=more
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_python_has_them_too_up_to_max_logprobs(agent):
    with LLM(agent.file.parent, device="cpu", kv_cache_tokens=4096, max_logprobs=100) as llm:
        assert llm.engine.intake.max_logprobs == 100

        def ask(**fields):
            return llm.generate([5, 9, 70], SamplingParams(seed=1, max_tokens=2, **fields))[0]

        echoed = ask(echo=True, logprobs=2)
        scored = ask(prompt_logprobs=2)
        assert replace(scored, outputs=[]) == replace(echoed, outputs=[])
        assert scored.outputs == ask().outputs
        top = ask(logprobs=100).outputs[0].top_logprobs[0]
        assert list(top.items())[:2] == list(echoed.outputs[0].top_logprobs[0].items())
        assert list(top.values()) == sorted(top.values(), reverse=True) and len(top) == 100
        with pytest.raises(RequestError, match="prompt_logprobs: is 101, and the limit is 100"):
            ask(prompt_logprobs=101)
        params = SamplingParams(seed=1, max_tokens=2, echo=True, prompt_logprobs=0)
        [chat] = llm.chat(BEGUN, params, continue_final_message=True)
        assert chat.outputs[0].text.startswith("the pot")
        assert len(chat.prompt_logprobs) == len(chat.prompt_token_ids)


def test_version_gives_the_parts_that_make_the_fingerprint(small):
    version = small.http.get("/version").json()
    served = small.ask(prompt="a", max_tokens=1)["system_fingerprint"]
    assert fingerprint(version["fingerprint_parts"]) == version["system_fingerprint"] == served
