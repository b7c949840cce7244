"""From a prompt to its ids and back, with tokenizers as trainers leave them. No engine runs."""

import base64
import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from isotoken import RequestError, SamplingParams
from isotoken.engine import intake as intake_module
from isotoken.engine.checkpoint.files import ModelFiles
from isotoken.engine.intake import Intake
from isotoken.engine.text import encoder
from isotoken.engine.text.encoder import Encoder
from isotoken.engine.text.messages import Chat
from isotoken.engine.text.question import Question
from isotoken.engine.text.tokenizer import Tokenizer
from isotoken.sampler.sampler import Vocabulary

BOS = 1
EOS = 2
CONTEXT = 100


def intake_of(pretrained, context=CONTEXT):
    tokenizer = None if pretrained is None else Tokenizer(pretrained)
    return Intake(tokenizer, None, Vocabulary(333, 333, {EOS}), context, 8, None)


def requests(intake, *prompts, **fields):
    return intake.requests(prompts, SamplingParams(**fields).per_prompt(len(prompts)))


def refusal(intake, *prompts, **fields):
    with pytest.raises(RequestError) as caught:
        requests(intake, *prompts, **fields)
    return caught.value


def loaded(folder, model_type="llama"):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return Tokenizer.load(ModelFiles.open(str(folder), None), AutoConfig.for_model(model_type))


class Watched:
    """A backend that notes each text that it is given."""

    def __init__(self, backend):
        self.backend = backend
        self.texts = []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode_batch_fast(self, texts, *options):
        self.texts += texts
        return self.backend.encode_batch_fast(texts, *options)


@pytest.fixture(scope="module")
def plain():
    return intake_of(models.byte_level_tokenizer())


@pytest.fixture(scope="module")
def spaced():
    return intake_of(models.sentencepiece_tokenizer())


@pytest.fixture
def watched(plain, monkeypatch):
    backend = Watched(plain.tokenizer.pretrained.backend_tokenizer)
    monkeypatch.setattr(plain.tokenizer, "_encoder", Encoder(backend))
    return backend


@pytest.mark.parametrize("way", ["add_eos_token", "template", "among other steps"])
def test_no_eos_follows_a_prompt_or_a_choice(spaced, tmp_path, way):
    trained = models.sentencepiece_tokenizer()
    template = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    if way == "add_eos_token":
        trained.add_bos_token = True
        trained.add_eos_token = True
    else:
        steps = processors.Sequence([processors.ByteLevel(), template])
        trained.backend_tokenizer.post_processor = template if way == "template" else steps
    trained.save_pretrained(tmp_path)
    intake = intake_of(loaded(tmp_path).pretrained)
    clean = spaced.tokenizer.pretrained.encode
    assert intake.tokenizer.pretrained.encode("tea") == [*clean("tea"), EOS]

    [request, ended] = requests(intake, "the tea", "tea</s>")
    assert request.prompt == intake.encode("prompt", "the tea", True) == clean("the tea")
    assert intake.echo("the tea", request) == ("the tea", [0, 0, 3, 5, 6])
    assert ended.prompt.count(EOS) == 1
    select = intake.select_request(Question.checked(prompt="the", choices=[" tea", " pot"]))
    wholes = [select.prompt + ending for ending in select.select.endings]
    assert wholes == [clean("the tea"), clean("the pot")]


@pytest.mark.parametrize("add_special_tokens", [None, True, False])
def test_a_text_that_spells_its_bos_has_one(spaced, add_special_tokens):
    [request] = requests(spaced, "<s>the", add_special_tokens=add_special_tokens)
    assert request.prompt == spaced.tokenizer.pretrained.encode("the")
    assert spaced.echo("<s>the", request) == ("<s>the", [0, 3])


def test_what_training_left_in_a_tokenizer_changes_no_id(plain):
    trained = models.byte_level_tokenizer()
    backend = trained.backend_tokenizer
    backend.model.dropout = 0.5
    backend.enable_truncation(5)
    backend.enable_padding(length=999)
    backend.encode_special_tokens = True
    text = models.PROSE + "</s>"
    ours = Tokenizer(trained)
    for tokenizer in ours, pickle.loads(pickle.dumps(ours)):  # as the HTTP process gets it
        assert tokenizer.encode(text, True) == plain.tokenizer.pretrained.encode(text)


@given(parts=st.lists(st.sampled_from(["<s>", "</s>", " the", "tea", "é", "猫"]), min_size=1))
def test_echo_shows_every_token_at_its_offset(plain, parts):
    text = "".join(parts[:20])
    tokens = plain.tokenizer.pretrained.encode(text)
    pieces = [plain.tokenizer.piece(token) for token in tokens]
    before = [b"".join(pieces[:count]).decode(errors="ignore") for count in range(len(tokens))]
    for prompt in text, tokens:
        [request] = requests(plain, prompt, echo=True)
        assert plain.echo(prompt, request) == (text, list(map(len, before)))


def test_echo_shows_a_bos_that_was_sent_but_not_one_that_was_added(spaced):
    [request] = requests(spaced, "the", echo=True)
    assert spaced.echo("the", request) == ("the", [0, 0])
    assert spaced.echo(request.prompt, request) == ("<s> the", [0, 3])


def test_whatever_needs_a_missing_tokenizer_offers_the_option():
    bare = intake_of(None)
    assert requests(bare, [5, 6])[0].prompt == [5, 6]
    for attempt in (
        lambda: requests(bare, "tea"),
        lambda: requests(bare, [5], stop="tea"),
        lambda: requests(bare, [5], structured_outputs={"regex": "a"}),
        lambda: bare.render(Chat.checked(messages=[{"role": "user", "content": "Hi"}])),
        lambda: bare.encode("prompt", "tea", True),
        lambda: bare.decode("tokens", [5]),
    ):
        with pytest.raises(RequestError, match="see --tokenizer"):
            attempt()


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [([5] * CONTEXT, {}), ("1" * CONTEXT, {}), ("1" * 10**6, {}), ([5], {"max_tokens": CONTEXT})],
    ids=["ids", "text", "huge text", "reply"],
)
def test_whatever_overflows_the_context_has_openais_code(plain, prompt, fields):
    error = refusal(plain, prompt, **fields)
    assert error.code == "context_length_exceeded"
    assert str(error).endswith("maximum context length is 100 tokens, the reply included")


def test_a_thinking_budget_is_refused_outside_chat(plain):
    assert refusal(plain, "tea", thinking_token_budget=0).param == "thinking_token_budget"


def test_an_error_about_one_of_many_names_its_index(plain):
    assert str(refusal(plain, "tea", "", "tea")) == "prompt: has no tokens (prompt 1)"
    error = refusal(plain, [5], [5], [5] * 999)
    assert error.code == "context_length_exceeded" and str(error).endswith("(prompt 2)")
    assert refusal(plain, [333]).code is None
    with pytest.raises(RequestError, match=r"^choices: .*\(choice 1\)$"):
        plain.select_request(Question.checked(prompt="tea", choices=["a", "1" * CONTEXT]))


@pytest.mark.parametrize("unit", ["1 ", "猫", "<s>" + "1 " * 200], ids=["digits", "CJK", "turns"])
def test_a_text_far_past_the_context_is_mostly_never_tokenised(plain, watched, unit):
    roomy = Intake(plain.tokenizer, None, plain.vocabulary, 30_000, 8, None)
    text = unit * (140_000 // len(unit))
    assert len(text) // plain.tokenizer.longest_piece <= 30_000  # its length alone does not tell
    assert "has more than 30000 tokens" in str(refusal(roomy, text))
    assert sum(map(len, watched.texts)) < 60_000


def test_a_long_text_that_just_fits_is_not_refused(plain):
    text = models.PROSE * 520
    tokens = plain.tokenizer.pretrained.encode(text)
    exact = Intake(plain.tokenizer, None, plain.vocabulary, len(tokens), 8, None)
    assert requests(exact, text, max_tokens=0)[0].prompt == tokens


def test_texts_and_ids_that_need_not_fit_the_context_have_limits_of_their_own(plain, monkeypatch):
    monkeypatch.setattr(intake_module, "MAX_TOKENIZE_BYTES", 200)
    monkeypatch.setattr(intake_module, "MAX_TEXT_TOKENS", 300)
    assert len(plain.encode("prompt", "é" * 100, True)) == 200
    assert len(plain.encode("prompt", " the" * CONTEXT, True)) == CONTEXT
    with pytest.raises(RequestError, match="has 202 bytes, and a text over 200 bytes must fit"):
        plain.encode("prompt", "é" * 101, True)
    assert len(requests(plain, "1" * 300, truncate_prompt_tokens=9)[0].prompt) == 9
    assert "even to truncate" in str(refusal(plain, "1" * 301, truncate_prompt_tokens=9))
    assert plain.decode("tokens", [BOS] * 300) == "<s>" * 300
    with pytest.raises(RequestError, match="has 301 ids, and the limit is 300"):
        plain.decode("tokens", [BOS] * 301)


def test_threads_share_one_budget_and_a_short_text_passes_the_long_ones():
    budget = encoder.Budget()
    inside = []
    release = threading.Event()

    def work(text):
        with budget.share(text):
            inside.append(text)
            assert text == "tea" or release.wait(60)

    long = "é" * encoder.BUDGET_BYTES
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(work, long) for _ in range(3)]
        while not inside:
            time.sleep(0.001)
        pool.submit(work, "tea").result()
        seen = list(map(len, inside))
        release.set()
    assert seen == [len(long), 3]
    assert [future.result() for future in waiting] == [None] * 3 and len(inside) == 4


NAMES = ["<t>", "[t]", "<t>a", "a<t", "><", "<<t>", "t> ", " <t>", "  ", "<t><t>", "]["]
RARELY = st.sampled_from([False] * 11 + [True])
ADDED = st.builds(
    AddedToken,
    st.sampled_from(NAMES[:3] * 4 + NAMES),
    lstrip=RARELY,
    single_word=RARELY,
    rstrip=st.booleans(),
    normalized=RARELY,
    special=st.booleans(),
).filter(  # the backend itself panics on these
    lambda token: not (token.content.isspace() and (token.lstrip or token.normalized))
)
STYLES = {
    "byte-level": (normalizers.NFKC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "prepended": (normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁")]), None),
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
}


@settings(max_examples=400)
@given(
    style=st.sampled_from(list(STYLES)),
    added=st.lists(ADDED, min_size=1, max_size=4),
    parts=st.lists(st.sampled_from([*NAMES, *" a<>[\n\u0301", "the"]), min_size=6, max_size=20),
)
def test_segments_give_the_ids_of_the_whole_text(style, added, parts):
    names = [*"▁ĠĊ \nathe<>[]", "▁t", "Ġt", "a<", "▁<", "Ġ<", "?"]
    merges = [tuple(name) for name in names if len(name) == 2]
    model = tokenizers.models.BPE({n: i for i, n in enumerate(names)}, merges, unk_token="?")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = STYLES[style]
    backend.add_tokens(added)
    ours = Encoder(backend)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder, "_SHORTEST_SEGMENT", 1)
        for text in "".join(parts), "".join(parts[1:] + parts):  # the second meets cached segments
            assert ours.encode(text) == backend.encode(text).ids


def test_a_new_turn_tokenises_only_itself_unless_the_salt_differs(plain, watched):
    turns = [f"<s>{turn} {models.PROSE}" for turn in range(10)]
    encode = plain.tokenizer.encode
    encode("".join(turns[:9]), False)
    for salt, fresh in (None, turns[8:]), ("other", turns):
        watched.texts.clear()
        tokens = encode("".join(turns), False, salt=salt)
        assert tokens == watched.backend.encode("".join(turns)).ids
        assert watched.texts == fresh


def test_the_cache_drops_the_segments_that_were_used_longest_ago(monkeypatch):
    monkeypatch.setattr(encoder, "CACHED_TOKENS", 2500)
    cache = encoder.SegmentCache()
    cache.put(b"a", [1] * 1000)
    cache.put(b"b", [2] * 1000)
    cache.get(b"a")
    cache.put(b"c", [3] * 1000)
    assert [key for key in (b"a", b"b", b"c") if cache.get(key)] == [b"a", b"c"]


def write_converted_tekken(folder, shift=0, **settings):
    """A few of Tekken's tokens at their ids, behind the start of Llama 3's pattern."""
    known = {1256: "ĠĠ", 1257: "Ġt", 1258: "er", 1278: "Ġthe", 2000: "Ġ`"}
    names = [known.get(token + shift, f"unused{token}") for token in range(2001)]
    names[:7] = "e", "B", "eB", "1", "11", "Ġ", "t"
    model = tokenizers.models.BPE({n: i for i, n in enumerate(names)}, [("e", "B"), ("1", "1")])
    backend = tokenizers.Tokenizer(model)
    words = pre_tokenizers.Split(Regex(r"(?i:'s|'t|'re)|\p{L}+|\p{N}{1,3}"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)


@pytest.mark.parametrize(
    ("model_type", "options", "pieces"),
    [
        ("mistral", {}, "e B 1 1"),  # Mistral's pattern cuts before a capital, and between digits
        ("llama", {}, "e B 1 1"),
        ("mistral", {"shift": 1}, "eB 11"),
        ("mistral", {"fix_mistral_regex": False}, "eB 11"),
    ],
    ids=["Mistral", "a model made from it", "another vocabulary", "declined"],
)
def test_tekken_gets_mistrals_own_pattern(tmp_path, model_type, options, pieces):
    write_converted_tekken(tmp_path, **options)
    ours = loaded(tmp_path, model_type)
    for tokenizer in ours, pickle.loads(pickle.dumps(ours)):
        assert list(map(tokenizer.piece, tokenizer.encode("eB11", True))) == pieces.encode().split()


def write_tekken_json(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"te", b"tea"]
    vocab = [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces]
    special = [{"rank": n, "token_str": name} for n, name in enumerate(["<unk>", "<s>", "</s>"])]
    stored = {"config": {"pattern": r"\w+|\W"}, "vocab": vocab, "special_tokens": special}
    (folder / "tekken.json").write_text(json.dumps(stored))


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    write_tekken_json(tmp_path)
    tokenizer = loaded(tmp_path, "mistral")
    assert tokenizer.encode("tea!", True) == [BOS, 3 + 257, 3 + ord("!")]
    assert tokenizer.pretrained.eos_token_id == EOS


def test_having_mistral_common_changes_nothing(plain, tmp_path, monkeypatch):
    from transformers.integrations.mistral import tokenizer as integration
    from transformers.models.auto import tokenization_auto

    monkeypatch.setattr(integration, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    plain.tokenizer.pretrained.save_pretrained(tmp_path)
    write_tekken_json(tmp_path)
    assert loaded(tmp_path, "mistral").encode("the tea", True) == plain.encode("", "the tea", True)
