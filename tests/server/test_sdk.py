"""The OpenAI SDK against a real server, with every reply checked against the SDK's own types."""

import asyncio

import openai
import pytest
from models import SMOLLM2
from openai.types import Completion
from openai.types.chat import ChatCompletion
from servers import CHAT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM2, "temperature": 0, "max_tokens": 10}


def test_completions_give_sensible_text(smol):
    reply = smol.sdk().completions.create(prompt="The capital of France is", logprobs=2, **GREEDY)
    assert reply.choices[0].text.startswith(" Paris")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 15)
    assert reply.system_fingerprint.startswith("fp_")
    Completion.model_validate(
        smol.ask(prompt=["a", "b"], n=2, logprobs=0, max_tokens=2), strict=True
    )


def test_chat_gives_sensible_text_and_takes_its_own_message_back(smol):
    create = smol.sdk().chat.completions.create
    [choice] = create(messages=QUESTION, logprobs=True, top_logprobs=2, **GREEDY).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    *shown, eos = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in shown).decode() == choice.message.content
    assert (eos.token, eos.top_logprobs[0].logprob) == ("<|im_end|>", eos.logprob)
    again = create(messages=[*QUESTION, choice.message.model_dump(), *QUESTION], **GREEDY)
    assert "Paris" in again.choices[0].message.content
    ChatCompletion.model_validate(smol.ask(CHAT, messages=QUESTION, **GREEDY), strict=True)


def test_the_sdks_stream_helper_rebuilds_the_plain_reply(smol):
    chat = smol.sdk().chat.completions
    request = {"messages": QUESTION, "logprobs": True, **GREEDY}
    plain = chat.create(**request)
    with chat.stream(stream_options={"include_usage": True}, **request) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == plain.choices[0].message.content
    assert streamed.choices[0].logprobs.content == plain.choices[0].logprobs.content
    assert streamed.usage.total_tokens == plain.usage.total_tokens


def test_the_async_client_gets_equal_replies_at_once(smol):
    client = smol.sdk(openai.AsyncOpenAI)
    request = {"model": SMOLLM2, "seed": 3, "max_tokens": 6}

    async def chat():
        stream = await client.chat.completions.create(messages=QUESTION, stream=True, **request)
        return "".join([chunk.choices[0].delta.content async for chunk in stream])

    async def complete():
        # The SDK's type has no null finish_reason, which OpenAI's own chunks have too.
        lenient = openai.AsyncOpenAI(base_url=client.base_url, api_key="unused")
        stream = await lenient.completions.create(prompt="Tea is", stream=True, **request)
        return "".join([chunk.choices[0].text async for chunk in stream])

    async def everything():
        plain_chat = await client.chat.completions.create(messages=QUESTION, **request)
        plain = await client.completions.create(prompt="Tea is", **request)
        texts = await asyncio.gather(chat(), complete(), chat(), complete())
        assert texts == [plain_chat.choices[0].message.content, plain.choices[0].text] * 2

    asyncio.run(everything())


def test_models_are_listed_and_retrieved(smol):
    models = smol.sdk().models
    [listed] = models.list()
    assert (listed.id, listed.max_model_len) == (SMOLLM2, 8192)
    assert models.retrieve(SMOLLM2) == listed
    with pytest.raises(openai.NotFoundError):
        models.retrieve("someone/else")


def test_errors_arrive_as_the_sdks_own(smol):
    create = smol.sdk().completions.create
    with pytest.raises(openai.BadRequestError) as bad:
        create(model=SMOLLM2, prompt="a", extra_body={"sede": 1})
    assert (bad.value.param, bad.value.type) == ("sede", "invalid_request_error")
    with pytest.raises(openai.NotFoundError) as missing:
        create(model="gpt-4", prompt="a")
    assert missing.value.code == "model_not_found"


def test_the_tokenizer_routes_answer_as_lm_eval_expects(smol):
    tokens = smol.ask("/tokenize", prompt="Tea is hot.", add_special_tokens=False)["tokens"]
    assert tokens == [6732, 81, 314, 3380, 30]
    assert smol.ask("/detokenize", tokens=[*tokens, 2]) == {"prompt": "Tea is hot.<|im_end|>"}
    info = smol.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"]) == ("<|im_end|>", "<|im_start|>")
    assert "messages" in info["chat_template"]
