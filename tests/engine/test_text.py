"""Tokenising, building text and chatting, with both kinds of tokenizer."""

import models
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from isotoken import LLM, SamplingParams
from isotoken.engine.text.tokenizer import Tokenizer

USER = [{"role": "user", "content": "Hi"}]
TEXTS = st.text(st.sampled_from("The kettle tea\n.é猫🦊"), min_size=1, max_size=30)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "smollm2"])
def tokenizer(request):
    return Tokenizer(
        {
            "byte-level": models.byte_level_tokenizer,
            "sentencepiece": models.sentencepiece_tokenizer,
            "smollm2": lambda: AutoTokenizer.from_pretrained(models.SMOLLM2),
        }[request.param]()
    )


@given(text=TEXTS)
def test_encoding_and_decoding_agree_with_transformers(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=True)
    assert tokens == tokenizer.pretrained.encode(text)
    assert tokenizer.decode(tokens, skip_special_tokens=True)[0] == text
    offsets = tokenizer.offsets(text, len(tokens))
    assert len(offsets) == len(tokens) and offsets == sorted(offsets)
    assert offsets[0] == 0 and offsets[-1] < len(text)


@pytest.fixture(scope="module")
def spaced(tiny_sentencepiece):
    with LLM(tiny_sentencepiece, device="cpu") as llm:
        yield llm


def test_a_reply_keeps_its_leading_space(spaced):
    _, the = spaced.generate("the")[0].prompt_token_ids
    for prompt in "Set out", spaced.generate("Set out")[0].prompt_token_ids[1:]:
        for echo, text in (False, " the"), (True, "Set out the"):
            params = SamplingParams(allowed_token_ids=[the], max_tokens=1, echo=echo)
            assert spaced.generate(prompt, params)[0].outputs[0].text == text


def test_bos_is_added_once_to_text_and_never_to_ids(spaced):
    def count(results):
        return results[0].prompt_token_ids.count(1)

    assert (
        count(spaced.generate("tea")) == count(spaced.chat(USER, SamplingParams(max_tokens=1))) == 1
    )
    assert count(spaced.generate("tea", SamplingParams(add_special_tokens=False))) == 0
    assert count(spaced.generate([50])) == 0


def test_chat_takes_parts_batches_and_a_message_to_continue(spaced):
    params = SamplingParams(max_tokens=1)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    results = spaced.chat([USER, [{"role": "developer", "content": parts}]], params)
    assert [r.prompt for r in results] == ["<s>user: Hi;assistant:", "<s>system: a\nb;assistant:"]
    begun = [*USER, {"role": "assistant", "content": "Well"}]
    [result] = spaced.chat(begun, params, continue_final_message=True)
    assert result.prompt == "<s>user: Hi;assistant: Well"


def test_a_chat_may_fill_the_context(tiny_sentencepiece):
    with LLM(tiny_sentencepiece, device="cpu", max_model_len=60) as llm:
        [result] = llm.chat(USER, SamplingParams(ignore_eos=True))
    assert result.usage.prompt_tokens + result.usage.completion_tokens == 60
