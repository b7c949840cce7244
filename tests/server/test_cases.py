"""Requests that have broken other servers, on SmolLM2."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import CHAT, COMPLETIONS, joined, without_nulls

RED = 2382  # " red"
BOAT = [{"role": "user", "content": "Name a boat."}]
KETTLE = {"prompt": "The kettle", "temperature": 1, "max_tokens": 8}
ONLY_RED = {"prompt": "Colours:", "logit_bias": {str(RED): 100}, "temperature": 0}


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def test_zero_is_an_ordinary_seed_and_no_seed_wraps(smol):
    seeds = [0, 0, 1, 2**32 + 1, 2**64 - 1]
    reply = smol.ask(**KETTLE | {"prompt": ["The kettle"] * 5, "seed": seeds})
    assert [choice["seed"] for choice in reply["choices"]] == seeds
    assert texts(reply)[0] == texts(reply)[1] and len(set(texts(reply))) == 4


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_seeds_repeat_and_vary_on_both_routes(smol, route):
    prompt = {"messages": BOAT} if route == CHAT else {"prompt": "The kettle"}

    def tokens(seed):
        choice = smol.choice(route, **prompt, seed=seed, max_tokens=6, return_token_ids=True)
        return tuple(choice["token_ids"])

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(tokens, [*range(11, 19)] * 2))
    assert replies[:8] == replies[8:] and len(set(replies)) == 8


def test_choices_are_independent_and_do_not_depend_on_n(smol):
    six = smol.ask(**KETTLE, seed=5, n=6)
    assert joined(smol.chunks(**KETTLE, seed=5, n=2)) == [*map(without_nulls, six["choices"][:2])]
    assert len({*texts(six), *texts(smol.ask(**KETTLE, seed=6, n=6))}) == 12


def test_an_unseeded_reply_replays_from_its_reported_seed(smol):
    first, second = smol.choice(**KETTLE), smol.choice(**KETTLE)
    assert first["seed"] != second["seed"] and first["seed"] < 2**53
    assert smol.choice(**KETTLE, seed=first["seed"]) == first


def test_every_token_drawn_under_top_k_lies_in_the_top_k(smol):
    for choice in smol.ask(**KETTLE, top_k=2, logprobs=2, seed=1, n=16)["choices"]:
        assert {len(top) for top in choice["logprobs"]["top_logprobs"]} == {2}


@pytest.mark.parametrize("length", [63, 64, 65, 129])
def test_a_cache_hit_changes_only_cached_tokens(smol, length):
    body = {"prompt": " tea" * length, "seed": 0, "logprobs": 5, "max_tokens": 3}
    cold, warm = (smol.ask(**body, cache_salt=f"length {length}") for _ in range(2))
    assert cold["choices"] == warm["choices"]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm)]
    assert cached == [0, (length - 1) // 64 * 64]


def test_rescoring_gives_the_generated_logprobs(smol):
    drawn = smol.choice(prompt=[504, 44328], seed=2, logprobs=1, return_token_ids=True)
    ids = drawn["prompt_token_ids"] + drawn["token_ids"]
    scored = smol.choice(prompt=ids, echo=True, logprobs=1, max_tokens=0)
    assert scored["logprobs"]["token_logprobs"][2:] == drawn["logprobs"]["token_logprobs"]


def test_scoring_needs_no_generation(smol):
    reply = smol.ask(prompt="Tea is hot.", echo=True, logprobs=0, max_tokens=0)
    logprobs = reply["choices"][0]["logprobs"]
    assert texts(reply) == ["Tea is hot."] and logprobs["text_offset"] == [0, 2, 3, 6, 10]
    assert [value is None for value in logprobs["token_logprobs"]] == [True, *[False] * 4]
    assert logprobs["top_logprobs"][:2] == [None, {"a": logprobs["token_logprobs"][1]}]
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [
        5,
        0,
        5,
    ]
    assert smol.choice(prompt="Tea is hot.", echo=True, max_tokens=0)["logprobs"] is None


def test_echo_gives_lm_eval_an_entry_for_every_token_even_eos(smol):
    prompts = [[6732, 81, 314, 3380, 30], [504, 44328]]
    reply = smol.ask(prompt=prompts, echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100})
    assert texts(reply) == ["Tea is hot.", "The kettle"]
    for choice, count in zip(reply["choices"], [6, 3], strict=True):
        assert {len(column) for column in choice["logprobs"].values()} == {count}


def test_logprobs_are_raw_unless_processed_ones_are_asked_for(smol):
    def entry(**fields):
        choice = smol.choice(CHAT, messages=BOAT, logprobs=True, seed=1, max_tokens=1, **fields)
        return choice["logprobs"]["content"][0]

    narrow = {"top_logprobs": 3, "temperature": 0.3, "top_p": 0.2}
    assert entry(**narrow)["top_logprobs"] == entry(top_logprobs=3)["top_logprobs"]
    assert entry()["top_logprobs"] == []
    processed = entry(**narrow, logprobs_mode="processed")
    assert [top["logprob"] for top in processed["top_logprobs"]] == [processed["logprob"]] == [0]


def test_a_long_echo_takes_bounded_memory(smol):
    body = {"echo": True, "logprobs": 5, "max_tokens": 0}
    engine = smol.engine_process
    peak = 0
    before = engine.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(smol.choice, prompt=" tea" * 2000, **body)
        while not pending.done():
            peak = max(peak, engine.memory_info().rss)
            smol.http.get("/health")
            time.sleep(0.01)
    assert len(pending.result()["logprobs"]["tokens"]) == 2000
    assert peak - before < 2000 * 49152 * 4 * 0.75  # less than its logits, its cache included


def test_a_stop_string_that_spans_tokens_never_leaks(smol):
    body = {**ONLY_RED, "stop": ["d re"], "max_tokens": 8}
    for choice in smol.choice(**body), joined(smol.chunks(**body))[0]:
        assert (choice["text"], choice["finish_reason"]) == (" re", "stop")


def test_the_first_token_keeps_its_leading_space(smol):
    for echo, text in (False, " red"), (True, "Colours: red"):
        body = {**ONLY_RED, "max_tokens": 1, "echo": echo}
        assert smol.choice(**body)["text"] == joined(smol.chunks(**body))[0]["text"] == text


def test_a_token_that_is_part_of_a_character_is_spelt_as_bytes(smol):
    first, *_ = tokens = smol.ask("/tokenize", prompt="猫")["tokens"]
    choice = smol.choice(
        prompt=tokens, echo=True, logprobs=0, max_tokens=1, allowed_token_ids=[first]
    )
    assert choice["text"] == "猫\N{REPLACEMENT CHARACTER}"
    assert choice["logprobs"]["tokens"][0].startswith("bytes:\\xe7")


def test_chat_equals_completing_its_rendered_text(smol):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    fields = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
    chat = smol.choice(CHAT, messages=messages, **fields)
    ids = chat["prompt_token_ids"]
    assert (len(ids), ids[:2]) == (18, [1, 9690])
    assert smol.ask("/tokenize", messages=messages)["tokens"] == ids
    plain = smol.choice(prompt=smol.ask("/detokenize", tokens=ids)["prompt"], **fields)
    assert (plain["prompt_token_ids"], plain["text"]) == (ids, chat["message"]["content"])


def test_tiny_temperatures_tend_to_greedy(smol):
    settings = {"temperature": [0, 1e-30, 1e-4, 5e-324, 1], "top_p": [1, 1, 1, 1, 1e-30]}
    assert (
        len(set(texts(smol.ask(prompt=["The kettle"] * 5, seed=1, max_tokens=8, **settings)))) == 1
    )


def test_filtered_tokens_are_left_out_and_a_prompts_have_no_probability(smol):
    fields = {
        "echo": True,
        "top_k": 1,
        "logprobs": 5,
        "max_tokens": 2,
        "logprobs_mode": "processed",
    }
    logprobs = smol.choice(prompt="Tea is hot.", **fields)["logprobs"]
    tops = logprobs["top_logprobs"]
    assert {0, -9999} >= {value for top in tops[1:5] for value in top.values()}
    assert min(logprobs["token_logprobs"][1:5]) == -9999
    assert [list(top.values()) for top in tops[5:]] == [[0], [0]]


def test_the_last_token_id_is_accepted_and_the_next_is_not(smol):
    assert smol.ask(prompt=[49151], logit_bias={"49151": 1}, max_tokens=1)["choices"]
    for body in {"prompt": [49152]}, {"prompt": "a", "logit_bias": {"49152": 1}}:
        assert smol.post(COMPLETIONS, body).json()["error"]["param"] == list(body)[-1]


def test_null_means_absent_and_neutral_values_are_accepted(smol):
    nulls = dict.fromkeys(["temperature", "n", "seed", "stop", "logit_bias", "tools", "max_tokens"])
    neutral = {
        "user": "me",
        "store": True,
        "tool_choice": "none",
        "response_format": {"type": "text"},
    }
    reply = smol.ask(
        CHAT, messages=BOAT, max_completion_tokens=3, ignore_eos=True, **nulls, **neutral
    )
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(("length", "max_tokens"), [(8193, 1), (8192, 1), (8191, 2)])
def test_an_overlong_request_is_refused_with_the_limit_and_its_size(smol, length, max_tokens):
    response = smol.post(COMPLETIONS, {"prompt": " tea" * length, "max_tokens": max_tokens})
    assert response.status_code == 400
    assert str(length) in response.text and "8192" in response.text


def test_a_prompt_that_fails_as_it_runs_is_named_among_the_others(smol):
    stuck = {"structured_outputs": {"regex": " red blue"}, "allowed_token_ids": [RED]}
    several = smol.post(COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": [1, 2], **stuck})
    alone = smol.post(COMPLETIONS, {"prompt": "b", "max_tokens": 2, **stuck})
    assert several.status_code == alone.status_code == 400
    assert several.json()["error"]["message"] == alone.json()["error"]["message"] + " (prompt 1)"
