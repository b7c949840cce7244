"""Windows and states in a real engine: what is freed is never read, and little is done twice."""

from dataclasses import replace

import pytest
import torch
from families import layers
from models import TINY_LENGTH, random_tokens, write_draft, write_tiny
from traffic import SCHEMA, admit, among, crowd, generate, probes, question, record_steps

from isotoken import LLM, SamplingParams, StartupError
from isotoken.engine.grammar.masks import Masks
from isotoken.engine.schedule.blocks import BlockPool
from isotoken.engine.schedule.groups.window import Window
from isotoken.engine.start import memory

HYBRID = "qwen3_5_text"
WINDOWED = "gemma4_text"
LARGE_STATES = {"linear_key_head_dim": 64, "linear_value_head_dim": 48}
PROMPT = random_tokens(0, 500)
ROOMY = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 1024, "enforce_eager": True}


def poison_after_each_step(engine):
    """Blank blocks become NaN, in every float type."""
    step = engine.step

    def poisoning():
        updates = step()
        blank = torch.tensor(engine._scheduler.pool._blank.tolist(), dtype=torch.int64)
        engine.runner._arena[blank] = 255
        return updates

    engine.step = poisoning


@pytest.mark.parametrize(
    ("family", "changes", "draft"),
    [
        (HYBRID, layers("linear", "full", "linear", "linear") | LARGE_STATES, WINDOWED),
        ("gemma3_text", layers("sliding", "sliding", "full", "sliding"), HYBRID),
    ],
    ids=["states", "windows"],
)
def test_a_run_that_poisons_freed_memory_equals_one_that_frees_nothing(
    tiny_of, device, monkeypatch, tmp_path, family, changes, draft
):
    model = write_tiny(tmp_path, family, **changes)
    options = {"model": model, "device": device, "max_num_seqs": 12}
    with monkeypatch.context() as patch:
        patch.setattr(BlockPool, "release", lambda pool, entries: list(entries))
        patch.setattr(Window, "_let_go", lambda *_: None)
        with LLM(**options, **ROOMY | {"kv_cache_tokens": 2**19}) as llm:
            assert max(group.blocks for group in llm.engine.runner.layout.groups) > 2
            expected = among(llm, probes(), [])
    cramped = {"kv_cache_tokens": TINY_LENGTH, "max_num_batched_tokens": 100}
    with LLM(**options, **cramped, spec_model=tiny_of(draft)) as llm:
        llm.engine.overlap = True
        poison_after_each_step(llm.engine)
        assert among(llm, probes(), crowd(0, 8)) == expected
        assert llm.engine.stats.guesses and llm.engine.stats.used_blocks == 0


@pytest.fixture(scope="module")
def hybrid(tiny_of, device):
    with LLM(tiny_of(HYBRID), device=device, **ROOMY) as llm:
        llm.engine.overlap = True
        yield llm, record_steps(llm)


@pytest.fixture
def rows(hybrid):
    """Gives the positions that some requests compute, from an empty cache."""
    llm, steps = hybrid

    def rows(*requests):
        llm.engine.reset()
        steps.clear()
        assert not any(update.failure for update in llm._run(list(requests)))
        return sum(steps)

    return rows


def params(**fields):
    return SamplingParams(**{"seed": 1, "max_tokens": 40, "ignore_eos": True} | fields)


def test_candidates_beams_and_choices_compute_their_prompt_once(hybrid, rows):
    llm, _ = hybrid
    assert rows(admit(llm, PROMPT, params(n=4))) == 539 + 3 * (539 - 448)
    assert rows(admit(llm, PROMPT, params(beam_width=4))) == 500 + 4 * 39
    select = admit(llm, *question(600, "sum"))
    endings = sum(map(len, select.select.endings))
    assert rows(select) == len(select.prompt) - 1 + endings


def test_a_late_mask_computes_one_position_again(hybrid, rows, monkeypatch):
    llm, _ = hybrid
    in_time = Masks._in_time
    late = []

    def impatient(self, guides):
        ready = in_time(self, guides)
        if llm.engine.stats.steps % 3 == 0:
            ready.clear()
        late.extend(guides.keys() - ready.keys())
        return ready

    monkeypatch.setattr(Masks, "_in_time", impatient)
    constrained = params(structured_outputs={"json": SCHEMA}, max_tokens=20, ignore_eos=False)
    assert rows(admit(llm, PROMPT, constrained)) == 519 + len(late)
    assert len(late) > 5


def test_a_claim_is_computed_once_and_a_contrast_goes_back_one_span(hybrid, rows):
    llm, _ = hybrid
    settings = params(max_tokens=600, logprobs=0)
    [drawn] = llm.generate([PROMPT], settings)[0].outputs
    assert rows(llm.engine.intake.replay(admit(llm, PROMPT, settings), [drawn.token_ids])) == 1099

    claim = drawn.token_ids[:400] + random_tokens(1, 200)
    contrast = replace(llm.engine.intake.replay(admit(llm, PROMPT, settings), [claim]), follow=5)
    assert 1099 < rows(contrast) < 1099 + 2 * 600 // 8
    [update] = llm._run([replace(contrast, id=-1)])
    [scored] = llm.generate([PROMPT + claim], params(max_tokens=0, echo=True, logprobs=0))
    assert update.claim_logprobs == [scored.prompt_logprobs[len(PROMPT) :]]


@pytest.mark.parametrize("overlap", [False, True])
def test_neither_a_hybrid_nor_its_draft_goes_far_back_after_a_miss(
    tiny_of, device, tmp_path, overlap
):
    model = tiny_of(HYBRID)
    with LLM(model, device=device, **ROOMY, spec_model=write_draft(model, tmp_path)) as llm:
        llm.engine.overlap = overlap
        served = record_steps(llm)
        drafted = record_steps(llm, llm.engine.speculator._drafter._runner)
        generate(llm, [(PROMPT, params(max_tokens=200))])
        stats = llm.engine.stats
        assert 5 < stats.accepted_guesses < stats.guesses
        followed = overlap * (stats.drafts + stats.guesses)  # the draws of the spans with guesses
        assert max(sum(served), sum(drafted) - followed) <= 700 + stats.guesses


@pytest.mark.parametrize("family", [HYBRID, WINDOWED])
def test_a_context_that_cannot_fit_is_refused_with_one_that_runs(tiny_of, monkeypatch, family):
    """Even if a little less memory is free by the next start."""
    options = {"model": tiny_of(family), "device": "cpu", "max_num_seqs": 2}
    with LLM(**options, max_model_len=640, max_num_batched_tokens=64) as llm:
        runner = llm.engine.runner
        needed = (memory.peak_of(runner.layout, 640) + 1) * runner.layout.block_bytes
    monkeypatch.setattr(memory, "_spare_on_host", lambda: needed)
    monkeypatch.setattr(memory, "is_short", lambda *_: False)
    advice = "holds 640 tokens: pass --max-model-len 576, or raise the machine's"
    with pytest.raises(StartupError, match=advice):
        LLM(**options)
    monkeypatch.setattr(memory, "_spare_on_host", lambda: needed * 96 // 100)
    with LLM(**options, max_model_len=576) as llm:
        [result] = llm.generate([random_tokens(0, 536)], params(n=2))
        assert result.usage.completion_tokens == 80


def test_windows_let_a_context_exceed_the_tokens_of_its_cache(tiny_of):
    with pytest.raises(StartupError, match=r"pass --max-model-len \d+, or raise --kv-cache-tokens"):
        LLM(tiny_of(WINDOWED), device="cpu", kv_cache_tokens=256)
    with LLM(tiny_of(WINDOWED), device="cpu", kv_cache_tokens=TINY_LENGTH * 3 // 4) as llm:
        [result] = llm.generate([random_tokens(0, TINY_LENGTH - 40)], params())
        assert (result.usage.completion_tokens, llm.engine.stats.preemptions) == (40, 0)
